"""A block of a matmul. Its operands are evaluated a stretch of K at a time, and never stored."""

from __future__ import annotations

from collections.abc import Sequence

from pypto.backends.triton import functions
from pypto.backends.triton.blocks import reduced
from pypto.backends.triton.code import TlValue, type_of
from pypto.backends.triton.device import BF16_OPERAND
from pypto.backends.triton.elements import Binding, Elements, masked
from pypto.ir.dtype import BF16, FP32, FP64
from pypto.schedule import terms


def _operand_block(
    outer: Elements, operand: terms.RoutineInput | terms.ComputedInput, position: Sequence[Binding], k: Binding
) -> TlValue:
    """Returns a block of an operand, with zeros past the end of `k`."""
    elements, term = outer.bound(dict(zip(operand.ranges, position, strict=True))), operand.term
    if isinstance(term, terms.Access) and elements.is_in_memory(term):
        return elements.read(term, masked_by=operand.ranges)
    return masked(k.active, elements.value(term), 0)


def multiply(
    outer: Elements, matmul: terms.MatmulResult, position: Sequence[Binding], stretch: int, is_held: bool = False
) -> TlValue:
    """Returns the result's block at `position`.

    If K `is_held`, it is one stretch, in the held blocks' lanes.
    """
    code, (rows, columns) = outer.code, outer.code.shape
    *batch, row, column = position

    def operands(start: TlValue | None) -> tuple[TlValue, TlValue]:
        # Without tensor cores to feed, a single row or column lies along K as the other operand does.
        axes = (0, 0) if rows == 1 else (1, 1) if columns == 1 else (1, 0)
        ks = [outer.lanes(x, stretch, matmul.depth, start)._replace(whole_axis=x if is_held else None) for x in axes]
        with code.shaped(*((rows, stretch) if axes[0] else (stretch, 1))):
            a = _operand_block(outer, matmul.operands[0], (*batch, row, ks[0]), ks[0]).filled()
        with code.shaped(*((1, stretch) if axes[1] else (stretch, columns))):
            return a, _operand_block(outer, matmul.operands[1], (*batch, ks[1], column), ks[1]).filled()

    def added(total: TlValue | None, a: TlValue, b: TlValue) -> TlValue:
        if rows == 1 or columns == 1 or matmul.dtype is FP64:
            part = functions.cast(a, matmul.dtype) * functions.cast(b, matmul.dtype)
            part = part if stretch == 1 else reduced("add", part, int(rows > 1))
            return total + part if total else part
        texts = [BF16_OPERAND.format(each) if each.dtype is BF16 else each.name for each in (a, b)]
        texts += [total.name] if total else []
        texts += ['input_precision="ieee"'] if a.dtype is FP32 else [f"out_dtype={type_of(matmul.dtype)}"]
        return code.pure(f"tl.dot({', '.join(texts)})", matmul.dtype, (rows, columns), "product")

    if stretch >= matmul.max_depth:
        return added(None, *operands(None))
    total = code.cell(code.constant(0, matmul.dtype).filled(), "product")
    outer.memory.barrier()
    with code.loop(0, outer.number(matmul.depth), stretch, "k") as start:
        total.set(added(total.get(), *operands(start)))
    return total.get()
