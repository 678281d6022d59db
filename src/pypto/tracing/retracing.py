"""The one loop that runs a jit kernel's Python, as many times as it takes to get its program.

A trace starts from `Assumptions`. If it shows one of them to be wrong, it is thrown away, that assumption is revised,
and the kernel is traced again. So a compile runs the kernel once, and once more for each reason that comes up, of those
that `Retrace` lists. Each revision goes one way only, so the loop ends.

    total = pypto.zeros(4)
    for i in pypto.loop(x.shape[0]):
        total = total + x[i]

Here the first trace assumes that the loop carries nothing, and sees it change `total`: `CARRIED_STATE`. The second
carries `total`, finds no reason, and gives the program.
"""

from __future__ import annotations

import bdb
import dataclasses
import enum
import logging
import sys
import traceback
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar

from pypto.error import CheckError, InternalError, NotStaticError, PyptoError, SizeError, cause_of
from pypto.ir.fingerprint import fingerprint
from pypto.ir.location import Location
from pypto.ir.nodes import Program
from pypto.language import locations, recording
from pypto.language.dynamic_sizes import DynamicSizes
from pypto.language.scalars.kinds import NumberProxy
from pypto.passes.dead_code import remove_dead_code
from pypto.tracing.control_flow import objects
from pypto.tracing.control_flow.checkpoints import Checkpoint, Mutation
from pypto.tracing.control_flow.facts import Facts
from pypto.tracing.control_flow.liveness import SkippedArms
from pypto.tracing.control_flow.places import map_leaves
from pypto.tracing.control_flow.raising import is_programs_own
from pypto.tracing.control_flow.stale import refuse_at
from pypto.tracing.control_flow.trace import Trace, Tracer
from pypto.tracing.control_flow.unknown import UNKNOWN
from pypto.tracing.guards.guard import Guards
from pypto.tracing.guards.hidden_arguments import HiddenArgument
from pypto.tracing.guards.reads import Reads
from pypto.tracing.guards.sizes import SizeConditions
from pypto.tracing.guards.traced_numbers import Formula, Numbers, Origin
from pypto.tracing.hooks import torch_tensors
from pypto.tracing.sameness import elements_key

logger = logging.getLogger("pypto.tracing")


class Retrace(enum.Enum):
    """Why a kernel is traced again. The first that applies counts. Each comment says what the next trace does."""

    OUTER_NAME = "a name clashes with one around the `def`"  # the name starts unbound
    EQUAL_SIZES = "a dynamic size must equal another size"  # it has one variable for both
    WHOLE_AXES = "it failed after computing on a dynamic axis"  # Python's tests of sizes are decided from the start
    CARRIED_STATE = "a run-time loop or branch changes state that it did not carry"  # it is carried
    EARLY_READ = "a branch reads what its loop sets only later"  # that arm is left out, to see what the loop sets
    BOUNDED_OFFSET = "a changing number is an offset"  # it is assumed to stay where its tiles are whole
    CONSTANT_NUMBER = "a changing number cannot be left to run time"  # it is a constant
    WRITTEN_TENSOR = "a torch tensor whose elements Python read is also written"  # they are read at run time
    STATIC_SIZES = "it needs a dynamic size while compiling"  # that size is static
    PROBE = "it reads a clock, a file or a random number, or changes what it has read"  # such reads give `UNKNOWN`
    COUNTER = "an integer changes at every run"  # the probe is repeated, with that integer `UNKNOWN` too


# These change what the kernel's Python is given, so that it may take another course, to which old facts do not apply.
_STARTING_OVER = (
    Retrace.OUTER_NAME,
    Retrace.EQUAL_SIZES,
    Retrace.WHOLE_AXES,
    Retrace.CONSTANT_NUMBER,
    Retrace.WRITTEN_TENSOR,
    Retrace.STATIC_SIZES,
)


class Assumptions:
    """All that one trace of a compile hands to the next."""

    def __init__(self, start: Checkpoint, numbers: frozenset[Origin], has_dynamic_sizes: bool, is_eager: bool) -> None:
        self.start = start  # the program's objects, as each trace finds them
        self.numbers = numbers  # those that are left to run time
        self.has_dynamic_sizes = has_dynamic_sizes  # from `from_torch`. An annotation's are given up one by one
        self.is_eager, self.sizes = is_eager, DynamicSizes(equates=not is_eager)
        self.own_names: set[str] = set()  # those that take no first value from around the `def`
        self.written: set[int] = set()  # the ids of the torch tensors whose elements are never constants
        self.probe: _Probe | None = None
        self.start_over()

    def start_over(self) -> None:
        self.facts = Facts(self.start)
        # Guards come from all the traces, because a later one reads a phi where the first read the value itself.
        self.reads = Reads(is_probe=self.probe is not None)
        self.bounds: Mapping[int, int] = {}  # see `Numbers.limits`
        self.run_all_arms()

    def run_all_arms(self) -> None:
        self.skipped_arms: SkippedArms = {}
        self.postponed: BaseException | None = None  # a skipped arm's error, which stands unless a fact explains it


class KernelTracer(Tracer, Protocol):
    """The front end's part in one trace."""

    def record(self, trace: Trace, numbers: Numbers) -> None:
        """Calls the kernel's function on symbolic tensors, and on a proxy for each changing number."""


T = TypeVar("T", bound=KernelTracer)


class KernelInfo(NamedTuple):
    """What the loop needs to know of a kernel and its call."""

    name: str
    location: Location
    roots: Mapping[str, object]  # from which all of the program's objects that it can use are reached
    warned_at: Collection[Location]  # in earlier compiles


class Recorded(NamedTuple):
    """What a trace gives if it comes to its end and has nothing more to carry."""

    program: Program
    guards: Guards
    formula: Formula
    hidden: list[HiddenArgument]
    sizes: SizeConditions


@dataclass(frozen=True)
class Outcome(Generic[T]):
    tracer: T
    trace: Trace
    numbers: Numbers
    recorded: Recorded | None = None
    error: BaseException | None = None


@dataclass
class _Probe:
    """A test of whether a kernel records the same program again, if its nondeterministic reads give `UNKNOWN`."""

    original: Outcome[Any]
    after: Checkpoint  # the program's objects as the original left them
    reads: Mapping[Location, str]  # the original's nondeterministic reads, for the refusal to name
    changes: list[Mutation] = field(default_factory=list)  # that the first probe made to those


def trace_until_settled(kernel: KernelInfo, make_tracer: Callable[[], T], assumed: Assumptions) -> Outcome[T]:
    """Returns the trace whose program the kernel means, or raises the kernel's error."""
    try:
        while True:
            outcome = _trace(kernel, make_tracer, assumed)
            if (reason := _revise(kernel, assumed, outcome)) is None:
                break
            logger.debug("`%s` is traced again, because %s (%s)", kernel.name, reason.value, reason.name)
            if assumed.is_eager:
                print(f"pypto: `{kernel.name}` starts again, because {reason.value}", file=sys.stderr)
            assumed.start.restore()
            if reason in _STARTING_OVER:
                assumed.start_over()
        if assumed.probe:
            return assumed.probe.original
        if not outcome.recorded:
            _raise(_error_of(assumed, outcome))
        return outcome
    finally:
        # An error refers to this frame, and through it to the call's tensors.
        outcome = assumed.postponed = None  # type: ignore[assignment]


def _trace(kernel: KernelInfo, make_tracer: Callable[[], T], assumed: Assumptions) -> Outcome[T]:
    """Runs the kernel's Python once. An error waits in the outcome, since it may come of a wrong assumption."""
    facts, assumed.facts.has_grown = assumed.facts, False
    numbers = assumed.reads.numbers = Numbers(assumed.numbers, assumed.bounds)
    tracer = make_tracer()
    trace = Trace(kernel.name, sys._getframe(), tracer, facts, assumed.skipped_arms, assumed.start)
    trace.numbers, trace.sizes = numbers, assumed.sizes
    trace.sizes.begin_trace()
    outer = recording.activate(trace)
    try:
        try:
            tracer.record(trace, numbers)
        finally:
            facts.add_changes_since(assumed.start)
        is_provisional = facts.has_grown or assumed.skipped_arms or trace.liveness.outer_names.clashes
        if is_provisional or trace.sizes.has_new_equality or trace.exceptions.refusal:
            return Outcome(tracer, trace, numbers, error=trace.exceptions.take(None))
        program = dataclasses.replace(trace.finish(), scalars=tuple(numbers.scalars))
    except (InternalError, bdb.BdbQuit):
        raise
    except Exception as error:
        return Outcome(tracer, trace, numbers, error=trace.exceptions.take(error))
    finally:
        recording.activate(outer)
        trace.locator.release_frames()
        trace.exceptions.take(None)
    objects.put_back(trace, assumed.start)
    if assumed.numbers:
        fingerprint(program)  # which looks at any proxy that has found its way into a node
    try:
        guards, hidden = torch_tensors.of(trace).settle(program, assumed.reads.settle())
    except PyptoError as error:
        return Outcome(tracer, trace, numbers, error=error)
    recorded = Recorded(program, guards, numbers.formula(), hidden, SizeConditions.of(trace.sizes))
    return Outcome(tracer, trace, numbers, recorded)


def _revise(kernel: KernelInfo, assumed: Assumptions, outcome: Outcome[T]) -> Retrace | None:
    """Revises the first assumption that a trace has shown to be wrong, and returns the reason. None ends the loop."""
    liveness, numbers, reads = outcome.trace.liveness, outcome.numbers, assumed.reads
    if assumed.is_eager:  # which carries nothing, and may read what it likes
        is_final = outcome.recorded or isinstance(outcome.error, CheckError | NameError)
        return (
            None
            if is_final or is_programs_own(_error_of(assumed, outcome))
            else _with_fewer_dynamic_sizes(assumed, outcome)
        )
    tensors = torch_tensors.of(outcome.trace)
    if liveness.outer_names.clashes:
        assumed.own_names |= liveness.outer_names.clashes
        return Retrace.OUTER_NAME
    sizes = assumed.sizes
    if sizes.has_new_equality or (sizes.has_whole_axes and not sizes.starts_with_whole_axes and not outcome.recorded):
        sizes.starts_with_whole_axes = True
        return Retrace.EQUAL_SIZES if sizes.has_new_equality else Retrace.WHOLE_AXES
    if assumed.facts.has_grown:
        assumed.run_all_arms()
        return Retrace.CARRIED_STATE
    if arm := liveness.arm_that_read_too_early():
        assumed.skipped_arms, assumed.postponed = {**assumed.skipped_arms, **arm}, _error_of(assumed, outcome)
        return Retrace.EARLY_READ
    if assumed.probe:
        return _judge_probe(kernel, assumed, assumed.probe, outcome)

    if outcome.recorded and (written := tensors.looked_at_and_written(outcome.recorded.program) - assumed.written):
        assumed.written |= written
        return Retrace.WRITTEN_TENSOR
    may_be_bounded = assumed.numbers and not assumed.bounds and not numbers.looked_at
    if may_be_bounded and outcome.recorded and (bounds := numbers.limits(outcome.recorded.program)):
        assumed.bounds = bounds
        return Retrace.BOUNDED_OFFSET
    if assumed.numbers and (constants := _numbers_to_make_constant(kernel, assumed, outcome)):
        assumed.numbers -= constants
        return Retrace.CONSTANT_NUMBER
    if not outcome.recorded:
        return _with_fewer_dynamic_sizes(assumed, outcome)

    if assumed.numbers:
        _replace_stored_proxies(assumed.start)
    if reads.nondeterminism.needs_probe or reads.has_changed_an_input:
        assumed.start, assumed.reads = Checkpoint(kernel.roots), Reads(is_probe=True)
        assumed.probe = _Probe(outcome, assumed.start, reads.nondeterminism.found or {kernel.location: ""})
        return Retrace.PROBE
    return None


def _with_fewer_dynamic_sizes(assumed: Assumptions, outcome: Outcome[T]) -> Retrace | None:
    """Makes dynamic sizes equal or static after a trace has failed, in case static shapes would have worked."""
    sizes, error, cause = assumed.sizes, _error_of(assumed, outcome), _not_static(assumed, outcome)
    if (sizes.has_whole_axes or sizes.last_mismatch) and not isinstance(error, SizeError):
        if not cause and sizes.last_mismatch and sizes.equate(sizes.last_mismatch) and sizes.has_new_equality:
            return Retrace.EQUAL_SIZES
        if sizes.make_static(cause.variables if cause else frozenset(), str(cause_of(error)).partition("\n")[0]):
            return Retrace.STATIC_SIZES
    if assumed.has_dynamic_sizes and (cause or sizes.has_whole_axes):
        assumed.has_dynamic_sizes, assumed.sizes = False, DynamicSizes(equates=not assumed.is_eager)
        return Retrace.STATIC_SIZES
    return None


def _numbers_to_make_constant(kernel: KernelInfo, assumed: Assumptions, outcome: Outcome[T]) -> Set[Origin]:
    """Returns the changing numbers with which a trace may not have done what it would with constants."""
    numbers = outcome.numbers
    if looked_at := numbers.looked_at & assumed.numbers:
        return looked_at
    if cause := _not_static(assumed, outcome):
        if (needed := numbers.origins_of(cause.variables)) or assumed.has_dynamic_sizes:
            return needed
    elif outcome.recorded and all(loc in kernel.warned_at for _, loc in outcome.trace.warnings):
        return numbers.deciding_sizes(outcome.recorded.program)
    return assumed.numbers  # only the constants can say whether the error or the new warning is the kernel's own


def _replace_stored_proxies(start: Checkpoint) -> None:
    """Puts the number itself wherever the final trace has left a proxy in one of the program's objects."""
    for mutation in list(start.mutations()):
        plain = map_leaves(lambda leaf: leaf.as_constant() if isinstance(leaf, NumberProxy) else leaf, mutation.new)
        if plain is not mutation.new:
            start.undo(mutation._replace(old=plain), keeps_logs=False)


def _judge_probe(kernel: KernelInfo, assumed: Assumptions, probe: _Probe, outcome: Outcome[T]) -> Retrace | None:
    """Refuses the kernel unless the probe has recorded its program again. Undoes what the probe did to its objects."""
    is_first = not probe.changes
    probe.changes = probe.changes or list(probe.after.mutations())
    probe.after.restore(keeps_logs=False)
    if _effect(outcome) != _effect(probe.original):
        _refuse_as_unrepeatable(probe.reads, probe.changes)
    counters = [each for each in probe.changes if type(each.old) is type(each.new) is int and each.old != each.new]
    if not (is_first and counters):
        return None
    for counter in counters:
        probe.after.undo(counter._replace(old=UNKNOWN))
    assumed.start, assumed.reads = Checkpoint(kernel.roots), Reads(is_probe=True)
    return Retrace.COUNTER


def _effect(outcome: Outcome[T]) -> object:
    """Returns a key that is equal for programs that differ only in dead code, names and labels."""
    if not outcome.recorded:
        return None
    constants = map(elements_key, torch_tensors.of(outcome.trace).held_elements())
    return fingerprint(remove_dead_code(outcome.recorded.program), is_named=False), *constants


def _refuse_as_unrepeatable(reads: Mapping[Location, str], changes: list[Mutation]) -> NoReturn:
    *earlier, (loc, cause) = reads.items()
    changed = " or ".join(f"`{each.text}`" for each in changes[:3])
    cause = cause or (f"{changed} is changed" if changed else "a clock, a file or a random number is read")
    lines = ", ".join(str(each.line) for each, _ in earlier)
    others = lines and f", or on one like it from line {lines}"
    refuse_at(
        f"{cause} just once, while compiling, and the kernel depends on the value{others}. Python would have a "
        "new one each time. Get it outside the kernel, and pass it as an argument",
        loc,
    )


def _error_of(assumed: Assumptions, outcome: Outcome[T]) -> BaseException:
    """Returns why a trace gave no program. That of a skipped arm came first."""
    # A name may be unbound only because a later refusal keeps the trace from the line that binds it.
    is_explained = isinstance(assumed.postponed, NameError) and isinstance(outcome.error, PyptoError)
    error = outcome.error if is_explained else assumed.postponed or outcome.error
    assert error
    return error


def _not_static(assumed: Assumptions, outcome: Outcome[T]) -> NotStaticError | None:
    cause = None if outcome.recorded else cause_of(_error_of(assumed, outcome))
    return cause if isinstance(cause, NotStaticError) else None


def _raise(error: BaseException) -> NoReturn:
    """Raises the error as one of PyPTO's, with the user's lines."""
    try:
        wrapped = locations.located(error, traceback.walk_tb(error.__traceback__))
        raise wrapped from (wrapped.__cause__ if wrapped is error else error)
    finally:
        error = wrapped = None  # type: ignore[assignment]  # or the error and this frame would keep each other alive
