"""Vector loads and stores that skip some lanes, or whose lanes are not side by side. A skipped lane reads as zero."""

from __future__ import annotations

from collections.abc import Sequence

from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value, integers
from pypto.ir.dtype import BOOL, FP32, FP64, INT32, INT64, UINT8, UNSIGNED_OF_SIZE, DataType


def _in_memory(dtype: DataType) -> DataType:
    return UINT8 if dtype is BOOL else dtype


def load_masked(source: Pointer, dtype: DataType, mask: Value) -> Value:
    f, zeros = NativeFunction.of(source), mask.constant(0, _in_memory(dtype))
    if f.processor.has_masked_access(dtype.bytes):
        name = f"llvm.masked.load.{zeros.suffix}.p0"
        return zeros.named(f.call(name, source, mask, zeros, returns=zeros.type)).bitcast(dtype)
    staged = f.stack(dtype.bytes * (mask.lanes or 1))
    staged.store(zeros)
    f.call(_lane_copier(f.module, dtype.bytes), staged, source, mask.bits())
    return staged.load(dtype, mask.lanes)


def store_masked(target: Pointer, value: Value, mask: Value) -> None:
    f, value = NativeFunction.of(target), value.bitcast(_in_memory(value.dtype))
    if f.processor.has_masked_access(value.dtype.bytes):
        may_truncate = value.dtype not in (FP32, FP64)
        f.call(f"llvm.masked.store.{value.suffix}.p0", value, target, mask.opaque() if may_truncate else mask)
        return
    staged = f.stack(value.dtype.bytes * (mask.lanes or 1))
    staged.store(value)
    f.call(_lane_copier(f.module, value.dtype.bytes), target, staged, mask.bits())


def _lane_copier(module: Module, size: int) -> str:
    """Emits a loop that copies the masked lanes. Without masked moves, LLVM would branch on each at every use."""
    f = NativeFunction(module)
    (target, source), bits = f.pointers(2), f.integer()
    lane, dtype = f.cell(0), UNSIGNED_OF_SIZE[size]
    with f.repeat_while(lambda: (bits >> lane.get()).ne(0)):
        with f.when(((bits >> lane.get()) & 1).ne(0)):
            target.at(lane.get(), dtype).store(source.at(lane.get(), dtype).load(dtype))
        lane.set(lane.get() + 1)
    return module.add(f)


def load_pattern(source: Pointer, dtype: DataType, offsets: Sequence[int], mask: Value | None = None) -> Value:
    """Loads the elements at nearby `offsets`, by one load from each end, which touch nothing beyond them."""
    low, span = min(offsets), max(offsets) - min(offsets) + 1
    half = 1 << max((span - 1).bit_length() - 1, 0)

    def load(start: int) -> Value:
        if mask is None:
            return source.at(start, dtype).load(dtype, half)
        return load_masked(source.at(start, dtype), dtype, _wanted(mask, offsets, range(start, start + half)))

    first, second = load(low), load(low + span - half)
    value = first.shuffle([x - low if x - low < half else x - low + 2 * half - span for x in offsets], second)
    return mask.where(value, value.constant(0)) if mask and len(set(offsets)) < len(offsets) else value


def store_pattern(target: Pointer, value: Value, offsets: Sequence[int], mask: Value | None) -> None:
    """Stores to distinct nearby `offsets`. The elements between them are not touched."""
    lanes = {offset: lane for lane, offset in enumerate(offsets)}
    for start in range(min(offsets), max(offsets) + 1, len(offsets)):
        elements = range(start, start + len(offsets))
        picks = [lanes.get(each, 0) for each in elements]
        wanted = integers(value.function, INT32, [int(each in lanes) for each in elements]).ne(0)
        wanted = wanted & mask.shuffle(picks) if mask else wanted
        store_masked(target.at(start, value.dtype), value.shuffle(picks), wanted)


def _wanted(mask: Value, offsets: Sequence[int], elements: range) -> Value:
    """Which of `elements` lie at the offset of a lane in `mask`."""
    dtype = INT32 if len(offsets) <= 32 else INT64
    readers = [sum(1 << lane for lane, offset in enumerate(offsets) if offset == each) for each in elements]
    return (mask.bits().convert(dtype).splat(len(elements)) & integers(mask.function, dtype, readers)).ne(0)


def _addresses(base: Pointer, offsets: Value, dtype: DataType, mask: Value | None, elsewhere: Pointer) -> str:
    """Returns a vector of addresses. Skipped lanes point at `elsewhere`, which spares a branch for each."""
    f, vector = NativeFunction.of(base), f"<{offsets.lanes} x ptr>"
    addresses = f.pure(f"getelementptr i{8 * dtype.bytes}, {base}, {offsets}")
    if mask:
        harmless = f.pure(f"getelementptr i8, {elsewhere}, {offsets.constant(0, INT32)}")
        addresses = f.pure(f"select {mask}, {vector} {addresses}, {vector} {harmless}")
    return f"{vector} {addresses}"


def gather(base: Pointer, offsets: Value, dtype: DataType, mask: Value | None) -> Value:
    f, zeros, every = NativeFunction.of(base), offsets.constant(0, _in_memory(dtype)), offsets.constant(1, BOOL)
    name = f"@llvm.masked.gather.{zeros.suffix}.v{offsets.lanes}p0"
    f.module.globals[name] = f"declare {zeros.type} {name}(<{offsets.lanes} x ptr>, {every.type}, {zeros.type})"
    addresses = _addresses(base, offsets, dtype, mask, f.zeros())
    return zeros.named(f.emit(f"call {zeros.type} {name}({addresses}, {every}, {zeros})")).bitcast(dtype)


def scatter(base: Pointer, offsets: Value, value: Value, mask: Value | None) -> None:
    """Stores each lane at its offset. Of lanes with one address, the last wins."""
    f, value, every = NativeFunction.of(base), value.bitcast(_in_memory(value.dtype)), offsets.constant(1, BOOL)
    name = f"@llvm.masked.scatter.{value.suffix}.v{offsets.lanes}p0"
    f.module.globals[name] = f"declare void {name}({value.type}, <{offsets.lanes} x ptr>, {every.type})"
    f.do(f"call void {name}({value}, {_addresses(base, offsets, value.dtype, mask, f.stack(8))}, {every})")
