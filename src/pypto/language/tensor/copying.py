"""`move` between two memories, either of which may be too large or too dynamic to be a tile."""

from __future__ import annotations

import itertools
import operator

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.language.recording import Recorder, warn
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


def warn_if_reordered(name: str, target: ir.Index, source: ir.Index, recorder: Recorder) -> None:
    """Warns of a value of the target's size and another shape, which may hide a forgotten transpose."""
    sizes = sorted(map(ex.product, (target, source)), key=lambda size: size.is_const)
    if sizes[0].is_const and (sizes[0] != sizes[1] or not sizes[0].const):
        return
    if sizes[1].is_const and any(sizes[1].const % max(_cuts(each), default=1) for each in (target, source)):
        return  # whatever the dynamic extents are, the sizes differ
    ours, theirs = ({cut for cut in _cuts(each) if ex.as_expr(cut) not in sizes} for each in (target, source))
    # Between two cuts that both have, either axes are merged or one is split. Not both.
    owners = [(cut in ours) - (cut in theirs) for cut in sorted(ours | theirs)]
    if any(a * b < 0 for a, b in itertools.pairwise(owners)):
        warn(
            f"a value of shape {list(source)} is moved into `{name}`, of shape {list(target)}. If their sizes agree, "
            "the elements are laid out anew in row-major order. Transpose the value, or say so with pypto.reshape",
            recorder.here(),
        )


def _cuts(shape: ir.Index) -> set[int]:
    """Returns the sizes of a row, a matrix and so on, as far as they are static."""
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
