"""Records nodes of an ATen graph as one program. Each node's metadata has the last word on its dtype and shape."""

from __future__ import annotations

import dataclasses
import operator
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from pypto.error import FeError, value_error
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP64, INT64, UINT8
from pypto.ir.expr import Var, as_expr, is_zero
from pypto.ir.extents import shape_of
from pypto.ir.frozen import FrozenProgram
from pypto.ir.location import NOWHERE, Location
from pypto.ir.traverse import read_in, written_in
from pypto.language import checks, padding, recording, tiles
from pypto.language.aten import dispatch
from pypto.language.locations import is_ours
from pypto.language.scalars.floats import SymbolicFloat
from pypto.language.scalars.integers import SymbolicScalar, for_users
from pypto.language.tensor.tensor import Tensor, empty_tensor, rounded
from pypto.language.torch_spellings.factories import without_axes
from pypto.language.torch_spellings.promotion import converted
from pypto.passes.dead_code import remove_dead_code
from pypto.runtime.routing import HOST
from pypto.torch_bridge.backend import kernels
from pypto.torch_bridge.backend.layouts import GraphLayout
from pypto.torch_bridge.backend.symbols import Symbols
from pypto.tracing.guards.assumptions import Guards

MAX_NODES_OF_ONE = 4000  # of the IR, for one operator. Torch runs a longer one sooner than it would compile

_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')


class GraphTensor(NamedTuple):
    node: Node
    layout: GraphLayout
    buffer: ir.Buffer


class GraphProgram(NamedTuple):
    """A program. Its parameters are its inputs and then its outputs, and its last scalars are its `numbers`."""

    program: ir.Program
    inputs: list[GraphTensor]
    outputs: list[GraphTensor]
    numbers: list[Node]


class GraphRecorder:
    """Collects one program. `is_repeatable` says which nodes of earlier ones it records again, as it does views."""

    def __init__(
        self, name: str, symbols: Symbols, device: torch.device, is_repeatable: Callable[[Node], bool]
    ) -> None:
        self.device, self._symbols, self._is_repeatable = device, symbols, is_repeatable
        self._recorder = recorder = recording.Recorder(name, None)
        recorder.sizes, recorder.is_in_operator = symbols.sizes, True
        for var in symbols.variables:
            recorder.scalars.declare(var)
        self._values: dict[Node, Any] = {}
        self._inputs: dict[Node, GraphTensor] = {}
        self._numbers: dict[Node, Var] = {}
        self.results: dict[Node, GraphTensor] = {}  # each is stored, until `finish` finds that nothing needs it
        self.guards: dict[Node, Guards] = {}  # of the kernels that are part of the program

    def add(self, node: Node, parts: Collection[Node] = ()) -> None:
        """Records a node, and the `parts` that pick items from its results. If that raises, nothing is left of it."""
        with self._attempt(), self._recorder.locator.at(location_of(node)):
            start = self._recorder.size
            if node.target is torch.ops.aten.copy_.default:
                self._write_input(node)
            else:
                self._values[node] = self._computed(node)
            for each in parts:
                self._values[each] = self._computed(each)
            for each in (each for each in (node, *parts) if each in self._values and not self._is_repeatable(node)):
                self._store(each)
            if self._recorder.size - start > MAX_NODES_OF_ONE and not kernels.is_kernel(node):
                value_error("it takes too many operations")

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        recorder, sizes = self._recorder, self._symbols.sizes
        tables: list[dict[Any, Any]] = [self._values, self._inputs, self._numbers, self.results, sizes.conditions]
        lengths, count = [*map(len, tables)], len(recorder.top.nodes)
        equalities, outer = (sizes.equalities, sizes.has_new_equality), recording.activate(recorder)
        try:
            yield
        except Exception:
            for table, length in zip(tables, lengths, strict=True):
                while len(table) > length:
                    table.popitem()
            recorder.region, (sizes.equalities, sizes.has_new_equality) = recorder.top, equalities
            del recorder.top.nodes[count:]
            raise
        finally:
            recording.activate(outer)

    def _computed(self, node: Node) -> Any:
        op: Any = node.target
        args, kwargs = self._values_in((node.args, node.kwargs))
        if op is operator.getitem:
            result = args[0][args[1]]
        elif kernels.is_kernel(node):
            outputs, self.guards[node] = kernels.inline(kwargs)
            result = [None, *(Tensor.of(each, each.dtype) for each in outputs)]
        else:
            kwargs = {key: HOST if key == "device" else each for key, each in kwargs.items() if key != "pin_memory"}
            result = dispatch.call(op, str(op), args, kwargs)
        example = node.meta.get("val")
        return self._conformed(result, example) if isinstance(example, torch.Tensor) else result

    def _conformed(self, result: Tensor, example: torch.Tensor) -> Tensor:
        """Returns the result as a plain value, with the dtype and the extents that the graph gives it."""
        layout = GraphLayout.of(example, self._symbols)
        if layout.is_empty:
            return _empty(layout)
        shape, tile = shape_of(layout.shape) or (1,), converted(result, layout.dtype).storage.read()
        if len(tile.shape) != len(shape) or not all(map(recording.agree, tile.shape, shape)):
            value_error(f"its result would have the shape {list(tile.shape)}, and torch's has {list(shape)}")
        for valid, extent in zip(tile.valid, shape, strict=True):  # the passes see that these hold, as a rule
            checks.require(is_zero(valid - extent), RuntimeError, "an operator left a part of its result undefined")
        return _tensor(padding.declared(tiles.expand(tile, shape)), layout)

    def _values_in(self, arguments: Any) -> Any:
        return map_arg(arguments, self._value)

    def _value(self, node: Node) -> Any:
        """Returns what a node gives. One that this program does not compute becomes an argument."""
        if node not in self._values:
            self._values[node] = self._computed(node) if self._is_repeatable(node) else self._argument(node)
        return self._values[node]

    def _argument(self, node: Node) -> Any:
        example = node.meta["val"]
        if isinstance(example, torch.Tensor):
            layout = GraphLayout.of(example, self._symbols)
            buffer = layout.buffer(f"input{len(self._inputs)}")
            self._inputs[node] = GraphTensor(node, layout, buffer)
            return _empty(layout) if layout.is_empty else _tensor(layout.load(buffer), layout)
        if not isinstance(example, torch.SymInt | torch.SymFloat):
            return example if isinstance(example, int | float) else value_error(f"it takes a {type(example).__name__}")
        try:
            return for_users(self._symbols.size(example)) if isinstance(example, torch.SymInt) else self._number(node)
        except FeError:
            return self._number(node)

    def _number(self, node: Node) -> SymbolicScalar | SymbolicFloat:
        """Returns a number that the graph's Python computes at each call. A float is passed as its bits."""
        var = self._numbers[node] = Var(f"number{len(self._numbers)}")
        with self._recorder.inside(self._recorder.top):
            self._recorder.scalars.declare(var)
        if isinstance(node.meta["val"], torch.SymInt):
            return SymbolicScalar.of(var.expr)
        return SymbolicFloat(tiles.bitcast(tiles.cast(tiles.position(var.expr, (1,)), INT64), FP64))

    def _store(self, node: Node) -> None:
        if not isinstance(example := node.meta.get("val"), torch.Tensor):  # a tuple, or a gradient that is not wanted
            return
        layout = GraphLayout.of(example, self._symbols)
        if layout.order is None or self._symbols.size(example.storage_offset()):
            value_error("its result has gaps in memory")
        self.results[node] = result = GraphTensor(node, layout, layout.buffer("output"))
        if not layout.is_empty:
            layout.store(result.buffer, rounded(self._values[node]))

    def _write_input(self, node: Node) -> None:
        """Records the `copy_` with which a graph ends, for each input that the model changes."""
        target, source = self._values_in(node.args[:2])
        _, layout, buffer = self._inputs[node.all_input_nodes[0]]
        if not layout.is_empty:
            tile = rounded(target)
            layout.store(buffer, tiles.expand(rounded(converted(source, layout.dtype)), tile.shape))

    def finish(self, is_needed: Callable[[Node], bool]) -> GraphProgram:
        outputs = [each for each in self.results.values() if is_needed(each.node)]
        unneeded = {each.buffer for each in self.results.values()} - {each.buffer for each in outputs}
        top = self._recorder.top
        top.nodes = [x for x in top.nodes if not (isinstance(x, ir.Store) and x.ref.buffer in unneeded)]
        with self._attempt():
            program = remove_dead_code(self._recorder.finish())
        used = read_in(program.body) | written_in(program.body)
        inputs = [each for each in self._inputs.values() if each.buffer in used]
        program = dataclasses.replace(program, parameters=[each.buffer for each in (*inputs, *outputs)])
        if frozen := tuple(number for number, each in enumerate(inputs) if "is_frozen" in each.node.meta):
            kept = _room_for_packing([inputs[number].buffer for number in frozen])
            program = FrozenProgram(program.name, [*program.parameters, kept], program.body, frozen=frozen)
        in_shapes = {axis.var for axis in program.dynamic_axes}
        scalars = (*(var for var in self._symbols.variables if var not in in_shapes), *self._numbers.values())
        return GraphProgram(dataclasses.replace(program, scalars=scalars), inputs, outputs, [*self._numbers])


def _room_for_packing(weights: Collection[ir.Buffer]) -> ir.Buffer:
    """Returns ample room for the weights as a matmul wants them. Pages that are never written take no memory."""
    size = sum(3 * each.bytes.const + (64 << 10) for each in weights)
    return ir.Buffer("kept", UINT8, (as_expr(size),), is_external=True)


def _tensor(tile: ir.Tile, layout: GraphLayout) -> Tensor:
    tensor = Tensor.of(tile, layout.dtype)
    tensor.declared.is_torchs = True
    return tensor if layout.shape else without_axes(tensor)


def _empty(layout: GraphLayout) -> Tensor:
    return empty_tensor(shape_of(layout.shape), layout.dtype)


def location_of(node: Node) -> Location:
    """Returns the lines of the model that a node came from."""
    where = None
    for file, line, function in _FRAME.findall(node.meta.get("stack_trace") or ""):
        if not is_ours(file):
            where = Location(file, int(line), function, where)
    return where or NOWHERE
