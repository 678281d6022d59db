"""The private interfaces of Dynamo, AOTAutograd and torch's symbolic sizes, under plain names."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition  # type: ignore[import-untyped]
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.nn.attention import SDPBackend, sdpa_kernel

from pypto.ir.expr import HIGHEST, LOWEST
from pypto.torch_bridge.backend.decompositions import DECOMPOSITIONS

Compiler = Callable[[torch.fx.GraphModule], Callable[[list[Any]], Any]]


def with_aot_autograd(
    module: torch.fx.GraphModule, inputs: Sequence[Any], for_training: Compiler, for_inference: Compiler
) -> Callable[..., Any]:
    """Returns Dynamo's graph compiled. A compiled graph takes a list of its inputs, which it may empty."""

    def boxed(compiler: Compiler) -> Callable[..., Any]:
        def compile(graph: torch.fx.GraphModule, _: object) -> Any:
            compiled = compiler(graph)
            vars(compiled)["_boxed_call"] = True
            return compiled

        return compile

    backend = aot_autograd(
        fw_compiler=boxed(for_training),
        inference_compiler=boxed(for_inference),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )
    # Attention on a GPU is taken as matmuls and a softmax, which the passes fuse, and not as one of torch's kernels.
    is_on_gpu = any(isinstance(each, torch.Tensor) and each.device.type == "cuda" for each in inputs)
    with sdpa_kernel(SDPBackend.MATH) if is_on_gpu else contextlib.nullcontext():
        return backend(module, inputs)


def weights_among(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> list[weakref.ref[torch.Tensor]]:
    """Returns the inputs of Dynamo's graph that are parameters, or buffers of a module."""
    sources = (repr(node.meta["grapharg"].source) for node in module.graph.find_nodes(op="placeholder"))
    pairs = zip(inputs, sources, strict=True)
    return [weakref.ref(x) for x, source in pairs if isinstance(x, torch.nn.Parameter) or "'_buffers'" in source]


def is_operator(target: object) -> bool:
    """Whether a node's target is one overload of an operator, and not a Python function or a higher-order operator."""
    return isinstance(target, torch._ops.OpOverload)


def functionalised_operator(node: torch.fx.Node) -> object:
    """Returns the operator, if the node runs one that writes its arguments on copies of them. It gives those copies."""
    return node.args[0] if node.target is torch.ops.higher_order.auto_functionalized_v2 else None


def written_tensors(arguments: Mapping[str, Any], name: str) -> list[Any] | None:
    """Returns the list that such a node passes as `name`, unless it holds views, or a tensor twice."""
    bases: list[Any] = arguments["_all_bases"]
    places = {key: each for key, each in arguments.items() if key.startswith(f"_{name}_") and "_alias" not in key}
    whole = {f"_{name}_{number}_base_index": number for number in range(len(bases))}
    return bases if places == {f"_{name}_length": len(bases), **whole} else None


def is_view(op: Any) -> bool:
    return bool(op.is_view)


def writes_an_operand(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def arguments_of(node: Any) -> dict[str, Any]:
    """Returns a node's arguments by their names in the operator's schema, with the defaults."""
    parameters = node.target._schema.arguments
    defaults = {each.name: each.default_value for each in parameters if each.has_default_value()}
    return {**defaults, **{x.name: value for x, value in zip(parameters, node.args, strict=False)}, **node.kwargs}


def fills_its_memory(example: torch.Tensor) -> bool:
    """Whether an example is known to have every element of its storage."""
    return bool(statically_known_true(example.untyped_storage().nbytes() == example.numel() * example.element_size()))


def expression_of(number: Any) -> Any:
    """Returns a symbolic number as one of SymPy's expressions."""
    return number.node.expr


def depends_on_data(value: Any) -> bool:
    """Whether a number, or a size of a tensor, is known only once some tensor has been computed."""
    return bool(free_unbacked_symbols(value))


def range_of(symbol: Any) -> tuple[int, int]:
    """Returns the values that Dynamo's guards allow a symbolic int. The least for a size is usually 2."""
    bounds = symbol.node.shape_env.var_to_range[expression_of(symbol)]
    return int(max(bounds.lower, LOWEST)), int(min(bounds.upper, HIGHEST))
