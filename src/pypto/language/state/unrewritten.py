"""Code that was not rewritten cannot carry a rebound name round a loop. This catches code that tries to."""

from __future__ import annotations

from types import CellType, FrameType

from pypto.error import runtime_error
from pypto.language.floats import SymbolicFloat
from pypto.language.recorder import LoopWatcher, Recorder, is_ours, warn
from pypto.language.regions import Region
from pypto.language.scalar import SymbolicScalar
from pypto.language.state.checkpoints import Checkpoint
from pypto.language.state.contents import TensorObject
from pypto.language.state.reach import names_in
from pypto.language.symmetric import ShmemTensor

Watched = TensorObject | SymbolicScalar | SymbolicFloat | ShmemTensor


class RebindingGuard(LoopWatcher):
    """Compares the locals of the frame that drives the loop, before and after the body."""

    def __init__(self, recorder: Recorder, frame: FrameType) -> None:
        while frame.f_back and is_ours(frame.f_code.co_filename):
            frame = frame.f_back
        self._recorder, self._frame = recorder, frame
        self._began = 0
        self._before: dict[str, Watched] = {}

    def at_header(self, body: Region) -> None:
        self._began = next(self._recorder.clock)
        code, visible = self._frame.f_code, self._frame.f_globals | self._frame.f_locals
        names = names_in(code).attributes.union(code.co_varnames, code.co_cellvars, code.co_freevars)
        self._checkpoint = Checkpoint({name: visible[name] for name in sorted(names & visible.keys())}, names)
        self._before = {k: v for k, v in self._frame.f_locals.items() if isinstance(v, Watched)}

    def at_back_edge(self, body: Region) -> None:
        now = dict(self._frame.f_locals)
        for name, old in self._before.items():
            # If another name held the old value all along, the body may have read it through that.
            is_kept = any(now.get(other) is value is old for other, value in self._before.items())
            if name in now and not is_kept and self._is_read(old, body):
                _check(name, old, now[name], body)
        for mutation in self._checkpoint.mutations():
            if not isinstance(mutation.owner, CellType) and mutation.owner is not self._frame.f_globals:
                message = f"`{mutation.text}` is changed in this run-time loop, but that happens while compiling, and "
                warn(message + "not in each iteration. Write into a tensor, as in `t[:] = ...`", body.loc)

    def _is_read(self, old: Watched, body: Region) -> bool:
        if isinstance(old, ShmemTensor):
            return old.is_used_in(body)
        if isinstance(old, TensorObject):
            return old.contents.is_exposed_in(body, self._began)
        return old.last_use > self._began

    def at_exit(self, body: Region) -> None:
        del self._before, self._checkpoint


def _check(name: str, old: Watched, new: object, body: Region) -> None:
    message = f"`{name}` is read and rebound in the loop at {body.loc}, and here the next iteration does not see that"
    if isinstance(old, ShmemTensor):
        runtime_error(f"{message}. Use one symmetric tensor, and choose between offsets in it")
    if isinstance(old, TensorObject) and isinstance(new, TensorObject):
        if new.contents.is_conversion_of(old.contents):
            return
        if old.contents.tile_type() != new.contents.tile_type():  # more likely a name used twice than an accumulator
            warn(message, body.loc)
            return
    elif new is None or (isinstance(new, SymbolicScalar) and isinstance(old, SymbolicScalar) and old.expr == new.expr):
        return
    runtime_error(f"{message}. Write `{name}[:] = ...` to update a tensor, or use a jit kernel that has its source")
