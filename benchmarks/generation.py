"""Prefill and decode of the example text generator, beside eager `transformers` on the same FP32 weights."""

import argparse
import statistics

import torch
from transformers import AutoModelForCausalLM

from benchmarks import timing
from examples.generate import DEFAULT_MODEL
from examples.generate.model import Llama

TARGETS = {"prefill": 1.0, "decode": 1.5}


class Reference:
    """`Llama.feed` by `transformers`: its forward pass with its own cache, and none of the overhead of `generate`."""

    def __init__(self, source):
        self._source, self._cache = source, None

    @torch.inference_mode()
    def feed(self, tokens):
        output = self._source(torch.tensor([tokens]), past_key_values=self._cache, use_cache=True, logits_to_keep=1)
        self._cache = output.past_key_values
        return output.logits[0]


def one_round(model, prompt, steps):
    """The tokens per second of each phase of one generation, and the tokens that it chose."""
    chosen = []

    def step(tokens):
        return timing.seconds(lambda: chosen.append(int(model.feed(tokens).argmax())))

    prefill = step(prompt)
    decode = statistics.median(step(chosen[-1:]) for _ in range(steps))
    return {"prefill": len(prompt) / prefill, "decode": 1 / decode}, chosen


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompt", type=int, default=256, help="the length of the prompt")
    parser.add_argument("--steps", type=int, default=16, help="the tokens to decode in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    timing.keep_freed_memory()
    source = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = Llama(source, capacity=options.prompt + options.steps)
    prompt = torch.randint(len(model.table), [options.prompt], generator=torch.Generator().manual_seed(0)).tolist()
    rounds = []
    for _ in range(1 + options.rounds):  # the first compiles
        model.length = 0
        ours, our_tokens = one_round(model, prompt, options.steps)
        theirs, their_tokens = one_round(Reference(source), prompt, options.steps)
        if our_tokens != their_tokens:
            raise SystemExit(f"the tokens differ: {our_tokens} against {their_tokens}")
        rounds.append((ours, theirs))

    print(f"{options.model}, FP32, a prompt of {options.prompt} tokens, {torch.get_num_threads()} threads")
    print(f"{'tokens/s':10}{'OpenPTO':>10}{'transformers':>14}{'ratio':>8}{'target':>8}")
    for phase, target in TARGETS.items():
        ours, theirs = (statistics.median(each[phase] for each in side) for side in zip(*rounds[1:], strict=True))
        print(f"{phase:10}{ours:10.1f}{theirs:14.1f}{ours / theirs:8.2f}{target:8.1f}")


if __name__ == "__main__":
    main()
