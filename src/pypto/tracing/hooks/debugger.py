"""The debugger that `breakpoint()` starts in an eager kernel. It steps over the hooks around each operation."""

from __future__ import annotations

import os
import pdb
import sys
from types import FrameType

from pypto.language.locations import GENERATED
from pypto.tracing.introspection import is_users_code


class KernelDebugger(pdb.Pdb):
    def stop_here(self, frame: FrameType) -> bool:
        code = frame.f_code
        is_generated = code.co_filename.startswith(("<string>", "<frozen", GENERATED))
        return not is_generated and is_users_code(code, frame.f_globals) and super().stop_here(frame)


def is_pdb_the_default() -> bool:
    """Whether `breakpoint` would start pdb. An editor or pytest may have put in its own."""
    is_pdbs = sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT")
    return is_pdbs and getattr(pdb.set_trace, "__module__", "") == "pdb"


def set_trace() -> None:
    KernelDebugger().set_trace(sys._getframe(1))
