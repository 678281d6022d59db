"""Names for the buffers and registers that the compiler makes, and the words in which a message gives them.

Such a name is a role and an owner: `grad:weight` is the gradient of the author's `weight`, and `tape:` some tape.
"""

from __future__ import annotations

from typing import Literal

Role = Literal["grad", "tape", "history", "sums", "padding", "temporary", "valid", "identity", "choice"]

UNNAMED = ("tile", "local")  # a tensor that the kernel binds to no plain name

_PHRASES = {
    "grad": "the gradient of",
    "tape": "the tape of",
    "history": "the history of",
    "sums": "the partial sums of",
    "padding": "the padding of",
    "temporary": "a working copy of",
    "valid": "the valid shape of",
    "identity": "the identity of",
    "choice": "which tensor is",
}


def derived(role: Role, owner: str = "") -> str:
    return f"{role}:{'' if owner in UNNAMED else owner}"


def is_derived(name: str) -> bool:
    role, colon, _ = name.partition(":")
    return bool(colon) and role in _PHRASES


def described(name: str) -> str:
    """Returns a name for a sentence, as in "the gradient of `weight`"."""
    if not is_derived(name):
        return f"`{name}`"
    role, _, owner = name.partition(":")
    return f"{_PHRASES[role]} {described(owner) if owner else 'an intermediate value'}"


def listed(name: str) -> str:
    """Returns a name for a list of parameters, as in `grad_weight`."""
    return name.replace(":", "_") if is_derived(name) else name
