"""Scratch memory and tapes. Blocks are kept on a stack, so a warm call meets no allocator and no page fault."""

from __future__ import annotations

from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.ir.dtype import INT32, INT64

PAGE, HUGE_PAGE = 1 << 12, 1 << 21
_MADV_HUGEPAGE = 14
MAX_KEPT = 1 << 28  # bytes, in all
_SLOTS = 64


def acquire(module: Module) -> NativeFunction:
    """Emits `acquire(size)`. A block starts on a page, just after its size and the address that `malloc` gave."""
    module.globals["@kept"] = f"@kept = internal global [{_SLOTS} x i64] zeroinitializer"
    module.globals["@kept_bytes"] = "@kept_bytes = internal global i64 0"
    f = NativeFunction(module, returns="ptr")
    size = f.integer()
    found = f.cell(0)
    with f.loop(0, _SLOTS, only_while=lambda: found.get().eq(0)) as slot:
        found.set(f.symbol("@kept").at(slot, INT64).atomic("xchg", 0))
    with f.when(found.get().ne(0)):
        kept = Pointer.of(found.get())
        f.symbol("@kept_bytes").atomic("sub", _size(kept))
        with f.when(_size(kept) >= size):
            f.leave(kept)
        _free(kept)
    page = (size >= HUGE_PAGE // 2).choose(HUGE_PAGE, PAGE)
    size = (size + page - 1) & -page
    raw = f.call_pointer("malloc", size + page + 16)
    with f.when(raw.as_int().eq(0)):
        f.leave(raw)
    block = Pointer.of((raw.as_int() + page + 15) & -page)
    if "linux" in module.processor.triple:
        # On scattered small pages, a packed block collides with itself in the physically indexed L2.
        with f.when(page.eq(HUGE_PAGE)):
            f.call("madvise", block, size, f.constant(_MADV_HUGEPAGE, INT32), returns="i32")
    f.store_all(block + -16, [raw, size])
    f.leave(block)
    return f


def release(module: Module) -> NativeFunction:
    f = NativeFunction(module)
    block = f.pointer()
    left_over = f.cell(block.as_int())
    with (
        f.when(f.symbol("@kept_bytes").atomic("add", _size(block)) + _size(block) <= MAX_KEPT),
        f.loop(0, _SLOTS, only_while=lambda: left_over.get().ne(0)) as slot,
    ):
        left_over.set(f.symbol("@kept").at(slot, INT64).atomic("xchg", left_over.get()))
    with f.when(left_over.get().ne(0)):
        f.symbol("@kept_bytes").atomic("sub", _size(Pointer.of(left_over.get())))
        _free(Pointer.of(left_over.get()))
    return f


def _size(block: Pointer) -> Value:
    return (block + -8).load(INT64)


def _free(block: Pointer) -> None:
    block.function.call("free", (block + -16).load_pointer())
