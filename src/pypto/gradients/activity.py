"""Which tiles and buffers depend on the inputs whose gradients are wanted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from pypto.gradients.rules import STEPS
from pypto.gradients.stabilisers import stabilisers
from pypto.gradients.writing import REAL_FORMATS
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL
from pypto.ir.traverse import buffer_written, operands

Carrier = ir.Tile | ir.Buffer


def active(body: ir.Block, wanted: Iterable[ir.Buffer], is_forward: bool) -> set[Carrier]:
    """Returns all that depends on `wanted`. An active float's bits count, so that a float made of them is refused."""
    followers: dict[Carrier, list[Carrier]] = defaultdict(list)
    cancelled = stabilisers(body)
    for node in ir.walk(body):
        if (follower := node if isinstance(node, ir.Tile) else buffer_written(node)) and node not in cancelled:
            for source in _sources(node, is_forward):
                followers[source].append(follower)
    found, work = set[Carrier](), list[Carrier](wanted)
    while work:
        if (each := work.pop()) not in found:
            found.add(each)
            work += followers[each]
    return found


def fault_at(tile: ir.Tile, is_forward: bool) -> str | None:
    """Returns why no derivative may reach `tile`, if it is one where torch's would not stop, and ours would."""
    match tile:
        case ir.Bitcast(stops="derivation"):
            return (
                "the `backward` of an autograd.Function inside a kernel cannot be differentiated this often: never if "
                "it is `once_differentiable`, and once if it saves its result. Save its input instead"
            )
        case ir.Elementwise(opcode="where", ties="second", operands=(_, ir.Bitcast(stops="gradient"), _)) if is_forward:
            return (
                "forward mode has reached what a kernel updates in place under `no_grad`, where in torch the tangent "
                "would change too. Compute a new tensor, or write through `detach()`"
            )
    return None


def passes_on(detach: ir.Bitcast, is_forward: bool) -> bool:
    """Whether a derivative goes on through a detach, even if only to be refused."""
    return detach.stops == "derivation" or (is_forward and detach.stops == "gradient")


def _sources(node: ir.Node, is_forward: bool) -> list[Carrier]:
    match node:
        case ir.Load():
            return [node.ref.buffer]
        case ir.Remap():
            return [node.source]
        case ir.Store():
            return [node.value]
        case ir.Cast() if (node.dtype in REAL_FORMATS) != (node.source.dtype in REAL_FORMATS):
            return []
        case ir.Elementwise() if node.dtype is BOOL or node.opcode in STEPS:
            return []
        case ir.Bitcast() if node.dtype is node.source.dtype and not passes_on(node, is_forward):
            return []
        case ir.Sort():
            return []
    return [*operands(node)]
