"""A `Print` in native code: a call back into Python, with a description that is part of the code."""

from __future__ import annotations

import ctypes
import json
import sys

import numpy as np

from pypto.backends import printing
from pypto.backends.cpu.builder import Function
from pypto.backends.cpu.frame import Frame
from pypto.backends.cpu.values import Pointer
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import Expr, product

_INT64S = ctypes.POINTER(ctypes.c_int64)


def write(frame: Frame, node: ir.Print, status: Pointer) -> None:
    """The record holds the scalars of the text; then the array's address, size in bytes, shape and valid extents."""
    f, ref = frame.function, node.ref
    values = [frame.scalar(part) for part in node.text if isinstance(part, Expr)]
    if ref:
        count = product(ref.buffer.shape)
        size = (count + 1) // 2 if ref.buffer.is_packed else count * ref.buffer.dtype.bytes
        values += [frame.pointer(ref.buffer).as_int(), *map(frame.scalar, (size, *ref.shape, *node.valid))]
    text = [part if isinstance(part, str) else None for part in node.text]
    description = json.dumps([len(values), text, ref and [ref.dtype.name, ref.buffer.is_packed]])
    record = f.stack(8 * max(len(values), 1))
    f.store_all(record, values)
    f.call(f.library("python.print"), _constant(f, description), record, status)


def _constant(f: Function, text: str) -> Pointer:
    data, name = text.encode() + b"\0", f"@text{len(f.module.globals)}"
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    f.module.globals[name] = f'{name} = internal constant [{len(data)} x i8] c"{escaped}"'
    return f.symbol(name)


def _text(description: bytes, record: ctypes._Pointer[ctypes.c_int64]) -> str:
    count, parts, kind = json.loads(description)
    values = iter(record[:count])
    text = [next(values) if part is None else part for part in parts]
    if not kind:
        return printing.formatted(text, None)
    dtype, (address, size, *extents) = DataType[kind[0]], values
    memory = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)
    elements = printing.corner(memory, dtype, kind[1], extents[: len(extents) // 2], extents[len(extents) // 2 :])
    return printing.formatted(text, printing.numbers(elements, dtype))


def _print(
    description: bytes, record: ctypes._Pointer[ctypes.c_int64], status: ctypes._Pointer[ctypes.c_int64]
) -> None:
    """An exception, such as Ctrl-C or a closed pipe, ends the kernel as one from a signal handler does."""
    try:
        if not status[0]:
            print(_text(description, record), end="", file=sys.stdout)
    except BaseException as error:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(error))
        status[0] = -id(error)


_callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, _INT64S, _INT64S)(_print)
ROUTINES = {"python.print": ctypes.cast(_callback, ctypes.c_void_p).value or 0}
