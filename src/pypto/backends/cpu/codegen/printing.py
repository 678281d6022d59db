"""A `Print` in native code: a call back into Python, with a description that is part of the code."""

from __future__ import annotations

import ctypes
import json
import sys
from collections.abc import Iterator

import numpy as np

from pypto.backends import printing
from pypto.backends.cpu.codegen import host
from pypto.backends.cpu.codegen.frame import Frame
from pypto.backends.cpu.llvm.values import Pointer
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import Expr


def write(frame: Frame, node: ir.Print, status: Pointer) -> None:
    """Emits the call. Its record has the description, the text's scalars, and the array's address and extents."""
    f, ref = frame.function, node.ref
    values = [frame.scalar(part) for part in node.text if isinstance(part, Expr)]
    if ref:
        values += [frame.pointer(ref.buffer).as_int(), *map(frame.scalar, (ref.buffer.bytes, *ref.shape, *node.valid))]
    text = [part if isinstance(part, str) else None for part in node.text]
    description = json.dumps([text, ref and [ref.dtype.name, ref.buffer.is_packed]])
    record = f.stack(8 * (1 + len(values)))
    f.store_all(record, [f.text_constant(description), *values])
    host.call_back(f, "python.print", record, 1 + len(values), status)


def _text(description: bytes, values: Iterator[int]) -> str:
    parts, kind = json.loads(description)
    text = [next(values) if part is None else part for part in parts]
    if not kind:
        return printing.formatted(text, None)
    dtype, (address, size, *extents) = DataType[kind[0]], values
    memory = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)
    elements = printing.corner(memory, dtype, kind[1], extents[: len(extents) // 2], extents[len(extents) // 2 :])
    return printing.formatted(text, printing.numbers(elements, dtype))


def _print(record: bytes) -> int:
    description, *values = memoryview(record).cast("q")
    print(_text(ctypes.string_at(description), iter(values)), end="", file=sys.stdout)
    return 0


FUNCTIONS = {"python.print": _print}
