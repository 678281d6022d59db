"""Models of torch and of transformers, each unmodified inside one kernel. They are tiny, with random weights."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pypto
from pypto import DYNAMIC, Tensor
from pypto.frontend import variants

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}
Sequences, Batch = Tensor[[DYNAMIC, DYNAMIC, ...]], Tensor[[DYNAMIC, ...]]


@pytest.fixture(autouse=True)
def traced(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    torch.manual_seed(0)
    made, trace = [], variants.trace
    monkeypatch.setattr(variants, "trace", lambda *args: made.append(trace(*args)) or made[-1])
    return made


def model_of(family, **sizes):
    return getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**sizes)).eval()


def mask_of(batch, length):
    return torch.arange(length) < torch.randint(1, length + 1, (batch, 1))


def text(batch, length):
    return {"input_ids": torch.randint(9, (batch, length)), "attention_mask": mask_of(batch, length).long()}


def pixels(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 8, 8)}


def whisper_encoder():
    sizes = {f"{part}_{x}": 2 for part in ("encoder", "decoder") for x in ("layers", "attention_heads", "ffn_dim")}
    return model_of("Whisper", d_model=8, num_mel_bins=3, max_source_positions=4, **sizes).encoder


MODELS = {
    "BERT": (lambda: model_of("Bert", **SIZES), Sequences, text),
    "GPT-2": (lambda: model_of("GPT2", **SIZES), Sequences, text),
    "Whisper": (whisper_encoder, Batch, lambda batch, _: {"input_features": torch.randn(batch, 3, 8)}),
    "DINOv2": (lambda: model_of("Dinov2", **SIZES, image_size=12, patch_size=4), Batch, pixels),
    "ResNet": (lambda: model_of("ResNet", embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1]), Batch, pixels),
    "torch's layer": (
        lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(),
        Sequences,
        lambda batch, length: {"src": torch.randn(batch, length, 8), "src_key_padding_mask": ~mask_of(batch, length)},
    ),
}


def tensors_in(output):
    parts = [output] if isinstance(output, torch.Tensor) else output.values()
    return [[(x.keys, x.values) for x in each.layers] if hasattr(each, "layers") else each for each in parts]


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_is_one_kernel_for_all_sizes(name, traced):
    make, annotation, inputs = MODELS[name]
    model = make()

    @pypto.jit
    def kernel(**given: annotation) -> object:
        return model(**given)

    for sizes in (2, 5), (3, 4):
        found, wanted = kernel(**(given := inputs(*sizes))), model(**given)
        assert type(found) is type(wanted)
        assert_close(tensors_in(found), tensors_in(wanted), atol=1e-4, rtol=1e-4)
    assert len(traced) == 1
    assert len([*traced[0].guards]) < 900  # a survey of the library would give thousands


@torch.no_grad()
def test_decoding_with_a_static_cache_compiles_once(traced):
    model = model_of("Llama", **SIZES, num_key_value_heads=1)
    caches = [transformers.StaticCache(config=model.config, max_cache_len=8) for _ in range(2)]
    ours, theirs = pypto.jit(model), model
    for token in torch.randint(9, (4, 1, 1)):
        found, wanted = (run(token, None, None, cache)[0] for run, cache in zip((ours, theirs), caches, strict=True))
        assert_close(found, wanted)
    assert len(traced) == 2  # the first call makes the cache's tensors


def test_a_model_is_trained():
    model, given = model_of("Bert", **SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0).train(), text(2, 5)
    kernel = pypto.differentiable(pypto.jit(model))
    slopes = [torch.autograd.grad(each(**given).pooler_output.sum(), [*model.parameters()]) for each in (kernel, model)]
    assert_close(*slopes, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_torchs_transformer_with_a_causal_mask():
    model = nn.Transformer(8, 2, 1, 1, 8, batch_first=True).eval()
    source, target, mask = torch.randn(2, 5, 8), torch.randn(2, 3, 8), nn.Transformer.generate_square_subsequent_mask(3)
    assert_close(pypto.jit(model)(source, target, tgt_mask=mask), model(source, target, tgt_mask=mask))


@torch.no_grad()
def test_torch_compile_gives_a_models_own_result():
    model, given = model_of("Bert", **SIZES), text(2, 5)
    kernel = pypto.jit(model)
    found = torch.compile(lambda given: kernel(**given), fullgraph=True, backend="aot_eager")(given)
    wanted = model(**given)
    assert type(found) is type(wanted)
    assert_close([dict(found), found.pooler_output], [dict(wanted), wanted.pooler_output])
