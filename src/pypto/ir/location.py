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

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def render(self) -> str:
        """The chain with its source text, outermost first, as in a traceback."""
        source = linecache.getline(self.file, self.line).strip()
        own = f'  File "{self.file}", line {self.line}, in {self.function}' + (f"\n    {source}" if source else "")
        return f"{self.caller.render()}\n{own}" if self.caller else own


NOWHERE = Location("<unknown>", 0, "<unknown>")
