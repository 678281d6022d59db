"""A call's scratch memory. One block is kept between calls, so a warm call meets no allocator and no page fault."""

from __future__ import annotations

from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer
from pypto.ir.dtype import INT32, INT64

PAGE, HUGE_PAGE = 1 << 12, 1 << 21
_MADV_HUGEPAGE = 14
MAX_KEPT = 1 << 28


def acquire(module: Module) -> NativeFunction:
    """Emits `acquire(size)`. A block starts on a page, just after its size and the address that `malloc` gave."""
    module.globals["@kept"] = "@kept = internal global i64 0"
    f = NativeFunction(module, returns="ptr")
    size = f.integer()
    kept = f.symbol("@kept").atomic("xchg", 0)
    with f.when(kept.ne(0)):
        with f.when((Pointer.of(kept) + -8).load(INT64) >= size):
            f.leave(Pointer.of(kept))
        _free(Pointer.of(kept))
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
    with f.when((block + -8).load(INT64) > MAX_KEPT):
        _free(block)
        f.leave()
    displaced = f.symbol("@kept").atomic("xchg", block.as_int())
    with f.when(displaced.ne(0)):
        _free(Pointer.of(displaced))
    return f


def _free(block: Pointer) -> None:
    block.function.call("free", (block + -16).load_pointer())
