"""Generating with SmolLM2 in eager torch on `npu` and on `cpu`, taking turns: `python -m benchmarks.npu`.

Both run the CPU's kernels, so the difference is the cost of the device's dispatch. The model comes from the Hub.
"""

import argparse
import copy
import functools
import statistics

import torch
import transformers

import pypto  # noqa: F401  for the device
from benchmarks import timing
from benchmarks.models import SMOLLM2

TOKENS = 32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=getattr(torch, options.dtype))
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM2)("The capital of France is", return_tensors="pt")
    settings = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
    calls = {
        device: functools.partial(copy.deepcopy(model).to(device).generate, **prompt.to(device), **settings)
        for device in ("cpu", "npu")
    }
    texts = [call().tolist() for call in calls.values()]
    if options.dtype == "float32" and texts[0] != texts[1]:  # 16-bit products add in another order on `npu`
        raise SystemExit("the two devices generate different tokens")
    rounds = [[timing.seconds(call) for call in calls.values()] for _ in range(options.rounds)]
    for device, times in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"{device}: {statistics.median(times) / TOKENS * 1e3:.1f} ms a token")
    ratios = [npu / cpu for cpu, npu in rounds]
    print(f"npu / cpu: {statistics.median(ratios):.2f} (rounds from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
