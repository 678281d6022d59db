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

    def __init__(self, name, part=None, **settings):
        super().__init__()
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **settings)
        self.model = getattr(model, part) if part else model
        self.eval()

    def forward(self, x, mask=None):
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


def tokens(batch, length):
    """Ids and a mask. Each sequence is three tokens shorter than the one before."""
    lengths = length - 3 * torch.arange(batch)
    return torch.randint(5, 1000, (batch, length)), (torch.arange(length) < lengths.unsqueeze(1)).long()


MODELS = {
    "minilm_query": lambda: (Hidden(MINILM), tokens(1, 16)),
    "minilm_batch": lambda: (Hidden(MINILM), tokens(16, 128)),
    "smollm2_prompt": lambda: (Hidden(SMOLLM2, use_cache=False), tokens(1, 128)),
    "whisper_encoder": lambda: (Hidden("openai/whisper-tiny", "encoder"), (torch.randn(1, 80, 3000),)),
    "dinov2": lambda: (Hidden("facebook/dinov2-small"), (torch.randn(1, 3, 224, 224),)),
    "resnet50": lambda: (Hidden("microsoft/resnet-50"), (torch.randn(1, 3, 224, 224),)),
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
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--runtimes", action="store_true", help="add ONNX Runtime and OpenVINO as peers")
    parser.add_argument("--first-call", action="store_true", help="time compiles, and not warm calls")
    args, found = parser.parse_args(), {}
    timing.keep_freed_memory()
    for name in args.only:
        torch.manual_seed(0)
        torch.compiler.reset()
        model, tensors = MODELS[name]()
        found[name] = first_call_times(model, tensors) if args.first_call else warm_times(model, tensors, args.runtimes)
    (report_first_calls if args.first_call else report_warm)(found)


if __name__ == "__main__":
    main()
