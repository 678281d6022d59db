"""A kernel's entry as one of Python's built-in functions. Through ctypes, the call alone is a fifth of a warm one."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.interface import Executable
from pypto.ir.dtype import INT64

CALL = "builtin.call"
MAX_ARGUMENTS = 32

ONE_ARGUMENT, _ANY_ARGUMENTS = 0x08, 0x80  # METH_O and METH_FASTCALL


def define(module: Module) -> None:
    """`call((address, owner), arguments, count)` passes ints to the function at the address, without the GIL.

    It always passes as many as it can hold. On x86-64 and AArch64, a function never sees those that it does not take.
    """
    f = NativeFunction(module, returns="ptr")
    (target, objects), count = f.pointers(2), f.integer()
    words = f.stack(8 * MAX_ARGUMENTS)
    with f.loop(0, count.min(MAX_ARGUMENTS)) as number:
        words.at(number, INT64).store(f.call_int("PyLong_AsLongLong", objects.at(number, INT64).load_pointer()))
    with f.when(f.call_pointer("PyErr_Occurred").as_int().ne(0)):
        f.leave(f.symbol("null"))
    entry = f.call_pointer("PyLong_AsVoidPtr", f.call_pointer("PyTuple_GetItem", target, 0))
    thread = f.call_pointer("PyEval_SaveThread")
    status = f.call(entry, *(words.at(f.i64(n), INT64).load(INT64) for n in range(MAX_ARGUMENTS)), returns="i64")
    f.call("PyEval_RestoreThread", thread)
    f.leave(f.call_pointer("PyLong_FromLongLong", count.named(status)))
    module.add(f, CALL)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("call", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_new_function: Callable[..., Callable[..., Any]] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDefinition), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def _definition(call: int, convention: int) -> _MethodDefinition:
    """Returns a `PyMethodDef`. It is cached, since Python points at it without owning it."""
    definition = _MethodDefinition(b"kernel", call, convention, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # functions may outlive this module as Python exits
    return definition


def bound(call: int, convention: int, first: object) -> Callable[..., Any]:
    """The native function at `call`, with `first` for its first argument."""
    return _new_function(_definition(call, convention), first, None)


def from_ctypes(function: Any, call: int) -> Executable:
    """Returns `function` as a built-in, which keeps it and its code alive. `call` is the address of `CALL`."""
    address = ctypes.c_void_p.from_address(ctypes.addressof(function)).value
    return bound(call, _ANY_ARGUMENTS, (address, function))
