"""Refuses a name that is rebound in a loop of code that was not rewritten, and so cannot be carried.

In a builder's block Python runs once by definition, so only a lost tensor is refused there. A jit kernel means what
Python would do, so in a function of it that has no source, so is any other change that the loop may read.
"""

from __future__ import annotations

import dis
import functools
import re
from types import CellType, CodeType, FrameType
from typing import Protocol

from pypto.error import runtime_error
from pypto.language.locations import is_ours
from pypto.language.recording import Recorder, warn
from pypto.language.regions import Region
from pypto.language.scalars.floats import SymbolicFloat
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.tensor.contents import TensorObject
from pypto.language.tensor.symmetric import ShmemTensor
from pypto.tracing.control_flow.checkpoints import Checkpoint, Mutation
from pypto.tracing.control_flow.places import leaves
from pypto.tracing.control_flow.reach import PRIVATE, names_in
from pypto.tracing.control_flow.stale import WHOLE, Mark, happens_once, refuse_at
from pypto.tracing.control_flow.trace import Trace
from pypto.tracing.sameness import is_same

CONSUMED = (
    "the body of a pypto.loop is recorded once, so a comprehension or a function such as `list` or `sum` gets only "
    "one item from it. Write a `for` statement, and add to a total or write into a tensor there"
)

Watched = TensorObject | SymbolicScalar | SymbolicFloat | ShmemTensor


class LoopWatcher(Protocol):
    """The `for` statement that is driving a loop, told of each body as it is recorded."""

    def at_header(self, body: Region) -> None: ...
    def at_back_edge(self, body: Region) -> None: ...
    def at_exit(self, body: Region) -> None: ...


class RebindingWatcher(LoopWatcher):
    """Compares the locals of the frame that drives the loop, before and after the body."""

    def __init__(self, recorder: Recorder, frame: FrameType) -> None:
        while frame.f_back and is_ours(frame.f_code.co_filename):
            frame = frame.f_back
        self._recorder, self._frame = recorder, frame
        self._trace = recorder if isinstance(recorder, Trace) else None
        self._began = 0
        self._before: dict[str, object] = {}

    def at_header(self, body: Region) -> None:
        self._began, self._offset = self._recorder.clock.tick(), self._frame.f_lasti
        code, visible = self._frame.f_code, self._frame.f_globals | self._frame.f_locals
        is_comprehension = PRIVATE in code.co_freevars or code.co_name.endswith(("comp>", "<genexpr>"))
        if self._trace and (is_comprehension or dis.opname[code.co_code[self._offset]] != "FOR_ITER"):
            runtime_error(CONSUMED)
        names = names_in(code).attributes.union(code.co_varnames, code.co_cellvars, code.co_freevars)
        self._checkpoint = Checkpoint({name: visible[name] for name in sorted(names & visible.keys())}, names)
        self._before = dict(self._frame.f_locals)

    def at_back_edge(self, body: Region) -> None:
        now = dict(self._frame.f_locals)
        for name, old in self._before.items():
            if (new := now.get(name, old)) is old:
                continue
            if isinstance(old, Watched):
                # If another name held the old value all along, the body may have read it through that.
                is_kept = any(now.get(other) is value is old for other, value in self._before.items())
                if not is_kept and self._is_read(old, body):
                    self._refuse_rebinding(name, old, new, body)
                continue
            is_lost = not is_same(old, new, by_contents=True) if self._trace else isinstance(new, TensorObject)
            if is_lost and name in _loaded_first(self._frame.f_code, self._offset):
                self._refuse_rebinding(name, old, new, body)
        for mutation in self._checkpoint.mutations():
            if not isinstance(mutation.owner, CellType) and mutation.owner is not self._frame.f_globals:
                self._check(mutation, body)

    def _check(self, mutation: Mutation, body: Region) -> None:
        message, trace = happens_once(f"`{mutation.text}` is changed", body), self._trace
        if mutation.route and isinstance(mutation.old, Watched):
            if self._is_read(mutation.old, body):
                self._refuse_rebinding(mutation.text, mutation.old, mutation.new, body)
            return
        if not mutation.route and isinstance(mutation.new, list):
            added = [x for x in leaves(mutation.new[len(mutation.old) :]) if isinstance(x, TensorObject)]
            ended = self._recorder.clock.tick()
            self._recorder.final_checks.append(
                lambda: refuse_at(message, body.loc) if any(x.contents._last_use > ended for x in added) else None
            )
        if not trace:
            once = f"`{mutation.text}` is changed in this run-time loop, which in a builder's block happens just once"
            warn(f"{once}. To change it in each iteration, write into a tensor, as in `t[:] = ...`", body.loc)
        elif not mutation.route and trace.stale.scopes[0].checkpoint.holds(mutation.owner):  # the host's log
            trace.stale.mark(WHOLE, Mark(message, mutation.owner))
        else:
            runtime_error(message)

    def _is_read(self, old: Watched, body: Region) -> bool:
        if isinstance(old, ShmemTensor):
            return old.is_used_in(body)
        if isinstance(old, TensorObject):
            return old.contents.is_exposed_in(body, self._began)
        return old.last_use > self._began

    def at_exit(self, body: Region) -> None:
        del self._before, self._checkpoint

    def _refuse_rebinding(self, name: str, old: object, new: object, body: Region) -> None:
        """Refuses a rebinding, unless the next iteration would do the same with the new value, or Ascend allows it."""
        message = f"`{name}` is read and rebound in the loop at {body.loc}, and the next iteration does not see that"
        if isinstance(old, ShmemTensor):
            runtime_error(f"{message}. Use one symmetric tensor, and choose between offsets in it")
        if isinstance(old, TensorObject) and isinstance(new, TensorObject):
            if new.contents.is_conversion_of(old.contents):
                return
            if not self._trace and old.contents.tile_type() != new.contents.tile_type():
                warn(message, body.loc)  # more likely a name used twice than an accumulator
                return
        elif new is None or (
            isinstance(new, SymbolicScalar) and isinstance(old, SymbolicScalar) and old.expr == new.expr
        ):
            return
        runtime_error(f"{message}. Write `{name}[:] = ...` to update a tensor, or use a jit kernel that has its source")


@functools.lru_cache(maxsize=64)
def _loaded_first(code: CodeType, offset: int) -> set[str]:
    """Returns the names that the `for` at this offset loads before it stores them, in the order of its text."""
    steps = [step for step in dis.get_instructions(code) if step.offset >= offset]
    end = steps[0].argval if steps[0].opname == "FOR_ITER" else offset
    is_loaded: dict[str, bool] = {}
    for step in steps:
        kinds = re.findall("(LOAD|STORE)_(?:FAST|DEREF|NAME)", step.opname) if step.offset < end else []
        for kind, name in zip(kinds, step.argval if isinstance(step.argval, tuple) else [step.argval], strict=False):
            is_loaded.setdefault(name, kind == "LOAD")
    return {name for name in is_loaded if is_loaded[name]}
