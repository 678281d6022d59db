"""Builds a native function from `Value`s and `Pointer`s: its parameters, locals, calls and loops."""

from __future__ import annotations

import contextlib
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from pypto.backends.cpu.llvm.emitter import Emitter
from pypto.backends.cpu.llvm.emitter import Module as Module
from pypto.backends.cpu.llvm.values import Cell, Pointer, Value, constant, int64
from pypto.ir.dtype import INT64, DataType

R = TypeVar("R", bound=tuple[Pointer | Value, ...])

ZERO_PAGE_BYTES = 4096


class NativeFunction(Emitter):
    """A function under construction. Each call of `pointer`, `integer` or their like adds parameters, in order."""

    @staticmethod
    def of(value: Value | Pointer) -> NativeFunction:
        assert isinstance(value.function, NativeFunction)
        return value.function

    def pointer(self) -> Pointer:
        self.parameters.append(pointer := Pointer(self, f"%a{len(self.parameters)}"))
        return pointer

    def integer(self) -> Value:
        self.parameters.append(integer := Value(self, f"%a{len(self.parameters)}", INT64))
        return integer

    def pointers(self, count: int) -> list[Pointer]:
        return [self.pointer() for _ in range(count)]

    def integers(self, count: int) -> list[Value]:
        return [self.integer() for _ in range(count)]

    def record(self, fields: Callable[..., R]) -> R:
        """Adds a parameter for each field of a named tuple."""
        return fields(
            *(self.pointer() if x is Pointer else self.integer() for x in typing.get_type_hints(fields).values())
        )

    def constant(self, value: float, dtype: DataType = INT64, lanes: int | None = None) -> Value:
        return constant(self, value, dtype, lanes)

    def i64(self, value: Value | int) -> Value:
        return int64(self, value)

    def cell(self, initial: Value | int) -> Cell:
        return Cell(self.i64(initial))

    def stack(self, size: int) -> Pointer:
        return Pointer.on_stack(self, size)

    def symbol(self, name: str) -> Pointer:
        return Pointer(self, name)

    def zeros(self) -> Pointer:
        """Memory that reads as zero, for a load whose mask has failed."""
        self.module.globals["@zeros"] = f"@zeros = internal constant [{ZERO_PAGE_BYTES} x i8] zeroinitializer, align 64"
        return self.symbol("@zeros")

    def text_constant(self, text: str) -> Pointer:
        """Returns a constant C string, in UTF-8."""
        data, name = text.encode() + b"\0", f"@text{len(self.module.globals)}"
        escaped = "".join(f"\\{byte:02X}" for byte in data)
        self.module.globals[name] = f'{name} = internal constant [{len(data)} x i8] c"{escaped}"'
        return self.symbol(name)

    def call_int(self, callee: str, *arguments: Value | Pointer | int) -> Value:
        return Value(self, self.call(callee, *arguments, returns="i64"), INT64)

    def call_pointer(self, callee: str, *arguments: Value | Pointer | int) -> Pointer:
        return Pointer(self, self.call(callee, *arguments, returns="ptr"))

    def library(self, name: str) -> str:
        """Imports a routine that is compiled once and shared by all kernels, and returns its name."""
        self.module.imports.add(name)
        return name

    def library_address(self, name: str) -> Pointer:
        symbol = f'@"{self.library(name)}"'
        self.module.globals.setdefault(symbol, f"declare void {symbol}()")
        return self.symbol(symbol)

    def store_all(self, record: Pointer, values: Sequence[Value | Pointer | int]) -> None:
        for number, value in enumerate(values):
            self.do(f"store {value if isinstance(value, Pointer) else self.i64(value)}, {record + 8 * number}")

    def load_all(self, record: Pointer, *types: type[Value | Pointer]) -> list[Any]:
        places = (record + 8 * number for number in range(len(types)))
        return [x.load_pointer() if kind is Pointer else x.load(INT64) for x, kind in zip(places, types, strict=True)]

    def leave(self, result: Value | Pointer | int | None = None) -> None:
        self.do("ret void" if result is None else f"ret {self.i64(result) if isinstance(result, int) else result}")
        self._start(self._label())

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
