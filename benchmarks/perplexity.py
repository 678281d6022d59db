"""What a format of weights costs in quality. The text was written for this, by a language model."""

import copy
from pathlib import Path

import torch
import torch.nn.functional as F

from examples.generate.formats import GROUP

TEXT = Path(__file__).with_suffix(".txt").read_text()


def perplexity(logits, tokens):
    return F.cross_entropy(logits[:-1], torch.tensor(tokens[1:])).exp().item()


@torch.no_grad()
def rounded_to_q4_0(source):
    """A copy in which each group's extreme is the level -8, and every other weight is the nearest level."""
    rounded = copy.deepcopy(source)
    for matrix in (weight for weight in rounded.parameters() if weight.ndim == 2):
        groups = F.pad(matrix, [0, -matrix.shape[1] % GROUP]).unflatten(1, [-1, GROUP])
        scale = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
        levels = (groups / scale).nan_to_num().round().clamp(-8, 7)
        matrix.copy_((levels * scale.half()).flatten(1)[:, : matrix.shape[1]])
    return rounded
