"""Dynamo's private interfaces: its guards, and the values that it traces with. Imported only while it captures a graph.

Torch assumes that the inputs of a graph lie in memory as they did when it was captured, and has no guard for that.
`guard_overlaps` has it compile again when those that a kernel takes come to share memory in another way.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import guards, symbolic_convert
from torch._dynamo.comptime import comptime
from torch._dynamo.source import GlobalStateSource

from pypto.error import value_error
from pypto.runtime import torch_internals
from pypto.runtime.torch_tensors import overlap

# `while_tracing(f)` has Dynamo call `f(context)` as it comes to that line, and adds nothing to the graph.
while_tracing: Callable[[Callable[[Any], None]], None] = comptime


def traced_values(context: Any, name: str) -> list[Any]:
    """Returns the items of a tuple in the frame that Dynamo is tracing: fake tensors, symbols and constants."""
    items = context.get_local(name).as_proxy()
    return [each.node.meta["example_value"] if isinstance(each, torch.fx.Proxy) else each for each in items]


def guard(holds: Callable[[], bool], what: str) -> None:
    """Has Dynamo compile the graph again once `holds` fails. `what` is for its logs."""

    def build(builder: Any, _: object) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [what], None)

    guards.install_guard(GlobalStateSource().make_guard(build))


def guard_overlaps(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    """Guards how the graph's inputs that a launch writes lie against the others that it takes."""
    if (translator := getattr(symbolic_convert.tls, "current_tx", None)) is None:
        return
    fakes = [each for each in translator.output.tracked_fakes if torch_internals.is_plain_fake(each.fake)]
    written, read = (
        [each.source for each in fakes if any(torch_internals.share_storage(each.fake, x) for x in tensors)]
        for tensors in (outputs, inputs)
    )
    if written and len(sources := list(dict.fromkeys([*written, *read]))) > 1:
        guards.install_guard(sources[0].make_guard(functools.partial(_same_overlaps, sources, len(set(written)))))


def _overlaps(written: int, *tensors: torch.Tensor) -> list[tuple[int, ...]]:
    """Returns each overlapping pair that has one of the first `written` tensors, with the offsets a graph fixes."""
    storages = sorted([(each.data_ptr(), each.nbytes()) for each in map(torch.Tensor.untyped_storage, tensors)])
    if all(start + size <= following for (start, size), (following, _) in itertools.pairwise(storages)):
        return []
    pairs = itertools.combinations(enumerate(tensors), 2)
    found = ((m, n, a, b) for (m, a), (n, b) in pairs if m < written and overlap(a, b))
    return [
        (m, n, torch_internals.share_storage(a, b), int(a.storage_offset()), int(b.storage_offset()))
        for m, n, a, b in found
    ]


def _same_overlaps(sources: Sequence[Any], written: int, builder: Any, _: object) -> None:
    """Builds the guard, for Dynamo."""
    tensors, names = [builder.get(each) for each in sources], [builder.arg_ref(each.name) for each in sources]
    if any(map(torch_internals.is_placeholder, tensors)):
        return
    for a, b, is_one_storage, *_offsets in (found := _overlaps(written, *tensors)):
        if not is_one_storage:
            value_error(
                f"`{names[a]}` and `{names[b]}` overlap and are no views of one tensor, so torch.compile would hide a "
                "kernel's writes to one from the other. Pass a clone"
            )
    code = [f"___overlaps({written}, {', '.join(names)}) == {found}"]
    builder.add_python_lambda_leaf_guard_to_root(code, code, closure_vars={"___overlaps": _overlaps})
