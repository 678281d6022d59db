"""What native code needs of this process: torch's thread pool, through its stable C interface, and Python's own."""

from __future__ import annotations

import ctypes
import os
import threading
from pathlib import Path

import torch

_OF_TORCH = "torch_parallel_for torch_get_num_threads"
_OF_PYTHON = """PyThread_get_thread_ident PyGILState_Ensure PyGILState_Release
    PyErr_CheckSignals PyErr_Occurred PyErr_Fetch PyErr_NormalizeException PyException_SetTraceback
    PyBytes_FromStringAndSize PyObject_CallOneArg PyLong_AsLongLong Py_DecRef
    PyEval_SaveThread PyEval_RestoreThread PyLong_AsVoidPtr PyLong_FromLongLong PyTuple_GetItem"""

_variables = {"pool_is_lost": ctypes.c_int64(0), "main_thread": ctypes.c_int64(threading.main_thread().ident or 0)}


def _after_fork() -> None:
    """The pool's threads do not survive a fork, and a child that waited for them would hang."""
    _variables["pool_is_lost"].value, _variables["main_thread"].value = 1, threading.get_ident()


os.register_at_fork(after_in_child=_after_fork)


def symbols() -> dict[str, int]:
    folder = Path(torch.__file__).parent / "lib"
    libtorch = ctypes.CDLL(str(next(x for x in folder.glob("libtorch_cpu.*") if x.suffix in (".so", ".dylib"))))
    functions = {name: libtorch[name] for name in _OF_TORCH.split()}
    functions |= {name: ctypes.pythonapi[name] for name in _OF_PYTHON.split()}
    addresses = {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}
    return addresses | {name: ctypes.addressof(variable) for name, variable in _variables.items()}
