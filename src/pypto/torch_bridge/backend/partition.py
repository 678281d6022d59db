"""Divides an ATen graph into programs, and the nodes that torch runs between them. The result is a graph again.

Nodes are recorded in order. One that is refused goes ahead of the open program if it needs nothing of it, and otherwise
ends that program. Views and factories belong to neither side. A program records those that it uses, and torch makes
those that it needs, so what the graph returns shares memory exactly as in eager mode.
"""

from __future__ import annotations

import functools
import logging
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from pypto.error import FeError, cause_of
from pypto.ir.expr import Expr, Var, as_expr
from pypto.ir.location import NOWHERE
from pypto.language.aten.internals import leaves, name_of
from pypto.runtime.results import evaluate
from pypto.tools.units import counted
from pypto.torch_bridge.backend import internals, kernels
from pypto.torch_bridge.backend.launching import ProgramCall
from pypto.torch_bridge.backend.recording import GraphRecorder, location_of
from pypto.torch_bridge.backend.symbols import Symbols
from pypto.torch_bridge.backend.templates import OperatorTemplate
from pypto.tracing.guards.guard import Guard

logger = logging.getLogger("pypto.compile")

_DEVICES = ("cpu", "npu", "cuda")
_BY_STRIDES = ("as_strided", "resize", "set", "_reshape_alias", "_neg_view", "_conj")
_LAPACK = ("linalg_", "_linalg_", "cholesky", "triangular_solve")


class Partition:
    """Builds `graph`, which takes the values of the symbols, and then the inputs of `module`."""

    def __init__(self, module: GraphModule, symbols: Symbols, name: str) -> None:
        self.graph, self.refusals, self.calls = Graph(), dict[Node, str](), list[ProgramCall]()
        self.guards: list[Guard] = []  # of the kernels that are part of its programs
        self._symbols, self._name = symbols, name
        self._sizes = self.graph.placeholder("sizes")
        self._outside: dict[Node, Any] = {}  # what stands for a node in `graph`
        self._repeatable: set[Node] = set()  # views and factories
        self._recorded: set[Node] = set()
        self._known: dict[str, OperatorTemplate] = {}
        self._open: GraphRecorder | None = None
        self._known_sizes = {x: size for x in module.graph.nodes if (size := self._size_read_by(x)) is not None}
        for node in module.graph.nodes:
            self._place(node)

    def _size_read_by(self, node: Node) -> Expr | None:
        """Returns what a node such as `sym_size` gives, if that is known without its tensor."""
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymInt) and _tensors_of(node):
            try:
                return as_expr(self._symbols.size(node.meta["val"]))
            except FeError:
                pass
        return None

    def _place(self, node: Node) -> None:
        if node in self._recorded or node in self._known_sizes:
            return
        if node.op == "call_function" and node.target is not operator.getitem and _tensors_of(node):
            if not (reason := _why_torch_runs(node) or self._record(node)):
                return
            self.refusals[node] = reason
        if node.op == "output" or (internals.is_operator(node.target) and internals.writes_an_operand(node.target)):
            self._close()
        self._outside[node] = self.graph.node_copy(node, self._in_torch)

    def _record(self, node: Node) -> str:
        """Adds a node to the open program. Returns why it cannot, or else an empty text."""
        device = _tensors_of(node)[0].device
        if self._open and self._open.device != device:
            self._close()
        if not self._open:
            name = f"{self._name}_{len(self.calls)}" if self.calls else self._name
            self._open = GraphRecorder(name, self._symbols, device, self._repeatable.__contains__, self._known)
        parts = [user for user in node.users if user.target is operator.getitem]
        parts += [user for part in parts for user in part.users if user.target is operator.getitem]
        if _is_repeatable(node):
            self._repeatable.update([node, *parts])
        try:
            self._fix_kernel_sizes(node)
            self._open.add(node, parts)
        except Exception as error:  # whatever the cause, torch can run the node
            self._repeatable.difference_update([node, *parts])
            return re.split(r"\n|\. [A-Z]", str(cause_of(error)))[0] or type(error).__name__
        self._recorded.update([node, *parts])
        return ""

    def _fix_kernel_sizes(self, node: Node) -> None:
        """Compiles a convolution for the sizes of its weight in this call. They are symbols if it is no parameter."""
        if node.target in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
            for size in map(self._symbols.size, internals.arguments_of(node)["weight"].meta["val"].shape):
                self._symbols.sizes.agree(size, self._symbols.sizes.hint(size), NOWHERE)

    def _in_torch(self, node: Node) -> Any:
        """Returns what stands for a node in `graph`. If the open program computes it, that ends here."""
        if node in self._outside:
            pass
        elif node in self._known_sizes:
            compute = functools.partial(_evaluate, self._known_sizes[node], self._symbols.variables)
            self._outside[node] = self._call(compute, self._sizes)
        elif node in self._repeatable:
            self._outside[node] = self.graph.node_copy(node, self._in_torch)
        elif node.target is torch.ops.aten.copy_.default:
            self._close()
            self._outside[node] = self._in_torch(node.all_input_nodes[0])
        else:
            self._close()
        return self._outside.get(node)

    def _is_needed(self, node: Node) -> bool:
        """Whether torch, or a later program, uses a node or a view of it."""
        users = (user for user in node.users if user not in self._known_sizes)
        return any(x not in self._recorded or (x in self._repeatable and self._is_needed(x)) for x in users)

    def _close(self) -> None:
        recorder, self._open = self._open, None
        if recorder and ((recorded := recorder.finish(self._is_needed)).outputs or recorded.inputs):
            self.calls.append(call := ProgramCall(recorded, self._symbols.variables, recorder.device))
            self.guards += (guard for each in recorder.guards.values() for guard in each)
            operands = [*(each.node for each in recorded.inputs), *recorded.numbers]
            results = self._call(call, self._sizes, *map(self._in_torch, operands))
            for number, each in enumerate(recorded.outputs):
                self._outside[each.node] = self.graph.call_function(operator.getitem, (results, number))

    def _call(self, function: Callable[..., Any], *args: Any) -> Node:
        vars(function).update(__name__="run", __module__=__name__)  # by which FX names it in its code
        return self.graph.call_function(function, args)

    def report(self) -> None:
        """Logs what torch runs, and why."""
        for node, reason in self.refusals.items():
            logger.info("torch runs `%s`, at %s: %s", node.target, location_of(node), reason)
        counts = counted(len(self.calls), "program"), counted(len(self.refusals), "node")
        logger.info("the %s graph has %s, and %s that torch runs", self._name, *counts)


def _evaluate(size: Expr, variables: Sequence[Var], values: Sequence[int]) -> int:
    return evaluate(size, dict(zip(variables, values, strict=True)))


def _tensors_of(node: Node) -> list[torch.Tensor]:
    """Returns examples of a node's results and operands."""
    examples = leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return [each for each in examples if isinstance(each, torch.Tensor)]


def _is_repeatable(node: Node) -> bool:
    is_factory = not any(isinstance(each.meta.get("val"), torch.Tensor) for each in node.all_input_nodes)
    return internals.is_operator(node.target) and (internals.is_view(node.target) or is_factory)


def _goes_by_strides(node: Node) -> bool:
    return internals.is_operator(node.target) and name_of(node.target).startswith(_BY_STRIDES)


def _has_gaps_that_are_read(node: Node) -> bool:
    """Whether a result may be part of a larger memory, which an operator such as `as_strided` looks at."""
    is_read = not _is_repeatable(node) and any(map(_goes_by_strides, _users_through_views(node)))
    results = (each for each in leaves(node.meta["val"]) if isinstance(each, torch.Tensor))
    return is_read and not all(map(internals.fills_its_memory, results))


def _users_through_views(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield user
        if user.target is operator.getitem or _is_repeatable(user):
            yield from _users_through_views(user)


def _why_torch_runs(node: Node) -> str:
    """Returns the reason not to record a node at all, or else an empty text."""
    op: Any = node.target
    tensors, name = _tensors_of(node), name_of(op) if internals.is_operator(op) else ""
    if len({each.device for each in tensors}) > 1 or tensors[0].device.type not in _DEVICES:
        return "its tensors are not all on one CPU, NPU or GPU"
    if any(map(internals.depends_on_data, tensors)):
        return "a size depends on data"
    if any("val" not in each.meta for each in node.all_input_nodes):
        return "torch gives no type for an operand"
    if any(each.is_complex() for each in tensors):
        return "it works on complex numbers"
    if kernels.is_kernel(node):
        return ""
    if not name or op.namespace not in ("aten", "prims"):
        return "it is no ATen operator"
    if not any(isinstance(each, torch.Tensor) for each in leaves(node.meta.get("val"))):
        return "its result is no tensor"
    # Attention has the tag, and draws only for dropout.
    if torch.Tag.nondeterministic_seeded in op.tags and internals.arguments_of(node).get("dropout_p", 1):
        return "it draws from torch's generator, as in eager mode"
    if _goes_by_strides(node) or _has_gaps_that_are_read(node) or (internals.writes_an_operand(op) and name != "copy_"):
        return "it works on the memory, not on the values"
    is_lapacks = name.startswith(_LAPACK) and name not in ("linalg_vector_norm", "linalg_cross")
    return "LAPACK is quicker" if is_lapacks else ""
