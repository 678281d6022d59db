"""Where in the user's program a node came from."""

from __future__ import annotations

import linecache
from typing import NamedTuple


class Location(NamedTuple):
    """A source line, with the chain of calls that led from the kernel to it."""

    file: str
    line: int
    function: str
    caller: Location | None = None
    label: str = ""  # the semantic label that was in force

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def render(self) -> str:
        """The chain with its source text, outermost first, as in a traceback. A recursion shows each line once."""
        entries: list[str] = []
        at: Location | None = self
        while at:
            entries.append(f'  File "{at.file}", line {at.line}, in {at.function}' + (at.text and f"\n    {at.text}"))
            at = at.caller
        return "\n".join(reversed(dict.fromkeys(entries)))


NOWHERE = Location("<unknown>", 0, "<unknown>")
