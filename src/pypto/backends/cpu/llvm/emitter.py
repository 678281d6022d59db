"""LLVM IR as text: a module, and the instructions and blocks of one function."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol, TypeVar

from pypto.backends.cpu.processor import Processor
from pypto.ir.expr import wrap

T = TypeVar("T")

LONG_BLOCK = 200  # instructions
_SPLIT = 'callbr void asm sideeffect "", ""() to label %{} []'


class Typed(Protocol):
    """An instruction's operand. It prints as its type and its name."""

    name: str
    type: str


class Module:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.imports: set[str] = set()  # the library routines that it calls
        self.exports: set[str] = set()
        self.globals: dict[str, str] = {}
        self._bodies: dict[str, str] = {}

    def add(self, function: Emitter, name: str | None = None) -> str:
        """Adds a function and returns its symbol.

        Only a named one is exported, and equal bodies share a symbol.
        """
        body = function.text()
        if body not in self._bodies:
            self._bodies[body] = symbol = f'@"{name or f"f{len(self._bodies)}"}"'
            self.exports.update([name] if name else [])
            linkage = "" if name else "internal "
            self.globals[symbol] = f"define {linkage}{function.returns} {symbol}{body}"
        return self._bodies[body]

    def text(self) -> str:
        width = self.processor.vector_bytes * 8
        attributes = f'noinline nounwind "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}"'
        attributes += f' "target-cpu"="{self.processor.cpu}" "target-features"="{self.processor.feature_string}"'
        return "\n".join([*self.globals.values(), f"attributes #0 = {{ {attributes} }}\n"])


class Emitter:
    def __init__(self, module: Module, returns: str = "void") -> None:
        self.module, self.processor, self.returns = module, module.processor, returns
        self.parameters: list[Typed] = []
        self._allocations: list[str] = []  # LLVM gives a fixed place only to those in the first block
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._block_start = 0
        self._numbers = itertools.count()
        self._known: dict[Hashable, Any] = {}

    def text(self) -> str:
        end = ["ret void"] if self.returns == "void" else ["unreachable"]
        lines = "\n  ".join([*self._allocations, *self._prologue, *self._lines, *end])
        return f"({', '.join(map(str, self.parameters))}) #0 {{\n  {lines}\n}}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def in_prologue(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        if instruction.startswith("alloca"):
            self._allocations.append(f"{name} = {instruction}")
            return name
        if len(self._prologue) % LONG_BLOCK == LONG_BLOCK - 1:
            self._prologue.append(f"{_SPLIT.format(label := self._label())}\n  {label}:")
        self._prologue.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        return self.once(instruction, lambda: self.emit(instruction))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Reuses what `make` gave for `key`, if that code dominates this point; else calls it now."""
        if key not in self._known:
            self._known[key] = make()
        result: T = self._known[key]
        return result

    def call(self, callee: str | Typed, *arguments: Typed | int, returns: str = "void", pure: bool = False) -> str:
        """Calls a function of this module, a pointer, or a name that the linker will find."""
        if isinstance(callee, str) and not callee.startswith("@"):
            callee, types = f'@"{callee}"', ("i64" if isinstance(x, int) else x.type for x in arguments)
            self.module.globals.setdefault(callee, f"declare {returns} {callee}({', '.join(types)})")
        operands = ", ".join(f"i64 {wrap(x)}" if isinstance(x, int) else str(x) for x in arguments)
        text = f"call {returns} {callee if isinstance(callee, str) else callee.name}({operands})"
        if returns == "void":
            self.do(text)
            return ""
        return self.pure(text) if pure else self.emit(text)

    def split_block(self) -> None:
        """Ends the block if it has grown long, since instruction selection is quadratic in its length.

        LLVM would join blocks again across a plain branch. It cannot across an empty `asm goto`.
        """
        if len(self._lines) - self._block_start > LONG_BLOCK:
            self.do(_SPLIT.format(label := self._label()))
            self._start(label)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _start(self, label: str) -> None:
        self.do(f"{label}:")
        self._block_start = len(self._lines)

    @contextlib.contextmanager
    def _region(self, condition: Typed, then: str | None = None) -> Iterator[None]:
        body, after, known = self._label(), self._label(), len(self._known)
        self.do(f"br {condition}, label %{body}, label %{after}")
        self._start(body)
        yield
        self.do(f"br label %{then or after}")
        self._start(after)
        while len(self._known) > known:
            self._known.popitem()

    def when(self, condition: Typed) -> contextlib.AbstractContextManager[None]:
        return self._region(condition)

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Typed]) -> Iterator[None]:
        header = self._label()
        self.do(f"br label %{header}")
        self._start(header)
        with self._region(condition(), then=header):
            yield
