"""Run-time loops, and the conditions that are asked inside them."""

from __future__ import annotations

import contextlib
import sys
import types
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator

from pypto.error import runtime_error, type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ONE, ZERO, Expr, Var
from pypto.language import options
from pypto.language.recording import EagerEvaluator, note_extension, require_kernel
from pypto.language.regions import Region
from pypto.language.scalars.integers import SymbolicScalar, SymInt, is_symbolic
from pypto.language.scalars.positions import to_expr, to_exprs, to_int
from pypto.language.tensor import branches
from pypto.tracing.control_flow import paths
from pypto.tracing.control_flow.places import Mention, Places
from pypto.tracing.control_flow.statements import Watchers, as_condition
from pypto.tracing.control_flow.unrewritten import RebindingWatcher

_runs: weakref.WeakKeyDictionary[Region, weakref.ref[paths.PathRun]] = weakref.WeakKeyDictionary()


def loop(
    *bounds: SymInt,
    name: str = "",
    idx_name: str = "",
    unroll_list: Iterable[int] | None = None,
    parallel: bool = False,
    **_ignored: object,
) -> Iterator[SymbolicScalar]:
    """A run-time loop over `range(*bounds)`. The body is compiled once, and the index is a SymbolicScalar.

    Independent iterations run in parallel whether or not `parallel` promises it. `unroll_list` is a hint.
    """
    start, stop, step = _bounds(bounds)
    _factors(unroll_list)
    trips = _trips(start, stop, step)

    def index_of(count: Expr) -> SymbolicScalar:
        return _index(idx_name, start + count * step, ex.is_zero(count), ex.is_zero(trips - 1 - count))

    return _record(trips, index_of, str(idx_name or "i"), str(name or ""), bool(parallel))


def loop_unroll(
    *bounds: SymInt,
    name: str = "",
    idx_name: str = "",
    unroll_list: Iterable[int] | None = None,
    parallel: bool = False,
    **_ignored: object,
) -> Iterator[tuple[SymbolicScalar, int]]:
    """Covers `range(*bounds)` with chunks of `k` steps, largest `k` first, and yields `(index, k)`.

    The factors are `unroll_list` and 1. The body is compiled once for each, and must handle all `k` steps.
    """
    start, stop, step = _bounds(bounds)
    factors, total = _factors(unroll_list), _trips(start, stop, step)

    def chunks() -> Iterator[tuple[SymbolicScalar, int]]:
        left = total
        for factor in factors:

            def index_of(count: Expr, done: Expr = total - left, factor: int = factor) -> SymbolicScalar:
                steps = done + count * factor
                return _index(idx_name, start + steps * step, ex.is_zero(steps), ex.is_zero(total - factor - steps))

            trips, left = left // factor, left % factor
            if trips != ZERO or (total == ZERO and factor == 1):
                for index in _record(trips, index_of, str(idx_name or "i"), str(name or ""), bool(parallel)):
                    yield index, factor

    return chunks()


def repetitions(stop: Mention) -> Iterator[object]:
    """Yields the iterations of a `while`. They are unrolled until its test is known only at run time."""
    (flag,) = Places.named_in(stop).values()
    while not is_symbolic(flag.get()):
        yield None
    note_extension("run_time_while")
    yield from loop(ir.ENDLESS)


def is_loop_begin(scalar: SymInt) -> SymbolicScalar:
    """Whether the loop that gave this index is in its first iteration."""
    return SymbolicScalar.of(_ends(scalar)[0], concrete=False)


def is_loop_end(scalar: SymInt) -> SymbolicScalar:
    """Whether the loop that gave this index is in its last iteration."""
    _, is_last, depth = _ends(scalar)
    if depth < _depth():
        note_extension("outer_loop_end")
    return SymbolicScalar.of(is_last, concrete=False)


class Condition(SymbolicScalar):
    """The result of `cond`. Where `if` was not rewritten, its truth picks the path of this run of the loop's body."""

    def __bool__(self) -> bool:
        recorder, condition = require_kernel("pypto.cond"), to_expr(self != 0)
        if condition.is_const or recorder.evaluator:
            return bool(condition.const) if condition.is_const else super().__bool__()
        current = _runs.get(recorder.region, lambda: None)()
        if current is None:
            runtime_error("pypto.cond must stand directly inside a pypto.loop here. Wrap it in `pypto.loop(1)`")
        return current.decide(condition, recorder.here())


def cond(scalar: SymInt, file: str | None = None, lineno: int | None = None) -> SymInt:
    """Marks the condition of a run-time branch: `if pypto.cond(i == 0):`. A jit kernel needs no such mark."""
    if (file is None) != (lineno is None):
        value_error("pypto.cond takes `file` and `lineno` together, or neither")
    scalar = as_condition(scalar)
    to_expr(scalar != 0 if is_symbolic(scalar) else scalar, "a condition")
    return Condition(scalar) if is_symbolic(scalar) else scalar


def is_loop(value: object) -> bool:
    """Whether a value is the result of `pypto.loop`."""
    return isinstance(value, types.GeneratorType) and value.gi_code is _record.__code__


def _bounds(bounds: tuple[SymInt, ...]) -> tuple[Expr, Expr, Expr]:
    if not 1 <= len(bounds) <= 3:
        type_error(f"a loop takes (stop), (start, stop) or (start, stop, step), not {len(bounds)} bounds")
    given = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    start, stop, step = to_exprs(given, "a loop's bounds", outcome=_indices)
    if step == ZERO:
        value_error("the step of a loop cannot be 0")
    return start, stop, step


def _indices(start: Expr, stop: Expr, step: Expr) -> tuple[Expr, Expr, Expr]:
    """Returns all that decides which indices a loop visits."""
    trips = _trips(start, stop, step)
    return trips, ex.select(trips, start, ZERO), ex.select(ex.is_nonneg(trips - 2), step, ZERO)


def _factors(unroll_list: Iterable[int] | None) -> list[int]:
    factors = {to_int(factor, "an unroll factor") for factor in unroll_list or ()}
    if any(factor < 1 for factor in factors):
        value_error(f"unroll factors must be positive, got {sorted(factors)}")
    return sorted(factors | {1}, reverse=True)


def _trips(start: Expr, stop: Expr, step: Expr) -> Expr:
    upward, downward = (stop - start + step - 1) // step, (stop - start + step + 1) // step
    return ex.maximum(ex.select(ex.is_nonneg(step), upward, downward), 0)


def _index(name: str, value: Expr, is_first: Expr, is_last: Expr) -> SymbolicScalar:
    index = SymbolicScalar.of(value, concrete=False, name=str(name or "i"))
    index.loop_ends = is_first, is_last, _depth()
    return index


def _depth() -> int:
    return sum(region.kind in ("loop", "once") for region in require_kernel("a loop's index").region.outward())


def _ends(index: SymInt) -> tuple[Expr, Expr, int]:
    ends = index.loop_ends if isinstance(index, SymbolicScalar) else None
    return ends or value_error(f"`{index}` is not a loop index: pass the very variable of a `for ... in pypto.loop`")


def _iterations(
    evaluator: EagerEvaluator, trips: Expr, index_of: Callable[[Expr], SymbolicScalar], name: str
) -> Iterator[SymbolicScalar]:
    """Yields each index of a loop, in eager mode."""
    evaluator.has_branched = True
    for count in range(evaluator.scalar(trips)):
        iteration = contextlib.nullcontext(ZERO) if trips == ONE else evaluator.iteration(name, count, trips)
        with options.scope(), iteration as counter:
            yield index_of(counter)


def _record(
    trips: Expr, index_of: Callable[[Expr], SymbolicScalar], name: str, label: str, parallel: bool
) -> Iterator[SymbolicScalar]:
    """Records one run-time loop. Yields its index once for each run of the body."""
    recorder = require_kernel("pypto.loop")
    if recorder.evaluator:
        yield from _iterations(recorder.evaluator, trips, index_of, name)
        return
    var = None if trips == ONE else Var.below(name, trips)
    watchers = [] if var is None else list(recorder.state(Watchers)) or [RebindingWatcher(recorder, sys._getframe())]
    until = ir.Register("stops", 0, 1)

    def one_run(path: list[bool]) -> Generator[SymbolicScalar, None, paths.PathRun]:
        body = recorder.open("loop" if var else "once")
        body.always_runs = trips.low > 0
        this = paths.PathRun(body, path)
        _runs[body] = weakref.ref(this)
        if var:
            recorder.scalars.declare(var)
            recorder.scalars.counters.add(var)
        with options.scope():
            for watcher in watchers:
                watcher.at_header(body)
            yield index_of(var.expr if var else ZERO)
            recorder.require_innermost(body)
            for watcher in reversed(watchers):
                watcher.at_back_edge(body)
            if body.stops != ZERO:
                recorder.emit(ir.Set(until, body.stops))
        recorder.close(body)
        if var:
            branches.check_back_edge(body)
        return this

    # The body runs once, unless code that was not rewritten branches in it: then it runs for each path. Such
    # a run may give a variable its slot, and so record otherwise than the one before. Then all run once more.
    for is_last_round in (False, True):
        runs: list[paths.PathRun] = []
        outcomes: list[branches.Outcome] = []
        path: list[bool] | None = []
        while path is not None:
            if len(runs) == paths.MAX_PATHS:
                runtime_error(f"the conditions in this loop make more than {len(runs)} paths. Use pypto.frontend.jit")
            runs.append((yield from one_run(path)))
            if runs[-1].decisions:
                outcomes.append(branches.rewind(runs[-1].region))
            path = runs[-1].next_path()
        if paths.agree(runs, must=is_last_round):
            break
    body = runs[-1].region
    branches.merge_outcomes(outcomes, recorder.region, str(body.loc))
    if var:
        first, second = index_of(ZERO).expr, index_of(ONE).expr
        node = ir.Loop(var, trips, paths.merge(runs), label, parallel, (first, second - first), loc=body.loc)
        node.until = until if body.stops != ZERO else None
        recorder.emit(node)
    else:
        recorder.region.nodes.extend(paths.merge(runs))
        body.is_inlined = not body.is_one_path
    for watcher in watchers:
        watcher.at_exit(body)
