"""Answers a prompt with a language model that runs on PyPTO kernels. It needs `pip install openpto[examples]`."""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from . import DEFAULT_MODEL
from .formats import FORMATS
from .model import Llama


def encode(tokenizer, prompt: str) -> list[int]:
    if tokenizer.chat_template is None:
        return tokenizer(prompt)["input_ids"]
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]


def compare(model: Llama, source, prompt: list[int], answer: list[int]) -> bool:
    """Prints how the logits and the text differ from those of `transformers`, and says whether the text is equal."""
    sequence, model.length = prompt + answer, 0
    with torch.inference_mode():
        logits = source(torch.tensor([sequence])).logits[0]
        greedy = source.generate(torch.tensor([prompt]), max_new_tokens=len(answer), do_sample=False)[0].tolist()
    error = (model.feed(sequence, keep=len(sequence)) - logits).abs().max()
    print(f"logits differ from transformers' by at most {error:.1e}; the largest is {logits.abs().max():.1f}")
    print(f"its {len(answer)} greedy tokens are {'identical' if greedy == sequence else 'DIFFERENT'}")
    return greedy == sequence


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.generate", description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama model on the Hugging Face hub, or its folder")
    parser.add_argument("--weights", choices=FORMATS, default="fp32", help="how the weights are stored")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    parser.add_argument("--check", action="store_true", help="compare the logits and the text with transformers'")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    source = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    prompt, ends = encode(tokenizer, options.prompt), source.generation_config.eos_token_id
    model = Llama(source, capacity=len(prompt) + options.tokens, weights=options.weights)

    answer, printer = [], TextStreamer(tokenizer, skip_special_tokens=True)
    for token in model.generate(prompt, options.tokens, stop=ends if isinstance(ends, list) else [ends]):
        answer.append(token)
        printer.put(torch.tensor([token]))
    printer.end()
    differs = options.check and not compare(model, source, prompt, answer)
    return int(differs and options.weights == "fp32")  # rounded weights may well choose other words


if __name__ == "__main__":
    sys.exit(main())
