"""Freezing: a graph computes with a snapshot of the weights, and what follows from them alone is computed once."""

from __future__ import annotations

import array
import operator
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from pypto import forks
from pypto.language.aten.internals import leaves
from pypto.runtime import torch_internals
from pypto.torch_bridge.backend import internals
from pypto.torch_bridge.backend.graphs import CompiledGraph

_SMALL_BYTES = 1 << 20  # a constant up to this size is kept even if it is larger than what it is made from


class FrozenModel(NamedTuple):
    """One instance of the model: the constants made of its weights, and its code. It goes when one of those does."""

    constants: list[torch.Tensor]
    graph: CompiledGraph
    watches: list[weakref.ref[torch.Tensor]]


class FrozenGraph:
    """An inference graph. Dynamo may use it for another instance of the model, which gets a snapshot of its own."""

    def __init__(self, module: GraphModule, weights: Sequence[weakref.ref[torch.Tensor]]) -> None:
        self._module, self._weights, self._freezing = module, weights, forks.Lock()
        self._places: list[int] = []
        self._models: dict[bytes, FrozenModel] = {}  # by the ids of their weights

    def __call__(self, inputs: list[Any]) -> Any:
        if not (model := self._models.get(self._key(inputs))):
            with self._freezing:
                model = self._freeze(inputs)
        return model.graph(inputs + model.constants)

    def _key(self, inputs: Sequence[Any]) -> bytes:
        return array.array("Q", map(id, map(inputs.__getitem__, self._places))).tobytes()

    def _freeze(self, inputs: Sequence[Any]) -> FrozenModel:
        if not hasattr(self, "_rest"):
            known = {id(each()) for each in self._weights if each() is not None}
            self._split([number for number, each in enumerate(inputs) if id(each) in known])
        weights, key, models = [inputs[number] for number in self._places], self._key(inputs), self._models
        with torch.no_grad(), torch_internals.without_autocast():
            constants = [each.clone() for each in self._fold(*weights)]
        watches = [weakref.ref(each, lambda _: models.pop(key, None)) for each in weights]
        return models.setdefault(key, FrozenModel(constants, CompiledGraph(self._rest), watches))

    def _split(self, places: Sequence[int]) -> None:
        """Makes the graph that computes the constants from the weights, and the one that takes them as last inputs."""
        nodes = list(self._module.graph.nodes)
        # What the graph returns or writes must be the caller's own tensor, or a new one.
        exposed = {_base(each) for each in nodes[-1].all_input_nodes}
        exposed |= {_base(x) for each in nodes if _has_effects(each) for x in each.all_input_nodes[:1]}
        self._places = [number for number in places if nodes[number] not in exposed and _is_static(nodes[number])]
        known = dict.fromkeys(nodes[number] for number in self._places)  # before the inputs are, as a range is too
        constant = dict(known)  # of those, what follows from a weight. The program makes the others where it uses them
        for node in nodes:
            if node not in exposed and _can_fold(node) and all(each in known for each in node.all_input_nodes):
                known[node] = None
                if any(each in constant for each in node.all_input_nodes):
                    constant[node] = None
        rest = _needed([node for node in nodes if node not in known], known, constant)
        kept = [node for node in constant if node not in rest and any(user in rest for user in node.users)]
        self._fold = self._extracted([*known][: len(self._places)], [*known][len(self._places) :], kept)
        self._fold.graph.eliminate_dead_code()
        self._fold.recompile()
        inputs = self._module.graph.find_nodes(op="placeholder")
        body = [node for node in nodes[:-1] if node in rest and node.op != "placeholder"]
        self._rest = self._extracted([*inputs, *kept], body, nodes[-1].args[0])
        for node in self._rest.graph.find_nodes(op="placeholder")[len(inputs) :]:
            if (example := node.meta["val"]).is_cpu and example.numel():
                node.meta["is_frozen"] = True

    def _extracted(self, inputs: Sequence[Node], body: Sequence[Node], outputs: Any) -> GraphModule:
        graph, copies = Graph(), dict[Node, Node]()
        for number, node in enumerate(inputs):
            copies[node] = graph.placeholder(f"input{number}")
            copies[node].meta = {**node.meta}
        for node in body:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(torch.fx.map_arg(outputs, copies.__getitem__))
        return GraphModule(self._module, graph)


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return internals.is_operator(node.target) and internals.is_view(node.target)


def _base(node: Node) -> Node:
    return _base(node.all_input_nodes[0]) if _is_view(node) else node


def _has_effects(node: Node) -> bool:
    return internals.is_operator(node.target) and internals.writes_an_operand(node.target)


def _is_static(node: Node) -> bool:
    examples = leaves(node.meta.get("val"))
    is_plain = all(isinstance(each, torch.Tensor) and each.layout is torch.strided for each in examples)
    return is_plain and all(isinstance(size, int) for each in examples for size in each.shape)


def _bytes(node: Node) -> int:
    return sum(each.numel() * each.element_size() for each in leaves(node.meta["val"]))


def _can_fold(node: Node) -> bool:
    """Whether a node of constants is computed once. Weights that expand, as quantised ones do, stay as they are."""
    op: Any = node.target
    if node.op != "call_function" or not all(map(_is_static, [node, *node.all_input_nodes])):
        return False
    if op is operator.getitem or _is_view(node):
        return True
    is_pure = internals.is_operator(op) and op.namespace == "aten" and not _has_effects(node)
    is_small = _bytes(node) <= max(_SMALL_BYTES, sum(_bytes(_base(each)) for each in node.all_input_nodes))
    return is_pure and torch.Tag.nondeterministic_seeded not in op.tags and is_small


def _needed(nodes: Sequence[Node], known: Collection[Node], constant: Collection[Node]) -> set[Node]:
    """Returns `nodes` and the known nodes that they use but that are not kept: ranges, and views, which are free."""
    found, work = {x for x in nodes if x.op != "placeholder"}, list(nodes)
    while work:
        used = (x for x in work.pop().all_input_nodes if x in known and x not in found)
        found.update(made := [x for x in used if x not in constant or _is_view(x)])
        work += made
    return found
