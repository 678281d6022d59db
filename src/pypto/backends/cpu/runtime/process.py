"""What native code needs of this process: functions of torch's stable C interface, and of Python's."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from pathlib import Path

import torch

_OF_TORCH = """torch_parallel_for torch_get_num_threads torch_get_mutable_data_ptr aoti_torch_is_contiguous
    aoti_torch_get_dtype aoti_torch_get_device_index aoti_torch_get_dim aoti_torch_get_sizes aoti_torch_get_strides
    aoti_torch_get_storage_offset aoti_torch_get_storage_size"""
_OF_PYTHON = """PyThread_get_thread_ident PyGILState_Ensure PyGILState_Release
    PyErr_CheckSignals PyErr_Occurred PyErr_Fetch PyErr_NormalizeException PyException_SetTraceback
    PyBytes_FromStringAndSize PyObject_CallOneArg PyLong_AsLongLong Py_DecRef Py_IncRef
    PyEval_SaveThread PyEval_RestoreThread PyLong_AsVoidPtr PyLong_FromLongLong PyTuple_GetItem
    PyObject_Type PyBytes_AsString PyTuple_New PyTuple_SetItem"""

_variables = {"pool_is_lost": ctypes.c_int64(0), "main_thread": ctypes.c_int64(threading.main_thread().ident or 0)}


def _after_fork() -> None:
    """Marks the thread pool as lost. A forked child that waited for its threads would hang."""
    _variables["pool_is_lost"].value, _variables["main_thread"].value = 1, threading.get_ident()


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def symbols() -> dict[str, int]:
    folder = Path(torch.__file__).parent / "lib"
    libtorch = ctypes.CDLL(str(next(x for x in folder.glob("libtorch_cpu.*") if x.suffix in (".so", ".dylib"))))
    functions = {name: libtorch[name] for name in _OF_TORCH.split()}
    functions |= {name: ctypes.pythonapi[name] for name in _OF_PYTHON.split()}
    addresses = {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}
    return addresses | {name: ctypes.addressof(variable) for name, variable in _variables.items()}
