"""The example text generator in each format of weights: its speed beside a peer's, and its perplexity."""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import timing
from benchmarks.perplexity import TEXT, perplexity, rounded_to_q4_0
from benchmarks.tables import table
from examples.generate import DEFAULT_MODEL
from examples.generate.formats import FORMATS
from examples.generate.model import Llama


class Reference:
    """`Llama.feed` by `transformers`: its forward pass with its own cache, and none of the overhead of `generate`."""

    def __init__(self, source):
        self._source, self._cache = source, None

    @torch.inference_mode()
    def feed(self, tokens, keep=1):
        output = self._source(torch.tensor([tokens]), past_key_values=self._cache, use_cache=True, logits_to_keep=keep)
        self._cache = output.past_key_values
        return output.logits[0]


def speeds(model, prompt, steps):
    """Tokens a second for the prompt, and for `steps` greedy tokens after it."""
    chosen = []

    def step(tokens):
        return timing.seconds(lambda: chosen.append(int(model.feed(tokens).argmax())))

    return len(prompt) / step(prompt), steps / sum(step(chosen[-1:]) for _ in range(steps))


def race(model, peer, prompt, options):
    """The cells for each phase: our median speed, the peer's, and their ratio."""
    speeds(model, prompt, 1)  # compiles
    ours, theirs = [], []
    for _ in range(options.rounds):
        model.length = 0
        ours.append(speeds(model, prompt, options.steps))
        theirs.append(peer())
    for phase in range(2):
        our, their = (statistics.median(each[phase] for each in side) for side in (ours, theirs))
        yield from (f"{our:.1f}", f"{their:.1f}", f"**{our / their:.2f}**")


def rows(options, folder):
    source = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    text = AutoTokenizer.from_pretrained(options.model)(TEXT)["input_ids"]
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(source.config.vocab_size, [options.prompt], generator=generator).tolist()
    exact = perplexity(Reference(source).feed(text, len(text)), text)

    def quality(model):
        found = perplexity(model.feed(text, len(text)), text)
        return f"{found:.2f}", f"{found / exact - 1:+.1%}"

    if options.llama_cpp:
        from benchmarks import llama_cpp

        llama_cpp.export(source, exported := folder / "source.gguf")
    for weights in options.weights:
        if options.llama_cpp:
            peer = functools.partial(llama_cpp.speeds, llama_cpp.convert(exported, weights), len(prompt), options.steps)
        else:
            peer = lambda: speeds(Reference(source), prompt, options.steps)  # noqa: E731
        model = Llama(source, max(len(text), len(prompt) + options.steps), weights)
        cells, model.length = quality(model), 0
        yield weights, *race(model, peer, prompt, options), *cells
    if "int4" in options.weights:
        yield "plain Q4_0, in PyTorch", *[""] * 6, *quality(Reference(rounded_to_q4_0(source)))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--llama-cpp", action="store_true", help="race llama.cpp, not eager transformers in FP32")
    parser.add_argument("--prompt", type=int, default=256, help="the length of the prompt")
    parser.add_argument("--steps", type=int, default=32, help="the tokens to decode in each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if min(options.prompt, options.steps, options.rounds) < 1:
        parser.error("--prompt, --steps and --rounds must be at least 1")

    timing.keep_freed_memory()
    peer = "llama.cpp" if options.llama_cpp else "transformers"
    title = f"{options.model}, tokens a second, a prompt of {options.prompt}, {torch.get_num_threads()} threads"
    header = "Weights", "Prompt", peer, "Ratio", "Decode", peer, "Ratio", "Perplexity", "Against FP32"
    with tempfile.TemporaryDirectory() as folder:
        table(title, header, rows(options, Path(folder)))


if __name__ == "__main__":
    main()
