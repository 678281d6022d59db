"""What native code needs of torch: its thread pool, through libtorch's stable C interface."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

import torch

# The pool's threads do not survive a fork, and a child that waited for them would hang.
_pool_is_lost = ctypes.c_int64(0)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_pool_is_lost, "value", 1))


def symbols() -> dict[str, int]:
    folder = Path(torch.__file__).parent / "lib"
    library = ctypes.CDLL(str(next(x for x in folder.glob("*torch_cpu.*") if x.suffix in (".so", ".dylib", ".dll"))))
    names = "torch_parallel_for", "torch_get_num_threads"
    addresses = {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names}
    return addresses | {"pool_is_lost": ctypes.addressof(_pool_is_lost)}
