"""The backend of `torch.compile(model, backend="openpto")`.

Dynamo has made the guards, and AOTAutograd turns its graph into functional ATen graphs, forward and backward. Each is
compiled at its first call (`graphs.py`): its nodes are recorded through the table that kernels use (`recording.py`),
and those that are refused stay with torch, between the programs (`partition.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from pypto.error import runtime_error, value_error
from pypto.torch_bridge.backend import freezing, internals
from pypto.torch_bridge.backend.graphs import CompiledGraph


def compile_graph(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph of Dynamo's. The one option is `freeze`. Torch's `mode` changes nothing."""
    if (options := dict(options or {})).keys() - {"freeze"} or not isinstance(options.get("freeze", False), bool):
        value_error(
            f'the options of the backend "openpto" are {{"freeze": True}} or {{"freeze": False}}, not {options}'
        )
    if not options.get("freeze"):
        return internals.with_aot_autograd(module, inputs, CompiledGraph, CompiledGraph)
    weights = internals.weights_among(module, inputs)
    return internals.with_aot_autograd(module, inputs, _refuse_training, lambda x: freezing.FrozenGraph(x, weights))


def _refuse_training(_: torch.fx.GraphModule) -> NoReturn:
    runtime_error(
        'the option "freeze" is for inference, and this call wants a gradient. Call the model under torch.no_grad(), '
        "or compile it without that option"
    )
