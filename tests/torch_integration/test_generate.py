"""The example text generator, on a tiny random model of the real one's architecture."""

import pytest
import torch

from benchmarks.perplexity import rounded_to_q4_0
from examples.generate import kernels
from examples.generate.formats import Weight
from examples.generate.model import PROMPT_TILE, Llama

transformers = pytest.importorskip("transformers")


def tiny(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=101, num_hidden_layers=2, initializer_range=0.15, **sizes | changes)
    source = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for name, gain in source.named_parameters():
        if "norm" in name:
            gain.uniform_(0.5, 1.5)
    source.generation_config.eos_token_id = None
    return source


def test_logits_match_however_the_sequence_is_cut(backend):
    source, pieces = tiny(), [3, PROMPT_TILE + 9, 1, 1, kernels.QUERIES + 1]
    tokens, model = torch.randint(101, [sum(pieces)]), Llama(source, capacity=sum(pieces))
    model.cache.fill_(torch.nan)
    logits = torch.cat([model.feed(piece.tolist(), keep=len(piece)) for piece in tokens.split(pieces)])
    torch.testing.assert_close(logits, source(tokens[None]).logits[0], rtol=0, atol=5e-5)


def decoded(codes, scales):
    if scales is None:
        return codes.float()
    levels = codes if codes.dtype == torch.int8 else torch.cat([codes % 16, codes // 16], -1).int() - 8
    return (levels * scales.float()).flatten(-2)


@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
def test_a_format_computes_exactly_with_the_weights_that_it_stores(weights):
    source, tokens = tiny(), torch.randint(101, [40])
    model, exact = Llama(source, capacity=40, weights=weights), source(tokens[None]).logits[0]
    plain = rounded_to_q4_0(source)(tokens[None]).logits[0]
    logits = torch.cat([model.feed(piece.tolist(), keep=len(piece)) for piece in tokens.split([34, 1, 5])])
    assert (logits - exact).norm() < ((plain - exact).norm() if weights == "int4" else 0.04 * exact.norm())

    model.length, model.cache = 0, model.cache.float()  # single tokens then round nothing to 16 bits
    logits = torch.cat([model.feed([token]) for token in tokens.tolist()])

    def load(matrix, *linears):
        for linear, part in zip(linears, matrix.split([each.out_features for each in linears]), strict=True):
            linear.weight.copy_(part[:, : linear.in_features])

    stacks = map(decoded, model.layers[2::2], model.layers[3::2])
    for layer, qkv, out, gate_up, down in zip(source.model.layers, *stacks, strict=True):
        load(qkv, layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj)
        load(out, layer.self_attn.o_proj)
        load(gate_up, layer.mlp.gate_proj, layer.mlp.up_proj)
        load(down, layer.mlp.down_proj)
    load(decoded(*model.head), source.lm_head)
    source.model.embed_tokens.weight.copy_(model.table)
    torch.testing.assert_close(logits, source(tokens[None]).logits[0], rtol=0, atol=5e-5)


def test_four_bits_spare_the_important_inputs_and_keep_zeros():
    matrix, importance = torch.randn(101, 48, generator=torch.Generator().manual_seed(0)), torch.ones(48)
    matrix[0], importance[5] = 0, 1000
    errors = decoded(*Weight.encode(matrix, torch.uint8, importance))[:, :48] - matrix
    assert errors[0].eq(0).all()
    even = decoded(*Weight.encode(matrix, torch.uint8, torch.ones(48)))[:, :48] - matrix
    assert errors[:, 5].norm() < even[:, 5].norm() / 2


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="one of fp32, bf16, int8, int4, not 'int2'"):
        Llama(tiny(), capacity=4, weights="int2")


def test_greedy_text_is_identical():
    source, prompt = tiny(), [5, 17, 99]
    expected = source.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0, 3:].tolist()
    model = Llama(source, capacity=23)
    assert list(model.generate(prompt, 20)) == expected
    assert list(model.generate(prompt, 20, stop=[expected[4]])) == expected[: expected.index(expected[4]) + 1]


@pytest.mark.parametrize(("tokens", "cause"), [([], "at least 1"), ([101], "from 0 to 100"), ([1] * 5, "do not fit")])
def test_bad_tokens_are_refused(tokens, cause):
    with pytest.raises(ValueError, match=cause):
        Llama(tiny(), capacity=4).feed(tokens)


@pytest.mark.parametrize(("changes", "cause"), [({"mlp_bias": True}, "biases"), ({"hidden_act": "gelu"}, "gelu")])
def test_other_architectures_are_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        Llama(tiny(**changes), capacity=4)
