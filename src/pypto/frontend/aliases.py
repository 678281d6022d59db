"""Has `torch.compile` compile again when the inputs that a kernel takes come to share memory in another way.

Torch assumes that the inputs of a graph lie as they did when it was traced, and has no guard for that. This is all
that we use of Dynamo's guards. It is imported only while Dynamo traces.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo import guards, symbolic_convert

from pypto.error import value_error
from pypto.frontend import tracers
from pypto.frontend.torch_tensors import overlap
from pypto.runtime.kernel import Kernel


def guard_overlaps(kernel: Kernel, tensors: Sequence[torch.Tensor]) -> None:
    """Guards how each input of the graph that the call writes lies against the other inputs that it takes."""
    if (translator := getattr(symbolic_convert.tls, "current_tx", None)) is None:
        return
    inputs = [each for each in translator.output.tracked_fakes if tracers.is_plain_fake(each.fake)]
    found = [[each for each in inputs if tracers.share_storage(each.fake, tracers.unwrapped(x))] for x in tensors]
    taken = {id(each): each for each in itertools.chain(*found)}
    written = {id(each) for each in itertools.chain(*itertools.compress(found, kernel.signature.written))}
    for a, b in itertools.combinations(taken.values(), 2):
        if id(a) in written or id(b) in written:
            _guard_distance(kernel, a, b)


def _distance(a: torch.Tensor, b: torch.Tensor) -> int | None:
    """In bytes, if they overlap."""
    return b.data_ptr() - a.data_ptr() if overlap(a, b) else None


def _guard_distance(kernel: Kernel, a: Any, b: Any) -> None:
    def same_overlap(builder: Any, guard: Any) -> None:
        first, second = builder.get(a.source), builder.get(b.source)
        if (distance := _distance(first, second)) is not None and not tracers.share_storage(first, second):
            value_error(
                f"`{a.source.name}` and `{b.source.name}` overlap and are no views of one tensor, so torch.compile "
                f"would hide the writes of `{kernel.program.name}` to one from the other. Pass a clone"
            )
        code = [f"___distance({builder.arg_ref(a.source.name)}, {builder.arg_ref(b.source.name)}) == {distance}"]
        builder.add_python_lambda_leaf_guard_to_root(code, code, closure_vars={"___distance": _distance})

    guards.install_guard(a.source.make_guard(same_overlap))
