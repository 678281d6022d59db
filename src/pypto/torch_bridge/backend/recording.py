"""Records nodes of an ATen graph as one program."""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from pypto.error import FeError, value_error
from pypto.ir import nodes as ir
from pypto.ir.dtype import UINT8
from pypto.ir.expr import ZERO, Var, as_expr
from pypto.ir.frozen import FrozenProgram
from pypto.ir.location import NOWHERE, Location
from pypto.ir.traverse import read_in, written_in
from pypto.language import recording, tiles
from pypto.language.aten.internals import leaves
from pypto.language.locations import is_ours
from pypto.passes.dead_code import remove_dead_code
from pypto.torch_bridge.backend import kernels, templates
from pypto.torch_bridge.backend.layouts import GraphLayout
from pypto.torch_bridge.backend.splicing import splice
from pypto.torch_bridge.backend.symbols import Symbols
from pypto.torch_bridge.backend.templates import GraphNumber, GraphValue, OperatorTemplate
from pypto.tracing.guards.guard import Guards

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
        self,
        name: str,
        symbols: Symbols,
        device: torch.device,
        is_repeatable: Callable[[Node], bool],
        known: dict[str, OperatorTemplate],
    ) -> None:
        self.device, self._symbols, self._is_repeatable, self._templates = device, symbols, is_repeatable, known
        self._recorder = templates.recorder_for(name, symbols)
        self._values: dict[Node, Any] = {}
        self._inputs: dict[Node, GraphTensor] = {}
        self._numbers: dict[Node, Var] = {}
        self.results: dict[Node, GraphTensor] = {}  # each is stored, until `finish` finds that nothing needs it
        self.guards: dict[Node, Guards] = {}  # of the kernels that are part of the program

    def add(self, node: Node, parts: Collection[Node] = ()) -> None:
        """Records a node, and the `parts` that pick items from its results. If that raises, nothing is left of it."""
        with self._attempt(), self._recorder.locator.at(location_of(node)):
            if node.target is torch.ops.aten.copy_.default:
                self._write_input(node)
            else:
                self._values[node] = self._computed(node)
            for each in parts:
                self._values[each] = self._computed(each)
            for each in (each for each in (node, *parts) if each in self._values and not self._is_repeatable(node)):
                self._store(each)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        recorder, sizes = self._recorder, self._symbols.sizes
        tables: list[dict[Any, Any]] = [self._values, self._inputs, self._numbers, self.results, sizes.conditions]
        lengths, count = [*map(len, tables)], len(recorder.top.nodes)
        equalities = sizes.equalities, sizes.has_new_equality
        try:
            with recording.activated(recorder):
                yield
        except Exception:
            for table, length in zip(tables, lengths, strict=True):
                while len(table) > length:
                    table.popitem()
            sizes.equalities, sizes.has_new_equality = equalities
            del recorder.top.nodes[count:]
            raise

    def _computed(self, node: Node) -> Any:
        (args, kwargs), example = self._values_in((node.args, node.kwargs)), node.meta.get("val")
        if node.target is operator.getitem:
            return args[0][args[1]]
        if kernels.is_kernel(node):
            outputs, self.guards[node] = kernels.inline(kwargs)
            return [None, *outputs]
        if not isinstance(example, list | tuple):
            return self._applied(node.target, node, args, kwargs, [example])[0]
        used = {user.args[1] for user in node.users if user.target is operator.getitem and user.users}
        return self._applied(node.target, node, args, kwargs, [x if n in used else None for n, x in enumerate(example)])

    def _applied(self, op: Any, node: Node, args: Any, kwargs: Any, examples: Any) -> list[GraphValue | None]:
        if (key := repr((op, args, kwargs, [each is None for each in examples]))) not in self._templates:
            self._templates[key] = templates.record(op, args, kwargs, examples, self._symbols)
        program, layouts = self._templates[key]
        operands = [each.tile for each in leaves((args, kwargs)) if isinstance(each, GraphValue) and each.tile]
        held = splice(program, dict(zip(program.parameters, operands, strict=False)), {}, location_of(node))
        found = iter(held[len(operands) :])
        return [x and GraphValue(x.dtype, x.shape, None if x.is_empty else next(found)) for x in layouts]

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
            return GraphValue(layout.dtype, layout.shape, None if layout.is_empty else layout.load(buffer))
        if not isinstance(example, torch.SymInt | torch.SymFloat):
            return example if isinstance(example, int | float) else value_error(f"it takes a {type(example).__name__}")
        with suppress(FeError):
            if isinstance(example, torch.SymInt):
                return GraphNumber(as_expr(self._symbols.size(example)))
        var = self._numbers[node] = Var(f"number_{node.name}")  # which the graph's Python computes at each call
        self._recorder.scalars.declare(var)
        return GraphNumber(var.expr, isinstance(example, torch.SymFloat))

    def _store(self, node: Node) -> None:
        if not isinstance(value := self._values[node], GraphValue):  # a tuple, or a result that is not wanted
            return
        layout = GraphLayout.of(node.meta["val"], self._symbols)
        if layout.order is None and ZERO in layout.strides:
            value_error("its result overlaps itself")
        self.results[node] = result = GraphTensor(node, layout, layout.buffer("output"))
        if value.tile:
            layout.store(result.buffer, tiles.cast(value.tile, layout.dtype))

    def _write_input(self, node: Node) -> None:
        """Records the `copy_` with which a graph ends, for each input that the model changes."""
        operands, target = self._values_in(node.args[:2]), node.all_input_nodes[0]
        _, layout, buffer = self._inputs[target]
        (copy,) = self._applied(torch.ops.aten.copy.default, node, operands, {}, [target.meta["val"]])
        if copy and copy.tile:
            layout.store(buffer, tiles.cast(copy.tile, layout.dtype))

    def finish(self, is_needed: Callable[[Node], bool]) -> GraphProgram:
        outputs = [each for each in self.results.values() if is_needed(each.node)]
        unneeded = {each.buffer for each in self.results.values()} - {each.buffer for each in outputs}
        top = self._recorder.top
        top.nodes = [x for x in top.nodes if not (isinstance(x, ir.Store) and x.ref.buffer in unneeded)]
        program = remove_dead_code(self._recorder.program_of(top.nodes))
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


def location_of(node: Node) -> Location:
    """Returns the lines of the model that a node came from."""
    return _parsed(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=1024)
def _parsed(stack: str) -> Location:
    where = None
    for file, line, function in _FRAME.findall(stack):
        if not is_ours(file):
            where = Location(file, int(line), function, where)
    return where or NOWHERE
