"""Operations on symmetric memory. Each PE runs them in program order, so `pred` is checked and otherwise ignored."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pypto.error import type_error, value_error
from pypto.ir import exchanges
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BF16, FP16, FP32, HALVES, INT32, DataType
from pypto.ir.exchanges import MAX_PES
from pypto.ir.expr import ZERO, Expr, as_expr
from pypto.ir.nodes import Index, Shape, Tile
from pypto.language import tiles
from pypto.language.enums import AtomicType, OpType
from pypto.language.ops.movement import shifted, static_extents, view, viewed_extents
from pypto.language.ops.operands import require_member
from pypto.language.recording import current, emit, require_kernel
from pypto.language.scalars.integers import SymbolicScalar, SymInt
from pypto.language.scalars.positions import to_expr, to_exprs, to_int
from pypto.language.tensor.symmetric import ShmemTensor, own_pe, usable
from pypto.language.tensor.tensor import Tensor, rounded

MAX_NAME = 127

Extents = Sequence[SymInt] | None
Tokens = Sequence[Tensor] | None


def create_shmem_tensor(group_name: str, n_pes: int, dtype: DataType, shape: Sequence[int]) -> ShmemTensor:
    """A new buffer with its counters on every PE, all zero: INT32, FP32, FP16 or BF16, with 2 to 4 axes.

    It returns once every member of the group has come to its own creation.
    """
    if dtype not in (INT32, FP32, FP16, BF16):
        type_error(f"a symmetric tensor is DT_INT32, DT_FP32, DT_FP16 or DT_BF16, not {dtype!r}")
    extents = static_extents(shape, "the shape of a symmetric tensor")
    if not 2 <= len(extents) <= 4:
        value_error(f"a symmetric tensor has 2 to 4 axes, and the shape is {list(extents)}")
    return _create("shmem", group_name, n_pes, dtype, extents)


def create_shmem_signal(group_name: str, n_pes: int) -> ShmemTensor:
    """New counters with no data, for barriers and signals."""
    return _create("signal", group_name, n_pes, None, ())


def _create(name: str, group_name: str, n_pes: int, dtype: DataType | None, shape: Shape) -> ShmemTensor:
    recorder, size = require_kernel("creating symmetric memory"), to_int(n_pes, "n_pes")
    if not 1 <= size <= MAX_PES:
        value_error(f"n_pes must be between 1 and {MAX_PES}, got {size}")
    return ShmemTensor.create(recorder, exchanges.Symmetric(name, _group(group_name), size, dtype, (*map(int, shape),)))


def my_symbolic_pe(group_name: str) -> SymbolicScalar:
    """The caller's index in the group, which need not be its global rank."""
    return SymbolicScalar.of(own_pe(_group(group_name)), concrete=False)


def shmem_view(src: ShmemTensor, shape: Sequence[int], offsets: Extents, *, valid_shape: Extents = None) -> ShmemTensor:
    """The box of `shape` at `offsets`, of both data and counters. Puts into it are clipped to its valid part."""
    source = usable(src, "the source of a view")
    if source.whole.dtype is None:
        type_error("what create_shmem_signal makes cannot be viewed")
    extents, starts = _region(source, shape or (), offsets or ())
    valid, origin = viewed_extents(lambda: source.valid, extents, starts, valid_shape), source.absolute(starts)
    return dataclasses.replace(source, origin=origin, extents=extents, valid=valid, is_view=True)


def shmem_put(
    src: Tensor,
    offsets: Sequence[SymInt],
    dst: ShmemTensor,
    dst_pe: SymInt,
    *,
    put_op: AtomicType = AtomicType.SET,
    pred: Tokens = None,
) -> Tensor:
    """Writes or adds the valid part of `src` at `offsets` in `dst_pe`'s copy, clipped to `dst`.

    Adding is atomic against other adding, and may take FP16 or BF16 into FP32.
    """
    target, value = usable(dst, "the destination"), rounded(src, "the source")
    require_member(put_op, AtomicType, "put_op")
    adds = put_op is AtomicType.ADD
    if value.dtype is not target.dtype and not (adds and value.dtype in HALVES and target.dtype is FP32):
        type_error(f"the source is {value.dtype.label} and the destination {target.dtype.label}. Use pypto.cast")
    if len(value.shape) != len(target.extents):
        value_error(
            f"the source has shape {list(value.shape)} and the destination {target.shape}: the ranks must agree"
        )
    starts = to_exprs(offsets, "offsets", len(value.shape))
    _put(tiles.cast(value, target.dtype), starts, target, _pe(dst_pe, target, "dst_pe"), adds)
    return _token(pred)


def _put(value: Tile, starts: Index, target: ShmemTensor, pe: Expr, adds: bool) -> None:
    if target.is_view:
        skipped = tuple(ex.maximum(-at, 0) for at in starts)
        ends = (ex.minimum(have, room - at) for have, room, at in zip(value.valid, target.valid, starts, strict=True))
        kept = tuple(ex.clamp(end - skip, size) for end, skip, size in zip(ends, skipped, value.shape, strict=True))
        value = tiles.remap(value, value.shape, kept, shifted(value.shape, skipped))
        starts = tuple(ex.maximum(at, 0) for at in starts)
    corner = target.absolute(starts)
    with target.opened(pe, "add" if adds else "set", corner, value.valid) as window:
        emit(ir.Store(window, shifted(value.shape, corner), value, "add" if adds else "set"))


def shmem_get(
    src: ShmemTensor,
    src_pe: SymInt,
    shape: Sequence[int] | None = None,
    offsets: Extents = None,
    *,
    valid_shape: Extents = None,
    pred: Tokens = None,
) -> Tensor:
    """A snapshot of `src_pe`'s copy: of the box of `shape` at `offsets` if both are given, else of all."""
    source = usable(src, "the source")
    dtype, pe, (extents, starts) = source.dtype, _pe(src_pe, source, "src_pe"), _region(source, shape, offsets)
    _token(pred)  # for its check
    if source.is_view and (shape is not None and offsets is not None):
        return view(shmem_get(source, src_pe), shape, offsets, valid_shape=valid_shape)
    corner, valid = source.absolute(starts), viewed_extents(lambda: source.valid, extents, starts, valid_shape)
    with source.opened(pe, "get", corner, valid) as window:
        return Tensor.of(emit(ir.Load(dtype, extents, valid, window, shifted(extents, corner))))


def shmem_signal(
    src: ShmemTensor,
    src_pe: SymInt,
    signal: SymInt,
    shape: Sequence[int] | None = None,
    offsets: Extents = None,
    *,
    target_pe: SymInt,
    sig_op: AtomicType = AtomicType.SET,
    pred: Tokens = None,
) -> Tensor:
    """Sets or adds to the counter, labelled `src_pe`, that `target_pe` holds for the region; with -1, every PE's.

    Whoever waits for it sees all that the caller put before.
    """
    source = usable(src, "the source")
    require_member(sig_op, AtomicType, "sig_op")
    pe = None if to_expr(target_pe, "target_pe") == as_expr(-1) else _pe(target_pe, source, "target_pe")
    counter = _counter(source, src_pe, shape, offsets, to_expr(signal, "signal"))
    emit(exchanges.Signal(source.whole, *counter, pe, adds=sig_op is AtomicType.ADD))
    return _token(pred)


def shmem_wait_until(
    src: ShmemTensor,
    src_pe: SymInt,
    cmp_value: SymInt = 0,
    shape: Sequence[int] | None = None,
    offsets: Extents = None,
    *,
    cmp: OpType = OpType.EQ,
    clear_signal: bool = False,
    pred: Tokens = None,
) -> Tensor:
    """Returns once the caller's own counter for the region, labelled `src_pe`, equals `cmp_value`."""
    source = usable(src, "the source")
    if cmp is not OpType.EQ:
        value_error(f"a wait can only compare with OpType.EQ, not {cmp!r}")
    counter = _counter(source, src_pe, shape, offsets, to_expr(cmp_value, "cmp_value"))
    emit(exchanges.Wait(source.whole, *counter, clears=bool(clear_signal)))
    return _token(pred)


def shmem_barrier_all(src: ShmemTensor, pred: Tokens = None) -> Tensor:
    """Returns once every PE has arrived. All that any did before is then visible to all."""
    usable(src, "the source").barrier()
    return _token(pred)


def shmem_clear_data(
    src: ShmemTensor, shape: Sequence[int] | None = None, offsets: Extents = None, *, pred: Tokens = None
) -> Tensor:
    """Zeroes a region of the caller's own copy."""
    target = usable(src, "the source")
    dtype, (extents, starts) = target.dtype, _region(target, shape, offsets)
    _put(tiles.fill(0, dtype, extents), starts, target, own_pe(target.whole.group), adds=False)
    return _token(pred)


def shmem_clear_signal(src: ShmemTensor, *, pred: Tokens = None) -> Tensor:
    """Zeroes all the caller's own counters of the tensor, even through a view."""
    emit(exchanges.ClearCounters(usable(src, "the source").whole))
    return _token(pred)


def _group(name: object) -> str:
    if not isinstance(name, str):
        type_error(f"group_name must be a string, not {type(name).__name__}. A process group has one: `.group_name`")
    if not 1 <= len(name) <= MAX_NAME:
        value_error(f"group_name must have 1 to {MAX_NAME} characters, and has {len(name)}")
    return name


def _pe(value: object, tensor: ShmemTensor, what: str) -> Expr:
    """Returns a PE's number. A constant out of range is refused, except in a loop or branch, which may never run."""
    pe, is_reached = to_expr(value, what), all(x.kind in ("kernel", "once") for x in current().region.outward())
    if is_reached and pe.is_const and not 0 <= pe.const < tensor.whole.size:
        value_error(f"{what} is {pe}, and the group's PEs are 0 to {tensor.whole.size - 1}")
    return pe


def _region(source: ShmemTensor, shape: object, offsets: object) -> tuple[Shape, Index]:
    rank = len(source.extents)
    if shape is None or offsets is None:
        return source.extents, (ZERO,) * rank
    if not rank:
        type_error("what create_shmem_signal makes has no regions, so leave out shape and offsets")
    to_exprs(shape, "shape", rank)
    return static_extents(shape, "shape"), to_exprs(offsets, "offsets", rank)


def _counter(
    source: ShmemTensor, src_pe: object, shape: object, offsets: object, value: Expr
) -> tuple[Shape, Expr, Expr, Expr, Index]:
    label, (region, starts) = _pe(src_pe, source, "src_pe"), _region(source, shape, offsets)
    corner = source.absolute(starts)
    return region, source.counter(label, region, corner, value), value, label, corner


def nop(in_tensors: Sequence[Tensor]) -> Tensor:
    """A token that comes after all of `in_tensors`, which program order already ensures. Its value means nothing."""
    return _token_after(in_tensors, "in_tensors")


def _token_after(after: object, what: str) -> Tensor:
    if not isinstance(after, list | tuple) or not all(isinstance(each, Tensor) for each in after):
        type_error(f"{what} must be a list of pypto.Tensors, got {after!r}")
    return Tensor.of(tiles.fill(0, INT32, (1, 1)))


def _token(pred: object) -> Tensor:
    return _token_after(() if pred is None else pred, "pred")
