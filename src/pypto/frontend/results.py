"""Records the tensors that a kernel returns, each as one more parameter of its program, which every call allocates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pypto.error import SizeError, type_error, value_error
from pypto.frontend import trees
from pypto.frontend.parameters import Parameter
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import Expr, as_expr
from pypto.ir.names import UNNAMED
from pypto.ir.traverse import buffer_written, with_blocks
from pypto.language import checks, hidden, tiles
from pypto.language.enums import TileOpFormat
from pypto.language.methods.elements import as_tensor
from pypto.language.recording import Recorder
from pypto.language.scalars.integers import SymbolicScalar, is_scalar
from pypto.language.scalars.positions import to_expr
from pypto.language.scalars.symbols import symbols_in
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.storage import Memory
from pypto.language.tensor.tensor import Tensor, require_tensor, rounded, zero_dim_of
from pypto.runtime import dtypes
from pypto.runtime.results import ResultTypes
from pypto.tracing.guards.traced_numbers import Numbers


def is_complete(annotation: Tensor) -> bool:
    """Whether an annotation gives every size. If not, the result takes its type from the value that is returned."""
    shape = annotation.declared.shape
    return bool(shape) and all(isinstance(x, SymbolicScalar) or (isinstance(x, int) and x >= 0) for x in shape)


class Results:
    """The results of one trace.

    If a kernel ends in `return y` and the annotation is complete, `y` is the output from the kernel's first line on, so
    `y[i:] = tile` writes it directly. `names` has such a name, or None, for each result.
    """

    def __init__(self, recorder: Recorder, annotations: Sequence[Tensor], names: Sequence[str | None]) -> None:
        self._recorder, self.annotations = recorder, annotations
        self._sizes = {var for buffer in recorder.parameters for extent in buffer.shape for var in extent.vars}
        self._buffers: dict[int, ir.Buffer] = {}
        self.without_axes: list[int] = []
        self.named = {name: self._output(n, name, *self._annotated(n)) for n, name in enumerate(names) if name}
        self._shapes = {name: output.storage.shape for name, output in self.named.items()}

    def _annotated(self, number: int) -> tuple[DataType, ir.Index]:
        annotation = self.annotations[number]
        return annotation.dtype, tuple(self._extent(each) for each in annotation.declared.shape)

    def _extent(self, annotated: Any) -> Expr:
        for symbol in symbols_in(SymbolicScalar(annotated).expr):
            if symbol not in self._recorder.scalars.symbols:
                message = f"a result's axis is annotated with `{symbol.name}`, and no argument's axis is"
                raise SizeError(ValueError(message))
        return ex.maximum(self._recorder.scalars.intermediates.written_out(to_expr(annotated)), 0)

    def _output(self, number: int, name: str, dtype: DataType, shape: ir.Index) -> Tensor:
        buffer = self._buffers[number] = ir.Buffer(name, dtype, shape, is_external=True)
        memory = Memory(name, self._recorder, buffer.ref, self._recorder.top)
        return Tensor.holding(memory, self.annotations[number].declared.format)

    def assign(self, name: str, value: object) -> object:
        """Returns what `name` holds after `name = value`: the output, unless that cannot take the value."""
        output, value = self.named[name], hidden.as_operand(value)
        if not isinstance(value, Tensor) or value is output:
            return value
        if value.contents.storage is None and value.data_ptr is None:
            return output if value.declared.dtype in (None, output.dtype) else value
        if value.dtype is not output.dtype or value.contents.shares_memory_with(output.contents):
            return value
        if _fit(value, self._shapes[name]) == ex.ZERO:
            return value
        _require_fit(value, self._shapes[name])
        output.move(value)
        return output

    def annotated_values(self, returned: object) -> list[Any]:
        """Returns a value for each entry of the annotation."""
        values = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(values) != len(self.annotations):
            type_error(f"the return annotation has {len(self.annotations)} tensors, and {len(values)} are returned")
        if any(trees.parts_of(each) for each in values):
            type_error(f"the annotation has bare tensors, and a {type(returned).__name__} is returned. Annotate that")
        return [hidden.as_operand(each) for each in values]

    def finish(self, values: Sequence[object], more: Sequence[Tensor], names: Mapping[int, str]) -> None:
        """Stores each value that is not in its output already. `more` has the annotations that were not known."""
        self.annotations = [*self.annotations, *more]
        locals_: dict[int, ir.Buffer] = {}
        for number, value in enumerate(require_tensor(as_tensor(each), "each returned value") for each in values):
            if number in self._buffers:
                output = self.named[self._buffers[number].name]
                if not value.contents.shares_memory_with(output.contents):
                    _require_fit(value, self._buffers[number].shape)
                    output.move(value)
                elif value is output:  # after `y[:] = v` it reads as `v`, of which it may hold only a part
                    _require_fit(value, self._buffers[number].shape, may_be_smaller=True)
                continue
            complete = is_complete(self.annotations[number])
            dtype, shape = self._annotated(number) if complete else self._inferred(number, value)
            if complete:
                _require_fit(value, shape)
            buffer = value.contents.buffer
            if buffer and buffer not in locals_.values() and self._can_be_output(buffer, value, dtype, shape):
                locals_[number] = buffer
                buffer.name = names.get(number, f"result{number}" if buffer.name in UNNAMED else buffer.name)
            else:
                output = self._output(number, names.get(number, f"result{number}"), dtype, shape)
                if ex.ZERO not in shape:
                    output.move(value if complete else _as_far_as(shape, value))
        for number, buffer in locals_.items():
            self._promote(buffer)
            self._buffers[number] = buffer
        for buffer in (self._buffers[number] for number in range(len(values))):
            if buffer.dtype in dtypes.PAIRED:
                fault = "a 4-bit result has two elements in each byte, so its rows need an even length, and have "
                checks.require(ex.is_zero(buffer.shape[-1] % 2), ValueError, fault, buffer.shape[-1])
            self._recorder.parameters.append(buffer)

    def _inferred(self, number: int, value: Tensor) -> tuple[DataType, ir.Index]:
        """Returns the value's type, cut to its valid shape on each axis where the arguments' sizes settle that."""
        annotation, storage = self.annotations[number], value.storage
        written_out = self._recorder.scalars.intermediates.written_out
        pairs = zip(map(written_out, storage.valid()), map(written_out, storage.shape), strict=True)
        if isinstance(numbers := self._recorder.numbers, Numbers):
            numbers.result_extents += map(written_out, storage.valid())
        shape = tuple(valid if valid.vars <= self._sizes else extent for valid, extent in pairs)
        if not all(extent.vars <= self._sizes for extent in shape):
            value_error(f"a result's shape must follow from the arguments' shapes, and {value.shape} depends on data")
        wanted = [x for x in annotation.declared.shape if x is not ...]
        fixed = [(axis, self._extent(x)) for axis, x in enumerate(wanted) if is_scalar(x) and str(x) != "-1"]
        if len(shape) < len(wanted) or any(shape[axis] != extent for axis, extent in fixed):
            value_error(f"the shape {list(shape)} of the returned value does not match the shape {wanted} annotated")
        if not wanted and shape == (ex.ONE,) and zero_dim_of(value) is ZeroDim.IN_METHODS_TOO:
            self.without_axes.append(number)
        return annotation.declared.dtype or storage.dtype, shape

    def _can_be_output(self, buffer: ir.Buffer, value: Tensor, dtype: DataType, shape: ir.Index) -> bool:
        """Whether a local that was filled piece by piece can be the output itself, which saves copying it."""
        if self._recorder.evaluator:  # which has filled the local already
            return False
        if buffer.is_external or dtype.bits == 4 or (buffer.dtype, buffer.shape) != (dtype, shape):
            return False
        moves = (x for x in ir.walk(self._recorder.top.nodes) if isinstance(x, ir.Move) and x.buffer is buffer)
        return (value.dtype, value.storage.shape) == (dtype, shape) and all(move.value.is_full for move in moves)

    def _promote(self, buffer: ir.Buffer) -> None:
        """Makes a local an output. Its declaration goes, since `passes/unwritten.py` gives it zeros if it needs any."""

        def stored(block: ir.Block) -> ir.Block:
            return [
                ir.Store(buffer.ref, ir.axes(node.value.shape), node.value, loc=node.loc)
                if isinstance(node, ir.Move) and node.buffer is buffer
                else with_blocks(node, stored)
                for node in block
            ]

        top, buffer.is_external = self._recorder.top, True
        match first := next((node for node in ir.walk(top.nodes) if buffer_written(node) is buffer), None):
            case ir.Allocate() | ir.Move(value=ir.Fill(undefined=True)):
                top.nodes = [node for node in top.nodes if node is not first]
        top.nodes = stored(top.nodes)


def _fit(value: Tensor, shape: ir.Index, may_be_smaller: bool = False) -> Expr:
    """Returns 1 if `value` can be a result of `shape`. A tile may overhang a dynamic axis, or fall short of it."""
    storage = value.storage
    size, wanted = ex.product(storage.shape), ex.product(shape)
    ours, theirs = ([extent for extent in each if extent != ex.ONE] for each in (storage.shape, shape))
    if ours != theirs and Counter(ours) == Counter(theirs):  # a missing transpose, rather than a reshape
        return ex.ZERO
    triples = [(size, ex.product(storage.valid()), wanted)]
    if len(storage.shape) == len(shape) and size != wanted:
        triples = list(zip(storage.shape, storage.valid(), shape, strict=True))
    tests = []
    for extent, valid, room in triples:
        if not extent.is_const:
            tests.append(ex.is_zero(extent - room))
        elif room.is_const and extent != room:
            tests += [ex.at_most(valid, room), as_expr(int(may_be_smaller or valid.high >= room.const))]
    return ex.minimum(1, *tests)


def _require_fit(value: Tensor, shape: ir.Index, may_be_smaller: bool = False) -> None:
    def listed(extents: ir.Index) -> list[str | Expr]:
        return ["[", *[part for extent in extents for part in (", ", extent)][1:], "]"]

    message = ["the shape ", *listed(value.storage.valid()), " of the returned value does not match the shape "]
    message += [*listed(shape), " annotated. Annotate that shape, or store a slice, as in `result[0:] = ...`"]
    if (fit := _fit(value, shape, may_be_smaller)) == ex.ZERO:
        value_error("".join(map(str, message)))
    checks.require(fit, ValueError, *message)


def _as_far_as(shape: ir.Index, value: Tensor) -> Tensor:
    """Returns `value`, made valid in all of `shape`, so that no element of the result is left unwritten."""
    if not value.storage.is_tile:
        return value
    tile = rounded(value)
    return Tensor.of(tiles.remap(tile, tile.shape, shape, ir.axes(tile.shape), zero_outside=True))


def result_types(
    program: ir.Program, parameters: Sequence[Parameter], annotations: Sequence[Tensor], without_axes: Sequence[int]
) -> ResultTypes:
    """Returns the types of the program's last parameters, which have these annotations."""
    buffers, named_axes = (
        program.parameters[len(program.parameters) - len(annotations) :],
        dict[str, list[tuple[int, int]]](),
    )
    if not all(each.is_static for each in buffers):  # or else no result takes its size from a named axis
        for number, parameter in enumerate(parameters):
            for axis, symbol in parameter.symbols.items():
                named_axes.setdefault(symbol.name, []).append((number, axis))
    nz = [number for number, each in enumerate(annotations) if each.format is TileOpFormat.TILEOP_NZ]
    return ResultTypes(program, len(buffers), named_axes, nz, not all(map(is_complete, annotations)), without_axes)
