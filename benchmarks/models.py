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

from benchmarks import limits, runtimes, timing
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
    "Default": {"backend": "openpto"},
    "Frozen": {"backend": "openpto", "options": {"freeze": True}},
}


def compiled(model, tensors, compiler):
    return functools.partial(torch.compile(model, fullgraph=True, dynamic=False, **COMPILERS[compiler]), *tensors)


def raced(calls, want, **yardsticks):
    """The times of the calls, once each has given `want`, and of the yardsticks."""
    for name, call in calls.items():
        with torch._inductor.config.patch(freezing=name == "Inductor" and not torch.is_grad_enabled()):  # for Dynamo
            got = torch.as_tensor(call()).float()
        limit = TOLERANCE * want.abs().max().item()
        torch.testing.assert_close(got, want, rtol=0, atol=limit, msg=lambda text, name=name: f"{name}: {text}")
    return timing.race(calls | yardsticks, ROUNDS, SETTLE)


def warm_row(model, tensors, args):
    calls = {"Eager": functools.partial(model, *tensors)}
    calls |= {name: compiled(model, tensors, name) for name in ("Inductor", "Default", "Frozen")}
    spin, done = limits.arithmetic(torch.float32)
    times = raced(calls | (runtimes.calls_of(model, tensors) if args.runtimes else {}), model(*tensors), peak=spin)
    least = times.pop("peak") * limits.operations(calls["Eager"]) / done
    fastest = min(time for name, time in times.items() if name not in ("Default", "Frozen"))
    ratios = {
        "Frozen against the fastest": fastest / times["Frozen"],
        "Default against eager": times["Eager"] / times["Default"],
    }
    return times, ratios | {"Frozen's share of the peak": least / times["Frozen"]}


def bf16_row(model, tensors, _):
    """BF16 keeps three digits, and a deep model fewer, so the check is only that each gives the same function."""
    calls, want = runtimes.calls_of(model, tensors, in_bf16=True), model(*tensors)
    tensors = [each.bfloat16() if each.is_floating_point() else each for each in tensors]
    calls |= {"Eager": functools.partial(model.bfloat16(), *tensors), "Frozen": compiled(model, tensors, "Frozen")}
    errors = {name: (torch.as_tensor(call()).float() - want).norm() / want.norm() for name, call in calls.items()}
    assert errors["Frozen"] <= 2 * errors["Eager"], errors
    times = timing.race(calls, ROUNDS, SETTLE)
    return times, {"Frozen against OpenVINO": times["OpenVINO"] / times["Frozen"]}


@torch.enable_grad()
def training_row(model, tensors, _):
    """A forward and a backward pass, without dropout. It gives the gradient of the first weights."""
    weights, direction = [*model.parameters()], torch.randn_like(model(*tensors))

    def step(forward):
        return lambda: torch.autograd.grad(forward(*tensors), weights, direction, allow_unused=True)[0]

    calls = {"Eager": step(model), "Inductor": step(torch.compile(model, dynamic=False))}
    calls["Default"] = step(torch.compile(model, fullgraph=True, dynamic=False, backend="openpto"))
    times = raced(calls, calls["Eager"]())
    return times, {"Against the faster": min(times["Eager"], times["Inductor"]) / times["Default"]}


def first_call_row(model, tensors, _):
    """The seconds of a first call with empty caches. `aot_eager` is the part that Dynamo and AOTAutograd take."""

    def first_call(compiler):
        torch.compiler.reset()
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(PYPTO_CACHE_DIR=folder, TORCHINDUCTOR_CACHE_DIR=folder)
            return timing.seconds(compiled(model, tensors, compiler))

    first_call("aot_eager")  # for the imports
    capture, theirs, ours = map(first_call, ("aot_eager", "Inductor", "Default"))
    times = {"Torch's capture": capture, "Inductor's share": theirs - capture, "Our share": ours - capture}
    return times, {"Ours over Inductor's": (ours - capture) / (theirs - capture)}


MEASURES = {"warm": warm_row, "bf16": bf16_row, "training": training_row, "first-call": first_call_row}


def report(measure, found):
    """Prints each model's times and ratios, and the ratios' means."""
    unit, scale = ("Seconds", 1) if measure == "first-call" else ("Milliseconds", 1e3)
    rows = []
    for name, (times, ratios) in found.items():
        rows.append([name, *(f"{x * scale:.1f}" for x in times.values()), *(f"{x:.2f}" for x in ratios.values())])
    means = (statistics.geometric_mean(each[key] for _, each in found.values()) for key in ratios)
    table(
        measure, [unit, *times, *ratios], [*rows, ["geometric mean", *[""] * len(times), *(f"{x:.2f}" for x in means)]]
    )


@torch.no_grad()
def main():
    models = MODELS | OTHER_MODELS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=models, default=MODELS)
    parser.add_argument("--others", dest="only", action="store_const", const=OTHER_MODELS, help="other families")
    parser.add_argument("--runtimes", action="store_true", help="add ONNX Runtime and OpenVINO as peers")
    parser.add_argument("--measure", choices=MEASURES, default="warm")
    args, found = parser.parse_args(), {}
    timing.keep_freed_memory()
    for name in args.only:
        torch.manual_seed(0)
        torch.compiler.reset()
        model, tensors = models[name]()
        found[name] = MEASURES[args.measure](Hidden(model), tensors, args)
    report(args.measure, found)


if __name__ == "__main__":
    main()
