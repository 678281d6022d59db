"""Teaches a language model a short text, with its norms, MLP and attention as differentiable kernels.

It needs `pip install openpto[examples]`.
"""

import argparse
import copy
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..generate import DEFAULT_MODEL
from .training import train, use_kernels

TEXT = """A kernel works on tiles. It loads a tile, computes with it, and stores the result. The compiler keeps each \
tile in cache, or in registers, for as long as it is needed, and spreads the iterations of a loop over the cores \
whenever they do not depend on each other. To train with a kernel, the compiler also writes its backward pass: it \
computes the forward values again, and then takes the operations from last to first."""
TOLERANCE = 1e-3  # of a loss


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.finetune", description=__doc__)
    parser.add_argument("text", nargs="?", default=TEXT)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama model on the Hugging Face hub, or its folder")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rate", type=float, default=5e-5, help="the learning rate")
    options = parser.parse_args()

    batch = AutoTokenizer.from_pretrained(options.model)(options.text, return_tensors="pt")["input_ids"]
    if batch.numel() < 2:
        parser.error("the text must have at least two tokens")
    plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    runs = [train(model, batch, options.steps, options.rate) for model in (use_kernels(copy.deepcopy(plain)), plain)]

    print(f"step  {'loss with kernels':>25}  {'with plain PyTorch':>25}")
    differences = [0.0]
    for step in range(options.steps):
        losses = []
        print(f"{step + 1:4}", end="")
        for run in runs:
            began = time.perf_counter()
            losses.append(next(run))
            print(f"  {losses[-1]:14.6f} in {time.perf_counter() - began:5.2f} s", end="", flush=True)
        print()
        differences.append(abs(losses[0] - losses[1]))
    print(f"the losses differ by at most {max(differences):.1e}")
    return int(not all(each < TOLERANCE for each in differences))


if __name__ == "__main__":
    sys.exit(main())
