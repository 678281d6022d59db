"""One ATen graph, compiled at its first call, when the values of its symbols are known."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from pypto import forks
from pypto.runtime import torch_internals
from pypto.runtime.kernel import CompileClock
from pypto.torch_bridge.backend.partition import Partition
from pypto.torch_bridge.backend.symbols import Symbols, symbols_of
from pypto.tracing.guards.guard import Guards
from pypto.tracing.guards.sizes import SizeConditions


class GraphVariant(NamedTuple):
    """The graph's code, and what it assumes beyond Dynamo's guards: of the sizes, and of what its kernels read."""

    sizes: SizeConditions
    guards: Guards | None
    run: Callable[..., Any]


class CompiledGraph:
    def __init__(self, module: GraphModule) -> None:
        self._module, self._variants, self._compiling = module, list[GraphVariant](), forks.Lock()
        inputs = module.graph.find_nodes(op="placeholder")
        self._name = "backward" if any(node.name.startswith("tangents") for node in inputs) else "forward"
        self._symbols = symbols_of([node.meta.get("val") for node in inputs])
        for node in module.graph.find_nodes(op="get_attr"):
            if isinstance(constant := operator.attrgetter(node.target)(module), torch.Tensor):
                node.meta["val"] = constant

    def __call__(self, inputs: list[Any]) -> Any:
        values = [each.read(inputs[each.input]) for each in self._symbols]
        for sizes, guards, run in self._variants:
            if (not sizes.conditions or sizes.hold([[value] for value in values])) and (not guards or guards.hold()):
                return run(values, *inputs)
        with self._compiling:
            self._variants.append(variant := self._compile(values))
        return variant.run(values, *inputs)

    def _compile(self, values: Sequence[int]) -> GraphVariant:
        began, symbols = time.perf_counter(), Symbols(self._symbols, values)
        with torch_internals.without_autocast(), torch.no_grad():  # the graph has its casts already
            partition = Partition(self._module, symbols, self._name)
            while symbols.sizes.has_new_equality:
                symbols.begin()
                partition = Partition(self._module, symbols, self._name)
        partition.report()
        run = GraphModule(self._module, partition.graph).forward
        CompileClock.seconds += time.perf_counter() - began
        guards = Guards(partition.guards) if partition.guards else None
        return GraphVariant(SizeConditions.of(symbols.sizes), guards, run)
