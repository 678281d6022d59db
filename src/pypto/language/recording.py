"""The recorder, which collects the nodes of the program that this thread is building."""

from __future__ import annotations

import contextlib
import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, Literal, NoReturn, Protocol, TypeVar, cast

from pypto.error import PyptoGeneralError, PyptoWarning, SizeError, runtime_error, value_error
from pypto.ir import exchanges, extents
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var
from pypto.ir.extents import Size, size_of
from pypto.ir.location import NOWHERE, Location
from pypto.ir.traverse import defined_variable
from pypto.language.dynamic_sizes import DynamicSizes
from pypto.language.locations import Locator
from pypto.language.options.stack import current_label
from pypto.language.regions import Region
from pypto.language.scalars.intermediates import Intermediates
from pypto.passes.padding import exclude_padding

N = TypeVar("N", bound=ir.Node)
T = TypeVar("T")

MAX_NODES = 400_000
MAX_NESTING = 64

tensor_numbers = itertools.count()  # so an older tensor has a lower one


class Observer(Protocol):
    def call(self, operation: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        """Makes each call of a public operation on the program's behalf."""

    def note_extension(self, row: str, name: str) -> None: ...
    def note_spelling(self, label: str, name: str) -> None: ...
    def note_attribute(self, tensor: Any, name: str) -> None: ...
    def note_move(self, source: Any, target: Any) -> None: ...


class EagerEvaluator(Protocol):
    """What computes each node as it is recorded, in eager mode. `tools/evaluation.py` describes the methods."""

    has_branched: bool

    def bind(self, parameter: ir.Buffer, tensor: Any) -> None: ...
    def note_unrounded(self, variable: Any) -> None: ...
    def catch_up(self) -> None: ...
    def iteration(self, name: str, count: int, trips: Expr) -> contextlib.AbstractContextManager[Expr]: ...
    def carry(self, tiles: Iterable[ir.Tile]) -> None: ...
    def knows(self, expr: Expr) -> bool: ...
    def scalar(self, expr: Expr) -> int: ...
    def elements(self, source: ir.Tile | ir.Ref) -> Any: ...
    def body(self) -> ir.Block: ...


class Clock:
    """Orders the uses and writes of one kernel's tensors and scalars."""

    def __init__(self) -> None:
        self.tick = itertools.count(1).__next__
        self.last_write = 0  # to any tensor
        self.first_tensor = next(tensor_numbers)

    def tick_write(self) -> int:
        self.last_write = self.tick()
        return self.last_write


class Scalars:
    """The run-time integers of one kernel, and the region in which each has a value."""

    def __init__(self, recorder: Recorder) -> None:
        self.symbols: dict[Var, Expr] = {}  # the size that each named axis has
        self.counters: set[Var] = set()  # of the loops
        self.intermediates = Intermediates()
        self.has_huge_int = False  # such as `sys.maxsize` as a run-time integer, which one step may overflow
        self._recorder = recorder
        self._scopes: dict[Var, Region] = {}

    def declare(self, var: Var) -> None:
        self._scopes[var] = self._recorder.region

    def scope_of(self, exprs: Iterable[Expr]) -> Region:
        """Returns the outermost open region in which the expressions have a value."""
        top = self._recorder.top
        scopes = {self._scopes.get(var, top).actual for expr in exprs for var in expr.vars}
        return next((region for region in self._recorder.region.outward() if region in scopes), top)

    def _has_ended(self, var: Var) -> bool:
        scope = self._scopes.get(var, self._recorder.top).actual
        return not scope.is_open and scope not in self._recorder.region.outward()

    def open_counters(self) -> list[Var]:
        """Returns the counters of the loops that are being recorded, outermost first."""
        return sorted((var for var in self.counters if not self._has_ended(var)), key=lambda var: var.age)

    def has_declared(self, expr: Expr) -> bool:
        return all(var in self._scopes or var in self.symbols for var in expr.vars)

    def is_in_scope(self, expr: Expr) -> bool:
        return not any(map(self._has_ended, expr.vars))

    def require_in_scope(self, expr: Expr) -> None:
        for var in expr.vars:
            if var not in self._scopes and self._recorder is _thread.recorder:
                runtime_error(f"the scalar `{var.name}` belongs to another kernel")
            if self._has_ended(var):
                runtime_error(
                    f"the scalar `{var.name}` is used outside the loop or branch at {self._scopes[var].loc} that "
                    "computes it. Only a plain variable of a jit kernel carries a scalar out of one"
                )

    def bounded(self, expr: Expr) -> Expr:
        """Returns `expr`, or if it has grown too large to build on, the same value by way of a register.

        Its constant and its multiples of loop counters stay in sight, for slices and for proofs of independence.
        """
        if not expr.is_large:
            return expr
        expr = expr.substitute(self.symbols)
        large = Expr(0, tuple(term for term in expr.terms if term[0] not in self.counters))
        if not (large.is_large and large.vars <= self._scopes.keys() and self.is_in_scope(large)):
            return expr  # a scalar that has no value here is refused where it is used
        recorder, var = self._recorder, self.intermediates.variable_for(large)
        if var is None or self._has_ended(var):
            with recorder.inside(self.scope_of([large])):
                register = recorder.emit(ir.Set(ir.Register("scalar", large.low, large.high), large)).register
                var = recorder.emit(ir.Get(Var(register.name, large.low, large.high), register)).var
            self.intermediates.add(var, large)
        return expr - large + var.expr


class Recorder:
    """Collects the nodes of one program. `root` is the outermost frame that counts as part of the kernel."""

    def __init__(self, name: str, root: FrameType | None) -> None:
        self.name = name
        self.sizes = DynamicSizes()  # with none in it, no tile can have a dynamic extent
        self.parameters: list[ir.Buffer] = []
        self.top = self.region = Region("kernel", None, NOWHERE)
        self.size = 0  # in nodes
        self.scalars, self.clock, self.locator = Scalars(self), Clock(), Locator(root)
        self.observer: Observer | None = None
        self.evaluator: EagerEvaluator | None = None
        self.is_in_operator = False  # so that the methods which it calls are not taken for the program's own calls
        self.warnings: dict[tuple[str, Location], None] = {}  # held back until the program is known to be final
        self.final_checks: list[Callable[[], None]] = []  # what can be refused only once all is recorded
        self.numbers: object = None  # the front end's record of the Python numbers that are passed at run time
        self._states: dict[type, Any] = {}

    def state(self, kind: type[T]) -> T:
        """Returns this program's one instance of a class, in which a module keeps what it alone needs to know."""
        if kind not in self._states:
            self._states[kind] = kind()
        return cast(T, self._states[kind])

    @property
    def is_one_path(self) -> bool:
        """Whether this is an eager call that may have left out some of the kernel, so that a value may seem unused."""
        return bool(self.evaluator and self.evaluator.has_branched)

    def here(self) -> Location:
        return self.locator.here()

    def require_room(self, nodes: float) -> None:
        if self.size + nodes > MAX_NODES and not self.evaluator:
            tense = "has" if self.size >= MAX_NODES else "would have"
            runtime_error(
                f"the kernel {tense} grown past {MAX_NODES} operations. Python's `for` and `while` are unrolled: "
                "repeat long work with pypto.loop"
            )

    def emit(self, node: N) -> N:
        self.require_room(1)
        self.size += 1
        if node.loc is NOWHERE:
            node.loc = self.here()._replace(label=label) if (label := current_label()) else self.here()
        if (var := defined_variable(node)) and not isinstance(node, ir.Loop):
            self.scalars.declare(var)
        if self.sizes.has_whole_axes and isinstance(node, ir.Tile):
            self.sizes.note_tile(node, node.loc)
        self.region.nodes.append(node)
        if self.evaluator:
            self.evaluator.catch_up()
        return node

    def decide(self, condition: Expr) -> bool | None:
        """Settles a condition on the arguments' sizes as in the traced call. Gives None for any other."""
        if not self.sizes.covers(condition):
            return None
        self.sizes.has_whole_axes = True
        return self.sizes.decide(condition, self.here())

    def note_obstacle(self, difference: Expr | None) -> None:
        if difference is None:
            self.sizes.has_whole_axes = True
        else:
            self.sizes.note_mismatch(difference)

    def resolved(self, expr: Expr) -> Expr:
        """Returns `expr`, with the choices in it that `decide` can make."""
        return self.sizes.resolved(expr, self.here()) if self.sizes.has_whole_axes and self.sizes.covers(expr) else expr

    def tile_extent(self, extent: Expr) -> Size | None:
        """Returns `extent` for a tile's shape, or None unless it follows from the arguments' sizes."""
        if extent.is_const:
            return extent.const
        if not self.sizes.covers(extent := self.scalars.intermediates.written_out(extent)):
            return None
        self.sizes.has_whole_axes = True
        note_extension("whole_axis")
        return size_of(self.resolved(extent))

    def note_tensor(self, identity: Any) -> None:
        """Is called with the identity of each new tensor."""

    def get(self, register: ir.Register) -> Expr:
        return self.emit(ir.Get(Var(register.name, register.least, register.most), register)).var.expr

    def open(self, kind: Literal["loop", "arm", "once"]) -> Region:
        if sum(1 for _ in self.region.outward()) > MAX_NESTING:
            runtime_error(f"run-time loops and branches are nested more than {MAX_NESTING} deep")
        self.region = Region(kind, self.region, self.here())
        return self.region

    def require_innermost(self, region: Region) -> None:
        if self.region is not region:
            left_early(self.region.loc)

    def close(self, region: Region) -> None:
        self.require_innermost(region)
        assert region.parent is not None
        region.is_open, self.region = False, region.parent

    def either(self, condition: Expr, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        """Records a branch whose arms change memory alone, and no variable."""
        if condition.is_const:
            (then if condition.const else otherwise)()
            return
        arms = []
        for record in (then, otherwise):
            arms.append(self.open("arm"))
            record()
            self.close(arms[-1])
        self.emit(ir.If(condition, arms[0].nodes, arms[1].nodes))

    @contextlib.contextmanager
    def repeat(self, trips: Expr) -> Iterator[Expr]:
        """Records a loop whose body changes memory alone, and no variable. Yields its counter."""
        body, counter = self.open("loop"), Var.below("chunk", trips)
        self.scalars.declare(counter)
        yield counter.expr
        self.close(body)
        self.emit(ir.Loop(counter, trips, body.nodes))

    @contextlib.contextmanager
    def inside(self, region: Region, loc: Location | None = None) -> Iterator[None]:
        """Records at the present end of another region, so ahead of any open child of it. The nodes get `loc`."""
        current, self.region = self.region, region.actual
        earlier = len(self.region.nodes)
        try:
            yield
            for node in self.region.nodes[earlier:]:
                node.loc = loc or node.loc
        finally:
            self.region = current

    def finish(self) -> ir.Program:
        return self.program_of(self.finished_body())

    def finished_body(self) -> ir.Block:
        """Runs the final checks, and returns the nodes with padding left out."""
        self.require_innermost(self.top)
        for check in self.final_checks:
            check()
        if self.evaluator:
            return self.evaluator.body()
        exchanges.complete(self.top.nodes)
        return exclude_padding(self.top.nodes)

    def program_of(self, body: ir.Block) -> ir.Program:
        body = [*self.sizes.checks(), *body]
        for number, node in enumerate(x for x in ir.walk(body) if isinstance(x, ir.Check)):
            node.number = number
        return ir.Program(self.name, self.parameters, body)


def warn(message: str, loc: Location) -> None:
    """Gives a warning: inside a kernel, only once its program is known to be final."""
    if recorder := active():
        recorder.warnings[message, loc] = None
    else:
        warn_now(message, loc)


def warn_now(message: str, loc: Location) -> None:
    warnings.warn_explicit(message, PyptoWarning, loc.file, loc.line)


@contextlib.contextmanager
def in_operator() -> Iterator[None]:
    """Marks what a public operation or spelling calls as its own doing."""
    recorder = current()
    before, recorder.is_in_operator = recorder.is_in_operator, True
    try:
        yield
    finally:
        recorder.is_in_operator = before


def note_extension(row: str, name: str = "") -> None:
    """Notes a use of what Ascend PyPTO refuses or reads otherwise: a row of `checker/limits/differences.toml`."""
    if (recorder := active()) and recorder.observer:
        recorder.observer.note_extension(row, name)


def as_extension(label: str, name: str) -> contextlib.AbstractContextManager[None]:
    """Has a check for Ascend report torch's operator `name`, and not the operations that it is made of."""
    if observer := current().observer:
        observer.note_spelling(label, name)
    return unobserved()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    recorder = current()
    observer, recorder.observer = recorder.observer, None
    try:
        yield
    finally:
        recorder.observer = observer


def left_early(loc: Location) -> NoReturn:
    raise PyptoGeneralError(
        SyntaxError(
            f"`break`, `continue` or `return` cannot leave the run-time loop or branch at {loc} from here. They can "
            "in a jit kernel that has its source, outside a `finally`. Put the remaining work under an `if` instead"
            f"\n{loc.render()}"
        )
    )


class _Thread(threading.local):
    recorder: Recorder | None = None


_thread = _Thread()


def active() -> Recorder | None:
    return _thread.recorder


def current() -> Recorder:
    """Returns this thread's recorder. Outside a kernel it is a throwaway one, so that operations still give shapes."""
    return _thread.recorder or Recorder("", None)


def evaluator() -> EagerEvaluator | None:
    """Returns this thread's evaluator, in a kernel that runs eagerly. The inside of an operation's loop has none."""
    recorder = _thread.recorder
    return recorder.evaluator if recorder and recorder.region is recorder.top else None


def require_kernel(what: str) -> Recorder:
    return _thread.recorder or runtime_error(f"{what} works only inside a jit kernel or a `pypto.function` block")


def activate(recorder: Recorder | None) -> Recorder | None:
    """Makes `recorder` this thread's, and returns the one before it."""
    previous, _thread.recorder, extents.thread.decider = _thread.recorder, recorder, recorder
    return previous


@contextlib.contextmanager
def activated(recorder: Recorder) -> Iterator[None]:
    outer = activate(recorder)
    try:
        yield
    finally:
        activate(outer)


def emit(node: N) -> N:
    return current().emit(node)


def agree(a: Size, b: Size) -> bool:
    """Returns whether two extents that an operation needs equal are so. Dynamic ones go by the traced call."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return current().sizes.agree(a, b, current().here())


def refuse_shapes(message: str, *shapes: Sequence[Size], refuse: Callable[[str], NoReturn] = value_error) -> NoReturn:
    """Refuses shapes that do not fit together. `message` has a `{}` for each, which shows it as in the traced call."""
    text = message.format(*([*map(current().sizes.hint, shape)] for shape in shapes))
    if any(map(extents.is_dynamic, shapes)):
        raise SizeError(ValueError(text))
    refuse(text)
