"""Runs tiny random models of `transformers` under `torch.compile(backend="openpto")`, and compares with eager torch.

Each family runs at three sizes of batch and input, and then for a training step with dropout. The report lists the
operators that torch ran.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils._pytree import tree_leaves

Inputs = dict[str, torch.Tensor]
VOCABULARY = 64
STEPS = (2, 6, False), (3, 9, False), (4, 7, False), (3, 8, True)  # the batch, the length, and whether it trains


def text(batch: int, length: int) -> Inputs:
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(4, VOCABULARY, (batch, length)), "attention_mask": mask.long()}


def text_pair(batch: int, length: int) -> Inputs:
    return text(batch, length) | {"decoder_input_ids": torch.randint(4, VOCABULARY, (batch, length - 2))}


def image(batch: int, _: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def image_of_any_size(batch: int, length: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, 32 + 4 * length, 24 + 4 * length)}


def waveform(batch: int, length: int) -> Inputs:
    return {"input_values": torch.randn(batch, 40 * length)}


def speech_and_text(batch: int, length: int) -> Inputs:
    return {"input_features": torch.randn(batch, 8, 24), "decoder_input_ids": text(batch, length)["input_ids"]}


def spectrogram(batch: int, _: int) -> Inputs:
    return {"input_values": torch.randn(batch, 24, 16)}


class Family(NamedTuple):
    inputs: Callable[[int, int], Inputs]
    settings: dict[str, Any]


def _family(inputs: Callable[[int, int], Inputs], *shared: dict[str, Any], **own: Any) -> Family:
    return Family(inputs, {key: value for each in (*shared, own) for key, value in each.items()})


_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = _LAYERS | _TOKENS
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
_SEQ2SEQ = _TOKENS | {"d_model": 32, "use_cache": False, "decoder_start_token_id": 1}
_SEQ2SEQ |= {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
_PATCHES = _LAYERS | {"image_size": 32, "patch_size": 8}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_AUDIO = _LAYERS | {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [8, 3], "mask_time_prob": 0.0}
_AUDIO |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.0}

FAMILIES = {
    **{name: _family(text, _TEXT) for name in ("bert", "roberta", "electra", "mpnet", "deberta-v2", "roformer")},
    "albert": _family(text, _TEXT, embedding_size=8),
    "distilbert": _family(text, _TOKENS, dim=32, n_layers=2, n_heads=4, hidden_dim=48),
    "modernbert": _family(text, _TEXT, local_attention=4, cls_token_id=1, sep_token_id=2),
    "gpt2": _family(text, _TOKENS, n_embd=32, n_layer=2, n_head=4, use_cache=False),
    "bloom": _family(text, _TOKENS, hidden_size=32, n_layer=2, n_head=4, use_cache=False),
    "opt": _family(text, _TOKENS, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, ffn_dim=48),
    "gpt_neox": _family(text, _TEXT, use_cache=False),
    **{name: _family(text, _DECODER) for name in ("llama", "qwen3", "phi3", "olmo2")},
    **{name: _family(text, _DECODER, sliding_window=4) for name in ("mistral", "gemma2")},
    "mixtral": _family(text, _DECODER, num_local_experts=4),
    "mamba": _family(text, _TOKENS, hidden_size=16, num_hidden_layers=1, state_size=4, use_cache=False),
    "t5": _family(text_pair, _TOKENS, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, use_cache=False),
    "bart": _family(text_pair, _SEQ2SEQ),
    **{name: _family(image, _PATCHES) for name in ("vit", "beit", "clip_vision_model", "siglip_vision_model")},
    "dinov2": _family(image_of_any_size, _PATCHES),
    "swin": _family(image, image_size=32, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4),
    "resnet": _family(image_of_any_size, _STAGES, embedding_size=8),
    "regnet": _family(image_of_any_size, _STAGES, embedding_size=8, groups_width=4),
    "convnext": _family(image_of_any_size, _STAGES, num_stages=2),
    "poolformer": _family(image_of_any_size, _STAGES, num_encoder_blocks=2),
    "mobilenet_v1": _family(image_of_any_size, depth_multiplier=0.125),
    **{name: _family(waveform, _AUDIO) for name in ("wav2vec2", "hubert")},
    "whisper": _family(speech_and_text, _SEQ2SEQ, num_mel_bins=8, max_source_positions=12),
    "audio-spectrogram-transformer": _family(spectrogram, _LAYERS, patch_size=8, max_length=24, num_mel_bins=16),
}


@contextlib.contextmanager
def left_to_torch() -> Iterator[collections.Counter[str]]:
    """Counts the nodes that the backend leaves to torch, by the line of its log with no location."""
    counts, logger = collections.Counter[str](), logging.getLogger("pypto.compile")

    def count(record: logging.LogRecord) -> bool:
        counts.update(map(": ".join, re.findall(r"torch runs `(.*?)`, at .*?: (.*)", record.getMessage())))
        return False

    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addFilter(count)
    try:
        yield counts
    finally:
        logger.removeFilter(count)
        logger.setLevel(level)


def _step(model: torch.nn.Module, inputs: Inputs) -> list[torch.Tensor]:
    """Returns the outputs, and in training the gradients and the buffers."""
    torch.manual_seed(1)
    with torch.set_grad_enabled(model.training):
        outputs = [each for each in tree_leaves(dict(model(**inputs))) if isinstance(each, torch.Tensor)]
    if not model.training:
        return outputs
    loss = sum((each * torch.randn(each.shape)).sum() for each in outputs)
    gradients = torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad], materialize_grads=True)
    return [*outputs, torch.cat([each.flatten() for each in gradients]), *(x.clone() for x in model.buffers())]


def check(name: str, backend: str = "openpto", steps: Sequence[tuple[int, int, bool]] = STEPS) -> None:
    """Raises if a result of the family is further from eager's than 1e-4 of the largest value, or has other strides."""
    torch.compiler.reset()
    inputs, settings = FAMILIES[name]
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings)))
    models[1] = torch.compile(models[1], backend=backend)
    for batch, length, is_training in steps:
        given = inputs(batch, length)
        for want, got in zip(*(_step(each.train(is_training), given) for each in models), strict=True):
            tolerance = 1e-4 * want.detach().double().abs().max().item()
            torch.testing.assert_close(got, want, rtol=0, atol=tolerance, check_stride=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=FAMILIES, metavar="FAMILY")
    parser.add_argument("--backend", default="openpto")
    args, failures = parser.parse_args(), 0
    for name in args.only:
        began = time.perf_counter()
        with left_to_torch() as left:
            try:
                check(name, args.backend)
                verdict = "right"
            except Exception as error:
                verdict, failures = f"FAILED: {type(error).__name__}: {error!s:.600}", failures + 1
        print(f"{name}: {verdict} ({time.perf_counter() - began:.0f} s)", flush=True)
        print(*(f"    torch ran {count} of {what:.200}\n" for what, count in left.items()), sep="", end="")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
