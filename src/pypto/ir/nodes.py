"""The nodes of the IR. A program means what running them in order gives.

A *tile* is an immutable value with a shape, and a run-time valid extent on each axis. Outside its valid corner a tile
is zero. The shape is static, or follows from the arguments' sizes (`extents.py`). State lives in *buffers* (arrays) and
*registers* (integers).

Positions are expressions over the *axes* of the tile that is being defined or stored, so that one node covers
slicing, transposing, broadcasting and reshaping. An index may also mention `lookup(k)`: the element, at the same
position, of the node's `k`-th lookup tile. That makes the same node a gather or a scatter.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pypto.ir import aliasing
from pypto.ir.dtype import DataType
from pypto.ir.expr import ONE, ZERO, Expr, Var, as_exprs, product, proves_at_most
from pypto.ir.extents import Shape as Shape
from pypto.ir.extents import nominal_count
from pypto.ir.indices import Index as Index
from pypto.ir.indices import Lookup as Lookup
from pypto.ir.indices import Placeholder as Placeholder
from pypto.ir.indices import axes as axes
from pypto.ir.indices import axis as axis
from pypto.ir.indices import bind_axes as bind_axes
from pypto.ir.indices import dot
from pypto.ir.indices import flatten as flatten
from pypto.ir.indices import lookup as lookup
from pypto.ir.indices import reshaped as reshaped
from pypto.ir.indices import swapped as swapped
from pypto.ir.indices import unflatten as unflatten
from pypto.ir.location import NOWHERE, Location
from pypto.ir.opcodes import Rounding

Combiner = Literal["add", "mul", "max", "min"]
StoreMode = Literal["set", "add", "mul"]
# Which of equal operands of a `max` or `min` gets the gradient. "second" gives all of a `where` or `mul` to its last.
Ties = Literal["shared", "first", "second"]
# What a detach stops, if not both gradients and tangents: gradients alone, or with an error any derivation.
Stops = Literal["gradient", "derivation"] | None
Purpose = Literal["debug", "verify", "save"]

MAX_RANK = 16  # of a user's tensor. Passes may add axes
MAX_EXTENT = 1 << 47  # no address space holds more
ENDLESS = 1 << 62  # the trips of a loop that only its `until` ends


@dataclass(eq=False)
class Buffer:
    """An array in memory: a local, or else an argument of the kernel or a window on a symmetric tensor."""

    name: str
    dtype: DataType
    shape: Index
    is_external: bool = False
    # False if no read goes past what was written, so that it needs no zeros: a tape, or what only `Move` writes.
    addressed: bool = True
    strides: Index = ()  # in elements. Row-major memory has none, and only that is seen as another dtype

    @functools.cached_property
    def ref(self) -> Ref:
        return Ref(self, self.dtype, self.shape)

    @property
    def is_static(self) -> bool:
        return all(extent.is_const for extent in self.shape)

    @property
    def is_packed(self) -> bool:
        """Whether two 4-bit elements share a byte, low half first. That is so in arguments, never in locals."""
        return self.is_external and self.dtype.bits == 4

    @property
    def bytes(self) -> Expr:
        """The span in bytes, from the first element to the end of the last."""
        span = 1 + dot([extent - 1 for extent in self.shape], self.strides) if self.strides else product(self.shape)
        return (span + 1) // 2 if self.is_packed else span * self.dtype.bytes


@dataclass(frozen=True)
class Ref:
    """A buffer's elements in row-major order, seen as an array that may have another shape or dtype."""

    buffer: Buffer
    dtype: DataType
    shape: Index

    @property
    def capacity(self) -> Expr:
        """How many elements of the ref's dtype the buffer has room for."""
        held = product(self.buffer.shape)  # whose bytes may wrap, if the argument is expanded
        own, stored = self.dtype.bytes, self.buffer.dtype.bytes
        return held if own == stored else held * stored // own

    def offset(self, index: Index) -> Expr:
        """How many elements lie between the start of the buffer and `index`, which is in bounds."""
        buffer = self.buffer
        if not buffer.strides:
            return flatten(index, self.shape)
        if self.shape == buffer.shape:
            return dot(index, buffer.strides)
        (_, outermost), *inner = self._runs()
        total, shape = ZERO, self.shape
        for extent, stride in reversed(inner):
            # Axes that fill the run keep their indices linear. Only a merged axis has to be taken apart.
            if cut := next((cut for cut in range(len(shape) - 1, 0, -1) if product(shape[cut:]) == extent), None):
                total += flatten(index[cut:], shape[cut:]) * stride
                index, shape = index[:cut], shape[:cut]
            else:
                flat = flatten(index, shape)
                total, index, shape = total + flat % extent * stride, (flat // extent,), shape[:1]
        return total + flatten(index, shape) * outermost

    def _runs(self) -> list[tuple[Expr, Expr]]:
        """The buffer's extents and strides, with the axes that follow on from each other joined."""
        runs: list[tuple[Expr, Expr]] = []
        for extent, stride in zip(self.buffer.shape, self.buffer.strides, strict=True):
            if runs and (runs[-1][0] == ONE or runs[-1][1] == extent * stride):
                runs[-1] = runs[-1][0] * extent, stride
            elif extent != ONE or not runs:
                runs.append((extent, stride))
        return runs

    def bounds(self, index: Index, writing: bool) -> list[Expr]:
        """Expressions that are all non-negative when `index` may be touched.

        The rows of a reshaped buffer can be read for as far as the memory goes, whatever count was declared.
        """
        limits = [extent - 1 - at for extent, at in zip(self.shape, index, strict=True)]
        if (capacity := self.capacity) != product(self.shape):
            row = product(self.shape[1:])
            # The row is tested too, because the flat position of a huge row could wrap round and pass.
            limits = [*limits[0 if writing else 1 :], capacity // row - index[0]]
            limits.append(capacity - 1 - flatten(index, self.shape))
        return [*index, *limits]


@dataclass(eq=False)
class Register:
    """A mutable integer, 0 at first."""

    name: str
    least: int
    most: int


State = Buffer | Register
Aliases = aliasing.Aliases[Buffer]


@dataclass(eq=False)
class Node:
    loc: Location = field(default=NOWHERE, kw_only=True)


Block = list[Node]


@dataclass(eq=False)
class Tile(Node):
    dtype: DataType
    shape: Shape
    valid: Index

    @property
    def is_full(self) -> bool:
        return self.valid == as_exprs(self.shape)

    @property
    def elements(self) -> int:
        """The number of elements, for estimates of cost. It is nominal if the shape is dynamic."""
        return nominal_count(self.shape)


@dataclass(eq=False)
class Fill(Tile):
    """One number everywhere; for a dtype without arithmetic, a bit pattern."""

    value: float
    undefined: bool = False  # stands for memory that the program never wrote


@dataclass(eq=False)
class Position(Tile):
    """An integer expression, evaluated at each element."""

    value: Expr


@dataclass(eq=False)
class Load(Tile):
    """A snapshot of `ref[index]`, zero where that is out of bounds."""

    ref: Ref
    index: Index
    lookups: tuple[Tile, ...] = ()


@dataclass(eq=False)
class Remap(Tile):
    """`source[index]`, zero where that is outside the source's valid corner."""

    source: Tile
    index: Index
    lookups: tuple[Tile, ...] = ()
    zero_outside: bool = False  # the operation relies on those zeros, so they are not exposed padding
    hides_padding: bool = False  # for the checker: it cuts off padding that Ascend would compute on

    @property
    def is_reshape(self) -> bool:
        """Whether the remap has all of its source's elements, in row-major order."""
        old = self.source.shape
        return math.prod(old) == math.prod(self.shape) and self.index == reshaped(old, self.shape)

    @property
    def is_inside(self) -> bool:
        """Whether the remap reads only inside its source by its nature. Proofs cannot show that `b * S + s < B * S`."""
        return self.is_full and self.source.is_full and self.is_reshape

    @property
    def splits_rows(self) -> bool:
        """Whether the remap is a reshape that keeps the last axis, and has more long axes ahead of it."""
        (*old, width), (*new, own_width), at = self.source.shape, self.shape, axes(self.shape)
        is_alike = (width, math.prod(old), self.index[-1]) == (own_width, math.prod(new), at[-1])
        is_split = self.is_full and self.source.is_full and len(new) - new.count(1) > len(old) - old.count(1)
        return is_alike and is_split and self.is_inside and flatten(self.index[:-1], old) == flatten(at[:-1], new)

    @property
    def margins(self) -> tuple[int, ...] | None:
        """If the remap is all of its source amid zeros, how many of those come first on each axis."""
        if self.lookups or len(self.shape) != len(self.index) or not (self.is_full and self.source.is_full):
            return None
        before = [axis - at for axis, at in zip(axes(self.shape), self.index, strict=True)]
        after = [
            -first + size - inner for first, size, inner in zip(before, self.shape, self.source.shape, strict=True)
        ]
        is_padded = self.shape != self.source.shape and all(x.is_const and x.const >= 0 for x in (*before, *after))
        return tuple(first.const for first in before) if is_padded else None

    @property
    def only_narrows(self) -> bool:
        """Whether the remap equals its source, with valid extents that are no larger."""
        is_in_place = (self.shape, self.index) == (self.source.shape, axes(self.shape))
        return is_in_place and all(map(proves_at_most, self.valid, self.source.valid))


@dataclass(eq=False)
class Concat(Tile):
    """Wholly valid pieces, side by side."""

    pieces: tuple[Tile, ...]
    axis: int


@dataclass(eq=False)
class Elementwise(Tile):
    """A function of `OPCODES`, on operands of this tile's shape and valid extents."""

    opcode: str
    operands: tuple[Tile, ...]
    ties: Ties = "shared"
    hides_padding: bool = False  # for the checker: a `where` that replaces the padding of its last operand


@dataclass(eq=False)
class Cast(Tile):
    source: Tile
    rounding: Rounding = Rounding.EVEN
    saturate: bool = False


@dataclass(eq=False)
class Bitcast(Tile):
    """The same bits as a dtype of the same size. If that is the source's own, it only stops the gradient."""

    source: Tile
    stops: Stops = None


@dataclass(eq=False)
class Reduce(Tile):
    """The valid elements along `axis`, combined in any order. The axis stays, with extent 1."""

    combiner: Combiner
    source: Tile
    axis: int
    ties: Ties = "shared"


@dataclass(eq=False)
class Scan(Tile):
    """The running sum or product along the last axis."""

    combiner: Combiner
    source: Tile


@dataclass(eq=False)
class Sort(Tile):
    """The INT32 positions of the first `shape[-1]` elements of each row in stable order. NaN is greatest."""

    source: Tile
    descending: bool


@dataclass(eq=False)
class Matmul(Tile):
    """`[..., M, K] @ [..., K, N]` in the accumulator's dtype. The operands agree on the batch axes and on K."""

    a: Tile
    b: Tile


@dataclass(eq=False)
class Store(Node):
    """Writes the valid elements of `value` to `ref[index]` in row-major order, skipping those out of bounds."""

    ref: Ref
    index: Index
    value: Tile
    mode: StoreMode = "set"
    lookups: tuple[Tile, ...] = ()
    # For the checker alone.
    skips_negative: bool = False  # a negative lookup is the way to drop an element
    promised_parallel: bool = False


Pointwise = Elementwise | Cast | Bitcast  # each element depends on the operands' at the same place


def is_whole(access: Load | Store) -> bool:
    """Whether `access` reads or writes every element of its `ref`, each at its own place."""
    tile = access.value if isinstance(access, Store) else access
    return tile.is_full and (tile.valid, access.index) == (access.ref.shape, axes(tile.shape))


@dataclass(eq=False)
class Move(Node):
    """Replaces the whole contents of a local that has a tile's shape. Before its first `Move`, a local holds zeros."""

    buffer: Buffer
    value: Tile


@dataclass(eq=False)
class Allocate(Node):
    """Makes a zeroed local of run-time size, which lives to the end of the block. One of a tile's shape needs none."""

    buffer: Buffer


@dataclass(eq=False)
class Copy(Node):
    """Copies one whole buffer's bytes over another's, as far as both go."""

    target: Buffer
    source: Buffer


@dataclass(eq=False)
class ReadScalar(Node):
    """`var = ref[index]`, or 0 out of bounds."""

    var: Var
    ref: Ref
    index: Index


@dataclass(eq=False)
class Get(Node):
    var: Var
    register: Register


@dataclass(eq=False)
class Set(Node):
    register: Register
    value: Expr


@dataclass(eq=False)
class Print(Node):
    """Shows `text`, then the `valid` corner of `ref`. Only a verification run carries out those not for `debug`."""

    purpose: Purpose
    text: tuple[str | Expr, ...]
    ref: Ref | None = None
    valid: Index = ()


@dataclass(eq=False)
class Check(Node):
    """Stops the launch unless `condition` is non-zero, or is a BOOL tile whose valid elements are all true.

    The call then raises, and what it has written by then is unspecified.
    """

    condition: Expr | Tile
    error: str  # the name of a built-in exception
    message: tuple[str | Expr, ...]
    number: int = 0  # by which compiled code names it

    @property
    def values(self) -> Index:
        """The scalars that the message shows."""
        return tuple(part for part in self.message if isinstance(part, Expr))


ScalarNode = ReadScalar | Get | Set | Check  # in a schedule, where every check is of a scalar


@dataclass(eq=False)
class Loop(Node):
    """`for var in range(trips)`. With `until`, which each iteration sets, it stops after one that sets it to 1."""

    var: Var
    trips: Expr
    body: Block
    label: str = ""
    promised_parallel: bool = False
    progression: Index = ()  # the start and the step of the index that the user sees, for reports
    private: frozenset[State] = frozenset()  # the locals and registers that no iteration passes on; see `privatise`
    until: Register | None = None


@dataclass(eq=False)
class If(Node):
    condition: Expr
    then: Block
    otherwise: Block


class DynamicAxis(NamedTuple):
    parameter: int
    axis: int
    var: Var


@dataclass(eq=False)
class Program:
    """The IR of a kernel. `pattern` says how its arguments overlap, once it is being compiled for a call."""

    name: str
    parameters: list[Buffer]
    body: Block
    pattern: aliasing.AliasPattern = ()
    scalars: tuple[Var, ...] = ()  # the integers that a launch passes, other than dynamic extents
    in_order: bool = False  # its 16-bit matmuls must add in the order of K, to agree with the `npu` device's

    @functools.cached_property
    def aliases(self) -> Aliases:
        return aliasing.Aliases(self.parameters, self.pattern)

    @property
    def dynamic_axes(self) -> list[DynamicAxis]:
        """For each size variable, the first parameter axis that has it as its extent."""
        first: dict[Var, DynamicAxis] = {}
        for number, buffer in enumerate(self.parameters):
            for position, extent in enumerate(buffer.shape):
                if isinstance(extent.atom, Var):
                    first.setdefault(extent.atom, DynamicAxis(number, position, extent.atom))
        return list(first.values())


def blocks_of(node: Node) -> tuple[Block, ...]:
    if isinstance(node, Loop):
        return (node.body,)
    return (node.then, node.otherwise) if isinstance(node, If) else ()


def walk(block: Block) -> Iterator[Node]:
    """Every node, nested ones too, in program order."""
    for node in block:
        yield node
        for inner in blocks_of(node):
            yield from walk(inner)


def all_blocks(body: Block) -> list[Block]:
    """Returns `body`, and every block inside it."""
    return [body, *(block for node in walk(body) for block in blocks_of(node))]
