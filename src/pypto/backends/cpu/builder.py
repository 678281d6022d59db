"""Writes LLVM IR as text: modules, and functions with structured control flow."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from pypto.backends.cpu.target import Target
from pypto.backends.cpu.values import Pointer, Value, literal
from pypto.ir.dtype import INT64, DataType

T = TypeVar("T")
Operand = Value | Pointer

ZERO_PAGE_BYTES = 1024


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.imports: set[str] = set()  # the library routines that it calls
        self.exports: set[str] = set()
        self.globals: dict[str, str] = {}
        self._bodies: dict[str, str] = {}

    def add(self, function: Function, name: str | None = None) -> str:
        """Only a named function is exported. Of the others, equal ones are one."""
        body = function.text()
        if body not in self._bodies:
            self._bodies[body] = symbol = f'@"{name or f"f{len(self._bodies)}"}"'
            self.exports.update([name] if name else [])
            linkage = "" if name else "internal "
            self.globals[symbol] = f"define {linkage}{function.returns} {symbol}{body}"
        return self._bodies[body]

    def text(self) -> str:
        width = self.target.vector_bytes * 8
        attributes = f'noinline nounwind "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}"'
        return "\n".join([*self.globals.values(), f"attributes #0 = {{ {attributes} }}\n"])


class Cell:
    """A mutable local. LLVM turns it into a register."""

    def __init__(self, function: Function, initial: Value) -> None:
        self._function, self._like = function, initial
        self._address = function.in_prologue(f"alloca {initial.type}")
        self.set(initial)

    def get(self) -> Value:
        return self._like.named(self._function.emit(f"load {self._like.type}, ptr {self._address}"))

    def set(self, value: Value | int) -> None:
        self._function.do(f"store {self._like.lift(value)}, ptr {self._address}")


class Function:
    """`signature` has a letter for each parameter: `p` for a pointer, `i` for an int64."""

    def __init__(self, module: Module, signature: str, returns: str = "void") -> None:
        self.module, self.target, self.returns = module, module.target, returns
        self.parameters: list[Any] = [
            Pointer(self, f"%a{number}") if kind == "p" else Value(self, f"%a{number}", INT64)
            for number, kind in enumerate(signature)
        ]
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._known: dict[Hashable, Any] = {}

    def text(self) -> str:
        end = ["ret void"] if self.returns == "void" else ["unreachable"]
        lines = "\n  ".join([*self._prologue, *self._lines, *end])
        return f"({', '.join(map(str, self.parameters))}) #0 {{\n  {lines}\n}}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def in_prologue(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._prologue.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        if instruction not in self._known:
            self._known[instruction] = self.emit(instruction)
        name: str = self._known[instruction]
        return name

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for `key` at a point that dominates this one, or else gives now."""
        if key not in self._known:
            self._known[key] = make()
        result: T = self._known[key]
        return result

    def constant(self, value: float, dtype: DataType = INT64, lanes: int | None = None) -> Value:
        return Value(self, literal(value, dtype, lanes), dtype, lanes)

    def i64(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def cell(self, initial: Value | int) -> Cell:
        return Cell(self, self.i64(initial))

    def stack(self, size: int) -> Pointer:
        return Pointer(self, self.in_prologue(f"alloca [{size} x i8], align 64"))

    def symbol(self, name: str) -> Pointer:
        return Pointer(self, name)

    def zeros(self) -> Pointer:
        """Memory that reads as zero, for a load whose guard has failed."""
        self.module.globals["@zeros"] = f"@zeros = internal constant [{ZERO_PAGE_BYTES} x i8] zeroinitializer, align 64"
        return self.symbol("@zeros")

    def call(self, callee: str | Pointer, *arguments: Operand | int, returns: str = "void", pure: bool = False) -> str:
        """Calls a function of this module, a pointer, or a name that the linker will find."""
        operands = [x if isinstance(x, Pointer) else self.i64(x) for x in arguments]
        if isinstance(callee, str) and not callee.startswith("@"):
            callee = f'@"{callee}"'
            self.module.globals.setdefault(callee, f"declare {returns} {callee}({', '.join(x.type for x in operands)})")
        text = f"call {returns} {callee if isinstance(callee, str) else callee.name}({', '.join(map(str, operands))})"
        if returns == "void":
            self.do(text)
            return ""
        return self.pure(text) if pure else self.emit(text)

    def call_int(self, callee: str, *arguments: Operand | int) -> Value:
        return Value(self, self.call(callee, *arguments, returns="i64"), INT64)

    def call_pointer(self, callee: str, *arguments: Operand | int) -> Pointer:
        return Pointer(self, self.call(callee, *arguments, returns="ptr"))

    def library(self, name: str) -> str:
        """The name of a routine that is compiled once, and shared by all kernels."""
        self.module.imports.add(name)
        return name

    def library_address(self, name: str) -> Pointer:
        symbol = f'@"{self.library(name)}"'
        self.module.globals.setdefault(symbol, f"declare void {symbol}()")
        return self.symbol(symbol)

    def store_all(self, record: Pointer, values: Sequence[Operand | int]) -> None:
        for number, value in enumerate(values):
            self.do(f"store {value if isinstance(value, Pointer) else self.i64(value)}, {record + 8 * number}")

    def load_all(self, record: Pointer, signature: str) -> list[Any]:
        places = (record + 8 * number for number in range(len(signature)))
        return [x.load_pointer() if kind == "p" else x.load(INT64) for x, kind in zip(places, signature, strict=True)]

    def leave(self, result: Operand | int | None = None) -> None:
        self.do("ret void" if result is None else f"ret {result if isinstance(result, Pointer) else self.i64(result)}")
        self._start(self._label())

    def split_block(self) -> None:
        """Instruction selection is quadratic in the length of a block."""
        label = self._label()
        self.do(f"br label %{label}")
        self._start(label)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _start(self, label: str) -> None:
        self.do(f"{label}:")

    @contextlib.contextmanager
    def _region(self, condition: Value, then: str | None = None) -> Iterator[None]:
        body, after, known = self._label(), self._label(), len(self._known)
        self.do(f"br {condition}, label %{body}, label %{after}")
        self._start(body)
        yield
        self.do(f"br label %{then or after}")
        self._start(after)
        while len(self._known) > known:
            self._known.popitem()

    def when(self, condition: Value) -> contextlib.AbstractContextManager[None]:
        return self._region(condition)

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        header = self._label()
        self.do(f"br label %{header}")
        self._start(header)
        with self._region(condition(), then=header):
            yield

    @contextlib.contextmanager
    def loop(
        self,
        start: Value | int,
        stop: Value | int,
        step: Value | int = 1,
        only_while: Callable[[], Value] | None = None,
    ) -> Iterator[Value]:
        counter = self.cell(start)
        with self.repeat_while(lambda: only_while() & (counter.get() < stop) if only_while else counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index.named(self.emit(f"add nsw {index}, {self.i64(step).name}")))
