"""Records one call of an ATen operator as a little program. Equal calls share it, so equal layers are recorded once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from pypto.error import value_error
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP64, INT64, DataType
from pypto.ir.expr import ONE, Expr, Var, as_exprs, is_zero
from pypto.ir.extents import shape_of, size_of
from pypto.ir.location import NOWHERE
from pypto.language import checks, padding, recording, tiles
from pypto.language.aten import dispatch
from pypto.language.aten.internals import leaves, mapped
from pypto.language.scalars.floats import SymbolicFloat
from pypto.language.scalars.integers import for_users
from pypto.language.tensor.tensor import Tensor, empty_tensor
from pypto.language.torch_spellings.factories import without_axes
from pypto.language.torch_spellings.promotion import converted
from pypto.passes.dead_code import remove_dead_code
from pypto.runtime.routing import HOST
from pypto.torch_bridge.backend.layouts import GraphLayout
from pypto.torch_bridge.backend.symbols import Symbols

MAX_NODES = 4000  # of the IR, for one operator. Torch runs a longer one sooner than it would compile


class GraphValue:
    """A tensor of the graph. Its tile may be FP32 for a 16-bit `dtype`, and there is none if it is empty."""

    def __init__(self, dtype: DataType, shape: ir.Index, tile: ir.Tile | None) -> None:
        self.dtype, self.shape, self.tile = dtype, shape, tile

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)} in {self.tile and self.tile.dtype.name}"


class GraphNumber:
    """A number that is known only at run time. A float is given by its bits."""

    def __init__(self, value: Expr, is_float: bool = False) -> None:
        self.value, self.is_float = value, is_float

    def __repr__(self) -> str:
        return f"{'float' if self.is_float else 'int'}({self.value})"


class OperatorTemplate(NamedTuple):
    """The parameters are the operands, and then the results, that have elements. None is a result that is no tensor."""

    program: ir.Program
    results: list[GraphLayout | None]


def record(op: Any, args: Any, kwargs: dict[str, Any], examples: Sequence[Any], symbols: Symbols) -> OperatorTemplate:
    """Returns the program of a call. Torch's `examples` of its results have the last word on their dtypes and shapes.

    The operator sees the types of its operands alone, so the program serves every call whose arguments print alike.
    """
    numbers = (var for each in leaves((args, kwargs)) if isinstance(each, GraphNumber) for var in each.value.vars)
    recorder = recorder_for(str(op), symbols, [*numbers])
    with recording.activated(recorder), recorder.locator.at(NOWHERE):
        args, kwargs = mapped(_for_operator, (args, kwargs))
        kwargs = {key: HOST if key == "device" else each for key, each in kwargs.items() if key != "pin_memory"}
        layouts = [GraphLayout.of(each, symbols) if isinstance(each, torch.Tensor) else None for each in examples]
        is_empty = all(layout and layout.is_empty for layout in layouts)
        found: Any = layouts if is_empty else dispatch.call(op, str(op), args, kwargs)
        for layout, result in zip(layouts, found if isinstance(found, list | tuple) else [found], strict=True):
            if layout and not layout.is_empty:
                tile = _conformed(result, layout)
                recording.emit(ir.Store(_parameter(tile.dtype, as_exprs(tile.shape)).ref, ir.axes(tile.shape), tile))
        program = remove_dead_code(ir.Program(str(op), recorder.parameters, recorder.finished_body()))
    if recorder.size > MAX_NODES:
        value_error("it takes too many operations")
    return OperatorTemplate(program, layouts)


def recorder_for(name: str, symbols: Symbols, numbers: Sequence[Var] = ()) -> recording.Recorder:
    recorder = recording.Recorder(name, None)
    recorder.sizes, recorder.is_in_operator = symbols.sizes, True
    for var in (*symbols.variables, *numbers):
        recorder.scalars.declare(var)
    return recorder


def _parameter(dtype: DataType, shape: ir.Index) -> ir.Buffer:
    recording.current().parameters.append(buffer := ir.Buffer("operand", dtype, shape, is_external=True))
    return buffer


def _for_operator(argument: Any) -> Any:
    if isinstance(argument, GraphNumber):
        if not argument.is_float:
            return for_users(size_of(argument.value))
        return SymbolicFloat(tiles.bitcast(tiles.cast(tiles.position(argument.value, (1,)), INT64), FP64))
    if not isinstance(argument, GraphValue):
        return argument
    if argument.tile is None:
        return empty_tensor(shape_of(argument.shape), argument.dtype)
    buffer, shape = _parameter(argument.tile.dtype, argument.shape or (ONE,)), argument.tile.shape
    tile = recording.emit(ir.Load(buffer.dtype, shape, buffer.shape, buffer.ref, ir.axes(shape)))
    tensor = Tensor.of(tile, argument.dtype)
    tensor.declared.is_torchs = True
    return tensor if argument.shape else without_axes(tensor)


def _conformed(result: Tensor, layout: GraphLayout) -> ir.Tile:
    """Returns a result's tile, wholly valid, with the dtype and the extents that the graph gives it."""
    shape, tile = shape_of(layout.shape) or (1,), converted(result, layout.dtype).storage.read()
    if len(tile.shape) != len(shape) or not all(map(recording.agree, tile.shape, shape)):
        value_error(f"its result would have the shape {list(tile.shape)}, and torch's has {list(shape)}")
    for valid, extent in zip(tile.valid, shape, strict=True):  # the passes see that these hold, as a rule
        checks.require(is_zero(valid - extent), RuntimeError, "an operator left a part of its result undefined")
    return padding.declared(tiles.expand(tile, shape))
