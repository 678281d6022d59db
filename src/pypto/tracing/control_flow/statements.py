"""The hooks that rewritten code calls. With ordinary values, each does what the Python it replaced would do."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from pypto.error import runtime_error
from pypto.ir import expr as ex
from pypto.ir.dtype import BOOL, TORCH_DTYPES, DataType
from pypto.ir.expr import ZERO, Var
from pypto.language import checks, recording
from pypto.language.recording import note_extension
from pypto.language.regions import Region
from pypto.language.scalars.floats import SymbolicFloat, is_real, is_run_time
from pypto.language.scalars.integers import SymbolicScalar, is_scalar, is_symbolic
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor.branches import Branch
from pypto.language.tensor.contents import TensorObject
from pypto.language.tensor.storage import Choice
from pypto.tracing.control_flow import raising
from pypto.tracing.control_flow.checkpoints import Checkpoint
from pypto.tracing.control_flow.forecast import Decisions, Forecast
from pypto.tracing.control_flow.loop_body import LoopBody
from pypto.tracing.control_flow.merge import Merge
from pypto.tracing.control_flow.objects import Objects
from pypto.tracing.control_flow.optionals import flag_of, is_flag
from pypto.tracing.control_flow.phis import TensorSnapshot, resolve, snapshot
from pypto.tracing.control_flow.places import RESULT, Mention, Places, leaves
from pypto.tracing.control_flow.stale import known, refuse_at
from pypto.tracing.control_flow.texts import message_of
from pypto.tracing.control_flow.trace import Trace, active
from pypto.tracing.control_flow.unknown import UNKNOWN
from pypto.tracing.control_flow.unrewritten import CONSUMED, LoopWatcher
from pypto.tracing.introspection import UNBOUND, has_fields

_CANNOT_LEAVE = "a run-time `break` or `return` cannot leave a loop over a generator that"


class PlainIf(NamedTuple):
    """An `if` statement whose test is known."""

    taken: bool

    def then(self) -> bool:
        return self.taken

    def otherwise(self) -> bool:
        return not self.taken

    def end(self) -> None:
        """Does nothing, since only one arm has run."""

    def __enter__(self) -> None:
        """Each arm runs inside `with`."""

    def __exit__(self, *_: object) -> None:
        """Swallows no exception."""


class SymbolicIf:
    """An `if` statement on a run-time test. Both arms run, each from the same bindings.

    An arm that raises becomes a check, and nothing after the statement sees what it did.
    """

    def __init__(self, trace: Trace, test: object, names: Places, uses: Mention) -> None:
        self._test = SymbolicScalar(test != 0)
        self._trace, self._branch = trace, Branch(trace, self._test.integer.readings(is_checked=False).ascend)
        self._objects = Objects(trace, trace.site(trace.here()), uses, names, None)
        self._places = self._objects.all_places
        self._before = self._places.read()
        self._ends: list[dict[str, Any]] = []
        self._snapshots: list[dict[str, Any]] = []
        self._raised: BaseException | None = None
        self._is_over = False  # the first arm raised, so the second is straight-line code

    def then(self) -> bool:
        self._branch.open_arm()
        self._objects.open(is_loop=False)
        return self._trace.liveness.open_arm(self._trace.site(self._branch.arms[-1].loc))

    def otherwise(self) -> bool:
        self._end_arm()
        self._places.bind(self._before)
        is_run = self.then()
        if self._raised is None:
            return is_run
        self._end_arm()
        trace, branch, self._is_over = self._trace, self._branch, True
        to_expr(self._test)
        if branch.speculate():
            raising.record_raise(trace, self._raised, unless=ex.is_zero(branch.condition))
        else:
            self._finish_raising(self._raised, 0)
        return True

    def _finish_raising(self, error: BaseException, arm: int) -> None:
        with self._trace.inside(self._branch.arms[arm]):
            raising.record_raise(self._trace, error, unless=ZERO)
        self._branch.finish(without=arm)

    def __enter__(self) -> None:
        """Each arm runs inside `with`."""

    def __exit__(self, kind: object, error: BaseException | None, entry: object) -> bool:
        if self._is_over or not isinstance(error, Exception | SystemExit):
            return False
        if self._trace.region is self._branch.arms[-1] and raising.is_programs_own(error):
            self._raised = error
            return True
        self._trace.exceptions.keep(error)  # a handler would go on inside this arm
        return False

    def _end_arm(self) -> None:
        self._trace.require_innermost(self._branch.arms[-1])
        self._objects.close(self._branch.arms[-1])
        self._ends.append(self._places.read())
        self._snapshots.append({place: snapshot(value) for place, value in self._ends[-1].items()})
        self._branch.close_arm()
        self._trace.liveness.close_arm()

    def end(self) -> None:
        if not self._is_over:
            self._end_arm()
            self._merge()
        # The function holds this object to its end, which would keep old tensors in their alias sets.
        del self._before, self._ends, self._snapshots, self._objects, self._raised

    def _merge(self) -> None:
        trace, branch, (then, otherwise) = self._trace, self._branch, self._ends
        if self._raised:
            self._places.bind(then)
            otherwise.update({x: value if value is self._before[x] else UNBOUND for x, value in then.items()})
            self._snapshots[1] = otherwise
        arrivals = {x: [each[x] for each in self._snapshots] for x in then if then[x] is not otherwise[x]}
        for place in arrivals:
            trace.liveness.outer_names.note_meeting(place, then[place], otherwise[place])
        has_tensors = any(isinstance(leaf, TensorSnapshot) for leaf in leaves(list(arrivals.values())))
        needs_node = has_tensors or self._raised or not branch.speculate()
        if needs_node or not all(map(is_scalar, leaves(list(arrivals.values())))):
            to_expr(self._test)  # a choice between integers is checked against Python's only where it is used
        merged = {
            x: Merge(trace, x, branch.arms, self._test).of(each, 0 if otherwise[x] is self._before[x] else -1)
            for x, each in arrivals.items()
        }
        if self._raised:
            self._finish_raising(self._raised, 1)
        elif needs_node:
            branch.finish()
        values, arm = dict(then), branch.arms[0]
        for place, phis in merged.items():
            value = values[place] = resolve(phis)
            if is_flag(place):
                continue
            ends = [then[place], otherwise[place]]
            sources = [header for end in ends for header in trace.liveness.sources(place, end)]
            if any(end is UNBOUND for end in ends) and not self._raised:
                self._objects.note_may_be_missing(place, arm)
            self._objects.bind_merged(place, value, values[flag_of(place)], ends, sources, arm)


def as_condition(test: Any) -> Any:
    """Returns a run-time 0 or 1 for a run-time float, a tensor of one element or a value that may be None."""
    if (trace := active()) and test in trace.optionals:
        return SymbolicScalar.tenary(trace.optionals.is_none(test), 0, _truth(test))
    if trace and test is UNKNOWN:
        with trace.inside(trace.top):
            trace.scalars.declare(outcome := Var("unknown", 0, 1))
        return SymbolicScalar.of(outcome.expr)
    return _truth(test) if isinstance(test, SymbolicFloat) or _is_one_element(test) else test


def _truth(value: Any) -> Any:
    value = value.item() if _is_one_element(value) else value
    return value != 0 if is_real(value) else bool(value)


def require(test: object, error: type[Exception], message: object) -> bool:
    """Records a check if `test` is known only at run time, and otherwise returns it. `message` may be a function."""
    if not is_symbolic(test := as_condition(test)):
        return bool(test)
    note_extension("run_time_check")
    checks.require(to_expr(test != 0), error, *message_of(message() if callable(message) else message))
    return True


def _is_one_element(value: Any) -> bool:
    kind = value.contents.tile_type() if isinstance(value, TensorObject) and active() else None
    return kind is not None and set(kind.shape) == {1} and not value.contents.is_placeholder


def conditional(test: object, rebinds: Mention, uses: Mention) -> PlainIf | SymbolicIf:
    """Begins an `if` statement. `rebinds` has the names that it may rebind, and `uses` all that it mentions."""
    if trace := active():
        if is_symbolic(test := as_condition(test)) and not trace.evaluator:
            note_extension("branch_in_helper")
            return SymbolicIf(trace, test, Places.named_in(rebinds), uses)
        trace.state(Decisions).count += 1
    return PlainIf(bool(test))


class Watchers(list[LoopWatcher]):
    """The `for` statements that are waiting for their next item. A run-time loop that opens meanwhile is theirs."""


class ForStatement(LoopWatcher):
    """A `for` statement. Each run-time loop that its iterable opens gets a `LoopBody`; a generator may open several.

    `stop` mentions the flag that a `break` sets. The body tests it too, so an iteration after that does nothing.
    """

    def __init__(self, iterable: Iterable[Any], rebinds: Mention, uses: Mention, stop: Mention = lambda: ()) -> None:
        self._iterable, self._rebinds, self._uses, self._trace = iterable, rebinds, uses, active()
        self._outside = self._trace.region if self._trace else None
        self._watchers = self._trace.state(Watchers) if self._trace else Watchers()
        self._bodies: dict[Region, LoopBody] = {}
        self._stop = Places.named_in(stop)
        self._region: Region | None = None  # in which the present iteration runs, if the iterable opened that
        self._before: dict[str, Any] = {}  # the names, as that iteration began
        self._is_idle = False  # the latest loop to open has not yet given an item

    @property
    def _stopped(self) -> Any:
        return next(iter(self._stop.read().values()), False)

    def __iter__(self) -> Iterator[Any]:
        iterator, watchers = iter(self._iterable), self._watchers
        forecast = Forecast(len(self._iterable[: sys.maxsize])) if isinstance(self._iterable, range) else None
        while self._stopped is not True or self._opened():  # a loop that is open must be resumed to be closed
            may_have_stopped, written = self._stopped is not False, self._trace and self._trace.clock.last_write
            watchers.append(self)
            try:
                item = next(iterator, UNBOUND)
            finally:
                watchers.pop()
            if may_have_stopped and self._trace and self._trace.clock.last_write != written:
                runtime_error(f"{_CANNOT_LEAVE} writes a tensor after its `yield`. Move that write into the loop")
            if item is UNBOUND:
                break
            if forecast:
                forecast.begin_iteration()
            opened = self._opened()
            arm = next((region for region in opened if region.kind == "arm"), None)
            self._before, self._is_idle = Places.named_in(self._rebinds).read() if opened else {}, False
            self._region = opened[0] if opened else None
            checkpoint = Checkpoint({"": self._uses}) if arm else None
            yield item
            if arm and checkpoint:
                self._refuse_changes(checkpoint, arm)
        self._before = {}

    def __enter__(self) -> None:
        """Each iteration runs inside `with`."""

    def __exit__(self, kind: object, error: BaseException | None, entry: object) -> bool:
        """Turns a `raise` in a run-time loop into a check, unless it is sure to be reached."""
        if not (trace := self._trace) or not self._region or not isinstance(error, Exception | SystemExit):
            return False
        is_sure = all(region.always_runs for region in trace.region.outward(until=trace.top))
        if is_sure or trace.region is not self._region or not raising.is_programs_own(error):
            trace.exceptions.keep(error)  # a handler would go on inside this loop
            return False
        raising.record_raise(trace, error, unless=ZERO)
        trace.exceptions.note_raised_in_loop(error)
        Places.named_in(self._rebinds).bind(self._before)
        return True

    def _opened(self) -> list[Region]:
        """Returns the regions that the iterable is in the middle of."""
        return list(self._trace.region.outward(until=self._outside)) if self._trace else []

    def _refuse_changes(self, checkpoint: Checkpoint, arm: Region) -> None:
        """Refuses a body that changes Python state under a generator's branch, which cannot merge that state."""
        remedy, names = "Yield every item, and test it in the loop", Places.named_in(self._rebinds).read()
        changed = [place for place, value in names.items() if value is not self._before[place]]
        if any(place in self._stop for place in changed):
            runtime_error(f"{_CANNOT_LEAVE} yields under the run-time branch at {arm.loc}. {remedy}")
        own = {id(place.owner) for place in Places.named_in(self._uses).values()}
        for text in (*changed, *(each.text for each in checkpoint.mutations() if id(each.owner) not in own)):
            refuse_at(f"a loop over this `yield` would change `{text}` even if it is not reached. {remedy}", arm.loc)

    def jumping(self) -> None:
        """Notes a `break`, `continue` or `return`."""
        if self._trace and self._trace.region is not self._outside:
            note_extension("jump")

    def at_header(self, body: Region) -> None:
        assert self._trace
        self._is_idle = True
        self._bodies[body] = LoopBody(self._trace, Places.named_in(self._rebinds), self._uses, body, self._stop)

    def at_back_edge(self, body: Region) -> None:
        if self._is_idle and self._watchers[-1] is self:
            runtime_error(CONSUMED)
        if self._stopped is not False:
            body.stops = ex.maximum(body.stops, to_expr(self._stopped != 0))
        self._bodies[body].back_edge()

    def at_exit(self, body: Region) -> None:
        self._bodies.pop(body).exit()


def carrying(assigned: Mention) -> None:
    """Begins a `for`'s body or a function in eager mode. It may replace the tensors that `assigned` reaches."""
    if evaluator := recording.evaluator():
        values = leaves(list(Places.named_in(assigned).read().values()))
        values += leaves([dict(vars(each)) for each in values if has_fields(each) and hasattr(each, "__dict__")])
        evaluator.carry(filter(None, (x.contents.latest_tile() for x in values if isinstance(x, TensorObject))))


def loading(name: str) -> str:
    """`x` becomes `read(loading("x"), x)`, so that the trace knows which name it was if the load fails."""
    if trace := active():
        trace.liveness.loading = name
    return name


def read(name: str, value: Any) -> Any:
    """Notes a load of a name that a loop or branch may rebind, and returns its value."""
    if trace := active():
        trace.liveness.note_read(name, value)
    return value if name == RESULT else known(value)


def is_bound(mention: Mention) -> bool:
    return all(place.get() is not UNBOUND for place in Places.named_in(mention).values())


def bound(name: str, flag: Any, value: Any) -> Any:
    """Checks a name that some path may not have bound. A constant has its one value on every path, as on Ascend."""
    if is_symbolic(flag) and (trace := active()):
        varies = any(isinstance(leaf, TensorObject) or is_run_time(leaf) for leaf in leaves(value))
        if varies or trace.exceptions.handles(UnboundLocalError):
            message = f"`{name}` has no value on the path that the kernel took"
            checks.require(to_expr(flag != 0), UnboundLocalError, message)
    return value


def identical(a: Any, b: Any) -> Any:
    """Returns `a is b`, where a dtype of ours is torch's, and a merge may have left the answer to run time."""
    a, b = (TORCH_DTYPES.get(each, each) if isinstance(each, DataType) else known(each) for each in (a, b))
    if a is b or not (trace := active()):
        return a is b
    if a is UNKNOWN or b is UNKNOWN:
        return UNKNOWN
    if a is None or b is None:
        return trace.optionals.is_none(b if a is None else a) != 0
    trace.optionals.require_present(a)
    trace.optionals.require_present(b)
    are_tensors = isinstance(a, TensorObject) and isinstance(b, TensorObject)
    if are_tensors and not any(isinstance(each.contents.storage, Choice) for each in (a, b)):
        if b.contents not in a.contents.identity.may_be():
            return a.contents is b.contents
        return SymbolicScalar.of(ex.is_zero(a.contents.identity.at_run_time() - b.contents.identity.at_run_time()))
    are_numbers = is_real(a) and is_real(b) and any(is_run_time(x) or is_symbolic(x) for x in (a, b))
    if are_tensors or are_numbers or trace.stale.may_be_one(a, b):
        runtime_error("`is` cannot tell at run time whether these are one object. Compare numbers with `==`")
    return False


def _noted(operand: Any) -> Any:
    """Returns an operand of `and`, `or`, `not` or `p if c else q`. Ascend misreads a symbolic one."""
    if is_symbolic(operand):
        note_extension("symbolic_logic")
    return operand


def negate(value: Any) -> Any:
    return _noted(value) == 0 if is_symbolic(value := as_condition(value)) else not value


def fails(test: Any) -> Any:
    """Returns the negated test of a `while`, as a bool wherever it can be known."""
    failed = negate(test)
    return bool(failed) if is_symbolic(failed) and failed.expr.is_const else failed


def choose(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Returns `then() if test else otherwise()`."""
    _pypto_result = UNBOUND  # the name is `RESULT`
    statement = conditional(_noted(test), lambda: _pypto_result, lambda: (then, otherwise))
    if statement.then():
        with statement:
            _pypto_result = then()
    if statement.otherwise():
        with statement:
            _pypto_result = otherwise()
    statement.end()
    return read(RESULT, _pypto_result)


def both(first: Any, second: Callable[[], Any]) -> Any:
    first, second = _as_scalars(first, second)
    is_zero = is_symbolic(first) and not ((trace := active()) and first in trace.optionals)
    return _noted(choose(first, second, lambda: 0 if is_zero else first))


def either(first: Any, second: Callable[[], Any]) -> Any:
    first, second = _as_scalars(first, second)
    return _noted(choose(first, lambda: first, second))


def _as_scalars(first: Any, second: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
    """Makes scalars of the operands of `and` or `or` that are BOOL tensors of one element, so that they can merge."""

    def scalar(value: Any) -> Any:
        is_optional = (trace := active()) and value in trace.optionals
        return value.item() if _is_one_element(value) and value.dtype is BOOL and not is_optional else value

    first = scalar(first)
    return first, (lambda: scalar(second())) if is_run_time(first) else second
