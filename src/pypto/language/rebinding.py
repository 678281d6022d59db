"""Code that was not rewritten cannot carry a rebound name round a loop. This catches code that tries to."""

from __future__ import annotations

from types import FrameType

from pypto.error import runtime_error
from pypto.language.recorder import LoopWatcher, Recorder, Region, is_ours, warn
from pypto.language.scalar import SymbolicScalar
from pypto.language.tensor import Tensor


class RebindingGuard(LoopWatcher):
    """Compares the locals of the frame that drives the loop, before and after the body."""

    def __init__(self, recorder: Recorder, frame: FrameType) -> None:
        while frame.f_back and is_ours(frame.f_code.co_filename):
            frame = frame.f_back
        self._recorder, self._frame = recorder, frame
        self._began = 0
        self._before: dict[str, Tensor | SymbolicScalar] = {}

    def entered(self, body: Region) -> None:
        self._began = next(self._recorder.clock)
        self._before = {k: v for k, v in self._frame.f_locals.items() if isinstance(v, Tensor | SymbolicScalar)}

    def leaving(self, body: Region) -> None:
        now = dict(self._frame.f_locals)
        for name, old in self._before.items():
            is_read = old.is_inherited_by(body, self._began) if isinstance(old, Tensor) else old.last_use > self._began
            # If another name still holds the old value, the body may have read it through that.
            if is_read and name in now and not any(value is old for value in now.values()):
                _check(name, old, now[name], body)

    def left(self, body: Region) -> None:
        self._before.clear()


def _check(name: str, old: Tensor | SymbolicScalar, new: object, body: Region) -> None:
    message = f"`{name}` is read and rebound in the loop at {body.loc}, and here the next iteration does not see that"
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if new.restates(old):
            return
        if old.static_type() != new.static_type():  # more likely a name used twice than an accumulator
            warn(message, body.loc)
            return
    elif new is None or (isinstance(new, SymbolicScalar) and isinstance(old, SymbolicScalar) and old.expr == new.expr):
        return
    runtime_error(f"{message}. Write `{name}[:] = ...` to update a tensor, or use a jit kernel that has its source")
