"""A trace: one run of a jit kernel's Python. It is a recorder that also follows Python's own state."""

from __future__ import annotations

import weakref
from collections import Counter
from types import FrameType
from typing import Any, Protocol

from pypto.ir.location import Location
from pypto.language import recording
from pypto.language.enums import TileOpFormat
from pypto.language.tensor.contents import Contents, TensorObject
from pypto.language.tensor.identity import Identity
from pypto.language.tensor.known import KnownValues
from pypto.language.tensor.storage import Storage
from pypto.tracing.control_flow.checkpoints import Checkpoint
from pypto.tracing.control_flow.facts import Facts, Site
from pypto.tracing.control_flow.liveness import LivePlaces, SkippedArms
from pypto.tracing.control_flow.optionals import Optionals
from pypto.tracing.control_flow.stale import StaleState


class Tracer(Protocol):
    """The front end, as a trace sees it."""

    def tensor(self, storage: Storage, format: TileOpFormat | None = None) -> TensorObject:
        """Makes a `Tensor`."""

    def guard_contents(self, value: object) -> None:
        """Guards the items or fields of a value that a phi takes apart, if it is older than the trace."""

    def loads(self, name: str) -> bool:
        """Whether any function that the kernel has called loads a global or a closure variable of this name."""


class Exceptions:
    """The kernel's open handlers, and the exceptions that were caught and must still be reported."""

    def __init__(self) -> None:
        self.handlers: dict[object, Any] = {}  # the classes that each open `try` catches
        self.refusal: BaseException | None = None  # one that the kernel's own handlers may not swallow
        self._raised: BaseException | None = None

    def handles(self, kind: type[Exception]) -> bool:
        """Whether the kernel would catch this class here."""
        return any(issubclass(kind, each) for each in self.handlers.values())

    def keep(self, refusal: BaseException) -> None:
        self.refusal = self.refusal or refusal

    def note_raised_in_loop(self, error: BaseException) -> None:
        """Notes a `raise` that cut a loop's body short, and so is the likely cause of any later error."""
        self._raised = self._raised or error

    def take(self, error: BaseException | None) -> BaseException | None:
        """Returns what to report of a trace that ended with `error`, or with none. Lets go of all the exceptions."""
        reported = self.refusal or (error and (self._raised or error))
        self.refusal = self._raised = None
        return reported


class Trace(recording.Recorder):
    """The recorder of one trace. `start` has the program's objects as they were before it."""

    def __init__(
        self, name: str, root: FrameType, tracer: Tracer, facts: Facts, skipped: SkippedArms, start: Checkpoint
    ) -> None:
        super().__init__(name, root)
        self.tracer, self.facts = tracer, facts
        self.state(KnownValues).facts = facts
        self.liveness, self.stale = LivePlaces(skipped), StaleState(start)
        self.optionals, self.exceptions = Optionals(), Exceptions()
        self._tensors: weakref.WeakValueDictionary[int, Identity[Contents]] = weakref.WeakValueDictionary()
        self._sites: Counter[Location] = Counter()

    def site(self, loc: Location) -> Site:
        self._sites[loc] += 1
        return loc, self._sites[loc]

    def note_tensor(self, identity: Identity[Contents]) -> None:
        if self.facts.aliasing:
            self._tensors[identity.number] = identity

    def unite_tensors(self) -> None:
        """Puts all the tensors so far into one alias set."""
        Identity.unite(list(self._tensors.values()))


def active() -> Trace | None:
    """Returns the running trace. A function that was defined in a kernel may also be called outside one."""
    return recorder if isinstance(recorder := recording.active(), Trace) else None
