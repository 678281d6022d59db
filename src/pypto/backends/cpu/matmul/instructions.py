"""How each dtype is multiplied on each processor.

A lane of the accumulator takes one *word* of each operand per step: a single float, or as many consecutive elements
along K as the processor can multiply and add in one instruction.
"""

from __future__ import annotations

from dataclasses import dataclass

from pypto.backends import maths
from pypto.backends.cpu.llvm.values import Value, join, vector_of
from pypto.backends.cpu.processor import Processor
from pypto.ir.dtype import BF16, FP32, FP64, INT8, INT16, INT32, UINT8, UINT32, UNSIGNED_OF_SIZE, DataType
from pypto.ir.opcodes import Rounding


@dataclass(frozen=True)
class Scheme:
    source: DataType
    element: DataType  # what the source is widened to
    total: DataType
    lanes: int
    is_arm: bool = False

    @property
    def word(self) -> DataType:
        return UNSIGNED_OF_SIZE[self.total.bytes]

    @property
    def group(self) -> int:
        """Elements in a word."""
        return self.total.bytes // self.element.bytes

    @property
    def is_biased(self) -> bool:
        """Whether 128 is added to B, which VNNI takes unsigned. 128 times A's row sum is then subtracted."""
        return self.element is INT8 and not self.is_arm

    def widen(self, elements: Value) -> Value:
        if self.element is self.source:
            return elements
        return maths.cast(elements, self.element, Rounding.EVEN, False)

    def words(self, elements: Value) -> Value:
        """Returns the words that hold consecutive source elements along K."""
        return self.widen(elements).bitcast(self.word)

    def interleave(self, rows: list[Value]) -> Value:
        """The words of B for one step, from `group` of its rows."""
        parts = [self.widen(row).bitcast(UNSIGNED_OF_SIZE[self.element.bytes]).convert(self.word) for row in rows]
        words = parts[0]
        for number, part in enumerate(parts[1:], 1):
            words = words | part << number * self.element.bits
        return self._biased(words)

    def expand(self, raw: Value) -> list[Value]:
        """The words of B for as many steps as one word of source elements holds."""
        steps = self.element.bytes // self.source.bytes
        if steps == 1:
            return [self._biased(raw)]
        if self.source is BF16:
            return [raw << 16, raw & 0xFFFF0000]
        chunk = UNSIGNED_OF_SIZE[self.word.bytes // steps]
        return [self.words((raw >> chunk.bits * step).convert(chunk).bitcast(self.source)) for step in range(steps)]

    def _biased(self, words: Value) -> Value:
        return words ^ 0x80808080 if self.is_biased else words

    def accumulate(self, total: Value, a: Value, b: Value) -> Value:
        f, bits = total.function, 32 * self.lanes
        if self.element is BF16:
            pairs = vector_of("bfloat", 2 * self.lanes)
            name = "@llvm.aarch64.neon.bfdot.v4f32.v8bf16" if self.is_arm else f"@llvm.x86.avx512bf16.dpbf16ps.{bits}"
            f.module.globals[name] = f"declare {total.type} {name}({total.type}, {pairs}, {pairs})"
            operands = ", ".join(f"{pairs} {f.pure(f'bitcast {x} to {pairs}')}" for x in (b, a))
            return total.named(f.pure(f"call {total.type} {name}({total}, {operands})"))
        if self.element is INT8 and self.is_arm:
            return total.intrinsic("aarch64.neon.sdot.v4i32.v16i8", b.bitcast(INT8), a.bitcast(INT8))
        if self.element is INT8:
            return total.intrinsic(f"x86.avx512.vpdpbusd.{bits}", b.bitcast(UINT8), a.bitcast(INT8))
        if self.element is INT16:
            name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
            return total + total.named(
                f.call(f"llvm.x86.{name}", a.bitcast(INT16), b.bitcast(INT16), returns=total.type)
            )
        a, b = a.bitcast(self.total), b.bitcast(self.total)
        return a.fma(b, total) if self.total.is_float else a * b + total


def paired(low: Value, high: Value) -> Value:
    """Returns two vectors of FP32, rounded to BF16 and paired in words, for processors that multiply pairs."""
    f, lanes = low.function, low.lanes or 1
    pairs, name = vector_of("bfloat", 2 * lanes), f"llvm.x86.avx512bf16.cvtne2ps2bf16.{32 * lanes}"
    if f.processor.is_arm:
        rounded = f.pure(f"fptrunc {join([low, high])} to {pairs}")
    else:
        rounded = f.call(name, high, low, returns=pairs, pure=True)
    return low.named(f.pure(f"bitcast {pairs} {rounded} to {vector_of('i32', lanes)}"), UINT32)


def scheme_for(processor: Processor, dtype: DataType) -> Scheme:
    if dtype is FP64:
        return Scheme(FP64, FP64, FP64, processor.lanes // 2)
    if processor.is_arm and dtype is INT8:
        return Scheme(INT8, INT8 if "dotprod" in processor.features else INT32, INT32, processor.lanes, is_arm=True)
    if processor.is_arm and dtype is BF16 and "bf16" in processor.features:
        return Scheme(BF16, BF16, FP32, processor.lanes, is_arm=True)
    if dtype is INT8:
        has_bytes = "avx512vnni" in processor.features if processor.has_avx512 else "avxvnni" in processor.features
        return Scheme(INT8, INT8 if has_bytes else INT16, INT32, processor.lanes)
    # Intel's processors have the BF16 instruction too, but run it no faster than two FMAs.
    has_pairs = (
        dtype is BF16 and processor.has_avx512 and "avx512bf16" in processor.features and "znver" in processor.cpu
    )
    return Scheme(dtype, BF16 if has_pairs else FP32, FP32, processor.lanes)
