"""The example text generator, on a tiny random model of the real one's architecture."""

import pytest
import torch

from examples.generate import kernels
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
