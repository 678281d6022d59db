"""Python functions that are written out for the speed of a warm call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pypto.language.locations import GENERATED


class Source:
    """The lines of a function. They name objects by number, and of the user's text hold only identifiers."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, object] = {}

    def name(self, value: object) -> str:
        name = f"k{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def require(self, *conditions: str) -> None:
        if conditions:
            self.lines.append(f"if not ({' and '.join(conditions)}): return NotImplemented")

    @contextlib.contextmanager
    def indented(self) -> Iterator[None]:
        start = len(self.lines)
        yield
        self.lines[start:] = [f"    {line}" for line in self.lines[start:]]

    @contextlib.contextmanager
    def refusing_on(self, error: type[Exception]) -> Iterator[None]:
        self.lines.append("try:")
        with self.indented():
            yield
        self.lines.append(f"except {self.name(error)}: return NotImplemented")

    def function(self, parameters: Iterable[str]) -> Callable[..., Any]:
        text = "\n    ".join([f"def generated({', '.join(parameters)}):", *self.lines])
        exec(compile(text, GENERATED, "exec"), self.namespace)
        return self.namespace.pop("generated")  # type: ignore[return-value]
