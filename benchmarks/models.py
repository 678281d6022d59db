"""Published models under `torch.compile(backend="openpto")`, beside their peers: `python -m benchmarks.models`.

Every contender's result is compared with eager torch's before it is timed. The models come from the Hugging Face Hub.
"""

import argparse
import functools
import os
import statistics
import tempfile

import torch
import torch._inductor.config
import transformers

from benchmarks import runtimes, timing
from benchmarks.tables import table

ROUNDS, SETTLE, TOLERANCE = 5, 0.2, 1e-3
MINILM, SMOLLM2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"


class Hidden(torch.nn.Module):
    """A model of `transformers` that gives its last hidden state alone."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, x, mask=None):
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


def published(name, **settings):
    return transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **settings)


def untrained(family, **settings):
    """A family's default model. Its batch norms get statistics from one step, so that values neither fade nor grow."""
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **settings))
    if norms := [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]:
        for each in norms:
            each.momentum = 1
            each.reset_parameters()
        model(*images(4))
    return model


def images(batch=1):
    return (torch.randn(batch, 3, 224, 224),)


def tokens(batch, length):
    """Ids and a mask. Each sequence is three tokens shorter than the one before."""
    lengths = length - 3 * torch.arange(batch)
    return torch.randint(5, 1000, (batch, length)), (torch.arange(length) < lengths.unsqueeze(1)).long()


MODELS = {
    "minilm_query": lambda: (published(MINILM), tokens(1, 16)),
    "minilm_batch": lambda: (published(MINILM), tokens(16, 128)),
    "smollm2_prompt": lambda: (published(SMOLLM2, use_cache=False), tokens(1, 128)),
    "whisper_encoder": lambda: (published("openai/whisper-tiny").encoder, (torch.randn(1, 80, 3000),)),
    "dinov2": lambda: (published("facebook/dinov2-small"), images()),
    "resnet50": lambda: (published("microsoft/resnet-50"), images()),
}
WINDOWED = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4, "num_attention_heads": 8}
OTHER_MODELS = {
    "distilgpt2": lambda: (published("distilbert/distilgpt2", use_cache=False), tokens(1, 512)),
    "mistral_window": lambda: (
        untrained("mistral", **WINDOWED, num_key_value_heads=2, sliding_window=256, use_cache=False),
        tokens(1, 1024),
    ),
    "wav2vec2": lambda: (published("facebook/wav2vec2-base-960h"), (torch.randn(1, 32000),)),
    "mobilenet_v2": lambda: (untrained("mobilenet_v2"), images()),
    "convnext": lambda: (untrained("convnext"), images()),
    "regnet": lambda: (untrained("regnet"), images()),
    "swin": lambda: (untrained("swin"), images()),
}
COMPILERS = {
    "aot_eager": {"backend": "aot_eager"},
    "Inductor": {"options": {"freezing": True}},
    "default": {"backend": "openpto"},
    "frozen": {"backend": "openpto", "options": {"freeze": True}},
}


def compiled(model, tensors, compiler):
    return functools.partial(torch.compile(model, fullgraph=True, dynamic=False, **COMPILERS[compiler]), *tensors)


def warm_times(model, tensors, with_runtimes):
    calls = {"eager": functools.partial(model, *tensors)}
    calls |= {name: compiled(model, tensors, name) for name in ("Inductor", "default", "frozen")}
    calls |= runtimes.calls_of(model, tensors) if with_runtimes else {}
    want = model(*tensors)
    for name, call in calls.items():
        with torch._inductor.config.patch(freezing=name == "Inductor"):  # which Dynamo reads too
            got = torch.as_tensor(call())
        limit = TOLERANCE * want.abs().max().item()
        torch.testing.assert_close(got, want, rtol=0, atol=limit, msg=lambda text, name=name: f"{name}: {text}")
    return timing.race(calls, ROUNDS, SETTLE)


def first_call_times(model, tensors):
    """The seconds of a first call with empty caches. `aot_eager` is the part that Dynamo and AOTAutograd take."""

    def first_call(compiler):
        torch.compiler.reset()
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(PYPTO_CACHE_DIR=folder, TORCHINDUCTOR_CACHE_DIR=folder)
            return timing.seconds(compiled(model, tensors, compiler))

    first_call("aot_eager")  # for the imports
    return {name: first_call(name) for name in ("aot_eager", "Inductor", "default")}


def report_warm(found):
    rows, ratios = [], []
    for name, times in found.items():
        fastest = min(time for contender, time in times.items() if contender not in ("default", "frozen"))
        ratios.append((fastest / times["frozen"], times["eager"] / times["default"]))
        rows.append([name, *(f"{time * 1e3:.1f}" for time in times.values()), *(f"{x:.2f}" for x in ratios[-1])])
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True)]
    header = ["Milliseconds", *times, "Frozen against the fastest", "Default against eager"]
    table("Warm calls", header, [*rows, ["geometric mean", *[""] * len(times), *means]])


def report_first_calls(found):
    rows = []
    for name, times in found.items():
        ours, theirs = (times[each] - times["aot_eager"] for each in ("default", "Inductor"))
        rows.append([name, *(f"{x:.1f}" for x in (times["aot_eager"], theirs, ours)), f"{ours / theirs:.2f}"])
    table("First calls", ["Seconds", "Torch's capture", "Inductor's share", "Our share", "Ours over Inductor's"], rows)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS | OTHER_MODELS, default=MODELS)
    parser.add_argument("--others", dest="only", action="store_const", const=OTHER_MODELS, help="other families")
    parser.add_argument("--runtimes", action="store_true", help="add ONNX Runtime and OpenVINO as peers")
    parser.add_argument("--first-call", action="store_true", help="time compiles, and not warm calls")
    args, found = parser.parse_args(), {}
    timing.keep_freed_memory()
    for name in args.only:
        torch.manual_seed(0)
        torch.compiler.reset()
        model, tensors = (MODELS | OTHER_MODELS)[name]()
        model = Hidden(model)
        found[name] = first_call_times(model, tensors) if args.first_call else warm_times(model, tensors, args.runtimes)
    (report_first_calls if args.first_call else report_warm)(found)


if __name__ == "__main__":
    main()
