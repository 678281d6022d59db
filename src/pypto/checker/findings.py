"""What the checker reports."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pypto.ir.location import Location


class Kind(enum.StrEnum):
    PADDING = "padding"
    UNWRITTEN = "unwritten"
    OUT_OF_RANGE = "out-of-range"
    INDEX = "index"
    OVERHANG = "overhang"
    RACE = "race"
    NON_FINITE = "non-finite"
    RAISES = "raises"
    REBOUND = "rebound"
    LIMIT = "limit"
    HINT = "hint"


class Iteration(NamedTuple):
    loop: Location
    value: int  # of the index that the user's program sees


@dataclass(frozen=True)
class Finding:
    """One fault, at the place and in the iteration where it first arose."""

    kind: Kind
    location: Location
    message: str
    advice: str
    iterations: tuple[Iteration, ...] = ()

    @property
    def file(self) -> str:
        return self.location.file

    @property
    def line(self) -> int:
        return self.location.line

    @property
    def indices(self) -> tuple[int, ...]:
        """The index of each enclosing run-time loop, outermost first."""
        return tuple(iteration.value for iteration in self.iterations)

    @property
    def identity(self) -> Hashable:
        """What makes two findings the same. A message from a run quotes its data, so it is left out."""
        is_static = self.kind in (Kind.REBOUND, Kind.LIMIT, Kind.HINT)
        return self.kind, self.location, self.message if is_static else None

    def __str__(self) -> str:
        lines = [f"{self.location}: {'warning' if self.kind is Kind.HINT else 'error'}: {self.message} [{self.kind}]"]
        if source := self.location.text:
            lines.append(f"{self.line:5} | {source}")
        caller = self.location.caller
        while caller:
            lines.append(f"  note: called from {caller}, in {caller.function}")
            caller = caller.caller
        lines += [f"  note: at index {value} of the loop at {loop}" for loop, value in self.iterations]
        lines += f"  help: {self.advice}".replace("\n", "\n    ").split("\n")
        return "\n".join(map(_printable, lines))


def _printable(text: str) -> str:
    """Escapes control characters, so that a tensor's name cannot start a line or steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    first: dict[Hashable, Finding] = {}
    for finding in findings:
        first.setdefault(finding.identity, finding)
    return list(first.values())
