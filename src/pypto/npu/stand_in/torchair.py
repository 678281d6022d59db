"""What `import torchair` gives where the real package is absent, and the `npugraph_ex` backend of `torch.compile`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch


@dataclass
class CompilerConfig:
    """Ascend's graph compiler is tuned with this. Nothing in it changes a result."""

    mode: str = "max-autotune"


def run_as_traced(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    """A backend that runs Dynamo's graph as it is.

    Capturing further would lose kernels: a wrapper that skips its launch for fake tensors must be called with real
    ones.
    """
    return graph.forward


def get_npu_backend(*, compiler_config: CompilerConfig | None = None) -> Callable[..., Any]:
    return run_as_traced


def populate(torchair: ModuleType) -> None:
    configs, compiler_config = ModuleType("torchair.configs"), ModuleType("torchair.configs.compiler_config")
    vars(compiler_config).update(CompilerConfig=CompilerConfig)
    vars(configs).update(compiler_config=compiler_config, __path__=[])
    vars(torchair).update(configs=configs, CompilerConfig=CompilerConfig, get_npu_backend=get_npu_backend)
    sys.modules.update({module.__name__: module for module in (configs, compiler_config)})
