"""`move` between two memories, either of which may be too large or too dynamic to be a tile."""

from __future__ import annotations

import itertools
import operator

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.language.recorder import Recorder, WholeWrite, warn
from pypto.passes.copies import copy_box, flat


def move(recorder: Recorder, target: ir.Ref, source: ir.Ref) -> None:
    """Copies in row-major order if the ranks differ or the sizes agree, and else the box that both have."""
    if len(target.shape) != len(source.shape) or target.shape[1:] == source.shape[1:]:
        _copy_in_order(recorder, target, source)
    else:
        recorder.either(
            ex.product(target.shape) - ex.product(source.shape),
            lambda: recorder.emit(copy_box(target, source, recorder.here())),
            lambda: _copy_in_order(recorder, target, source),
        )


def warn_if_reordered(name: str, target: ir.Index, source: ir.Index, recorder: Recorder, is_clipped: bool) -> None:
    """Now if the static extents show it, and otherwise at a call whose sizes do."""
    write = WholeWrite(name, target, source, is_clipped, recorder.here())
    if message := reordering(write):
        warn(message, write.loc)
    elif min(len(target), len(source)) > 1 and not all(x.is_const for x in (*target[1:], *source[1:])):
        recorder.whole_writes[write] = None


def reordering(write: WholeWrite) -> str | None:
    """A value of the target's size and another shape may hide a forgotten transpose."""
    name, target, source, is_clipped, _ = write
    sizes = sorted(map(ex.product, (target, source)), key=lambda size: size.is_const)
    if sizes[0].is_const and (sizes[0] != sizes[1] or not sizes[0].const):
        return None
    if sizes[1].is_const and any(sizes[1].const % max(_cuts(each), default=1) for each in (target, source)):
        return None  # whatever the dynamic extents are, the sizes differ
    ours, theirs = ({cut for cut in _cuts(each) if ex.as_expr(cut) not in sizes} for each in (target, source))
    # Between two cuts that both have, either axes are merged or one is split. Not both.
    owners = [(cut in ours) - (cut in theirs) for cut in sorted(ours | theirs)]
    if not any(a * b < 0 for a, b in itertools.pairwise(owners)):
        return None
    effect = "If their sizes agree, the elements are laid out anew in row-major order"
    return (
        f"a value of shape {list(source)} is moved into `{name}`, of shape {list(target)}. "
        f"{'Only the corner that both have is written' if is_clipped else effect}. "
        "Transpose the value, or say so with pypto.reshape"
    )


def _cuts(shape: ir.Index) -> set[int]:
    """The sizes of a row, a matrix and so on, as far as they are static."""
    static = itertools.takewhile(lambda extent: extent.is_const, reversed(shape))
    return set(itertools.accumulate((extent.const for extent in static), operator.mul)) - {0, 1}


def copy_whole(recorder: Recorder, target: ir.Ref, source: ir.Ref) -> None:
    """Copies the buffers behind the two, as far as both go."""
    if target.buffer.is_packed == source.buffer.is_packed:
        recorder.emit(ir.Copy(target.buffer, source.buffer))
    else:
        recorder.emit(copy_box(flat(target), flat(source), recorder.here()))


def _copy_in_order(recorder: Recorder, target: ir.Ref, source: ir.Ref) -> None:
    # An in-place reshape may declare fewer elements than its buffer has.
    declared = ex.minimum(ex.product(target.shape), ex.product(source.shape))
    recorder.either(
        ex.at_most(ex.minimum(target.capacity, source.capacity), declared),
        lambda: copy_whole(recorder, target, source),
        lambda: recorder.emit(copy_box(flat(target), flat(source), recorder.here())),
    )
