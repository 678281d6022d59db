"""The host interface for exported code: a pool of POSIX threads, which all the kernels of a program share.

One call at a time has the pool. Another that comes meanwhile runs its slots by itself, one after another.
"""

from __future__ import annotations

from pypto.backends.cpu.codegen import host
from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.runtime import arena
from pypto.ir.dtype import INT32, INT64

SET_THREADS = "pypto_set_num_threads"
STATE = "pypto_pool_1"  # releases may be linked together, so a change to the fields or their use needs a new number
MAX_THREADS = 1024

_SPINS, _YIELDS = 2_000, 4_000  # of a waiting thread: about 50 us, and then a few milliseconds, before it sleeps


class ThreadPool:
    """The addresses of the pool's fields, each on a cache line of its own."""

    BYTES = 8 * 64

    def __init__(self, f: NativeFunction) -> None:
        f.module.globals[STATE] = f"@{STATE} = weak global [{self.BYTES} x i8] zeroinitializer, align 64"
        lines = [f.symbol(f"@{STATE}") + at for at in range(0, self.BYTES, 64)]
        self.mutex, self.condition, self.wanted, self.is_taken, self.unclaimed, self.unfinished, *rest = lines
        self.job, self.sleepers = rest
        self.process, self.threads = self.is_taken + 8, self.is_taken + 16


def define(module: Module) -> None:
    module.add(arena.acquire(module), host.ACQUIRE)
    module.add(arena.release(module), host.RELEASE)
    module.add(_thread_count(module), host.THREAD_COUNT)
    module.add(_parallel_for(module), host.PARALLEL_FOR)
    for name, count in ((host.POLL, 1), (host.AWAIT_WORKERS, 2)):  # nothing interrupts a call
        (f := NativeFunction(module)).pointers(count)
        module.add(f, name)
    f = NativeFunction(module)
    _, _, status = f.pointer(), f.integer(), f.pointer()
    status.atomic("xchg", -1)
    module.add(f, host.FAIL)
    f = NativeFunction(module)
    f.parameters.append(wanted := Value(f, "%wanted", INT32))
    ThreadPool(f).wanted.atomic("xchg", wanted.convert(INT64).min(MAX_THREADS))
    module.add(f, SET_THREADS)


def _c(f: NativeFunction, name: str, *arguments: Value | Pointer | int) -> Value:
    return Value(f, f.call(name, *arguments, returns="i32"), INT32).convert(INT64)


def _thread_count(module: Module) -> NativeFunction:
    """Emits the thread count: what `pypto_set_num_threads` set, or OMP_NUM_THREADS, or the usable cores."""
    f = NativeFunction(module, returns="i64")
    pool, null = ThreadPool(f), f.symbol("null")
    with f.when((wanted := host.shared_word(f, pool.wanted)) > 0):
        f.leave(wanted)
    count, text = f.cell(0), f.call_pointer("getenv", f.text_constant("OMP_NUM_THREADS"))
    with f.when(text.as_int().ne(0)):
        count.set(f.call_int("strtol", text, null, f.constant(10, INT32)))
    cores = f.stack(size := 1024)
    with f.when(count.get() <= 0), f.when(_c(f, "sched_getaffinity", f.constant(0, INT32), size, cores).eq(0)):
        count.set(0)
        with f.loop(0, size, 8) as at:
            count.set(count.get() + (cores + at).load(INT64).intrinsic("ctpop.i64"))
    result = count.get().max(1).min(MAX_THREADS)
    f.do(f"cmpxchg {pool.wanted}, {wanted}, {result} monotonic monotonic")  # unless it has been told meanwhile
    f.leave(result)
    return f


def _parallel_for(module: Module) -> NativeFunction:
    f = NativeFunction(module)
    slots, (work, record), pool = f.integer(), f.pointers(2), ThreadPool(f)
    # A call marks the pool with its process, negated. Another's mark was left by a call that a fork cut off.
    process = _c(f, "getpid")
    with f.when(((holder := host.shared_word(f, pool.is_taken)) < 0) & (holder + process).ne(0)):
        f.do(f"cmpxchg {pool.is_taken}, {holder}, {f.i64(0)} monotonic monotonic")
    with f.when(pool.is_taken.atomic("xchg", process * -1).ne(0)):
        f.call(work, 0, slots, record)
        f.leave()
    _start_threads(f, pool, slots - 1, process)
    f.store_all(pool.job, [work, record])
    pool.unfinished.atomic("xchg", slots - 1)
    pool.unclaimed.atomic("xchg", slots - 1)
    with f.when(pool.sleepers.atomic("add", 0).ne(0)):
        _c(f, "pthread_mutex_lock", pool.mutex)
        _c(f, "pthread_cond_broadcast", pool.condition)
        _c(f, "pthread_mutex_unlock", pool.mutex)
    f.call(work, 0, 1, record)
    _help(f, pool)
    turns = f.cell(0)
    with f.repeat_while(lambda: host.shared_word(f, pool.unfinished).ne(0)):
        turns.set(_pause(f, turns.get()))
    f.do("fence acquire")
    pool.is_taken.atomic("xchg", 0)
    return f


def _start_threads(f: NativeFunction, pool: ThreadPool, count: Value, process: Value) -> None:
    """Starts threads up to `count`, anew in a forked child. If one cannot start, the others do its share."""
    null = f.symbol("null")
    with f.when(process.ne(pool.process.load(INT64))):
        _c(f, "pthread_mutex_init", pool.mutex, null)
        _c(f, "pthread_cond_init", pool.condition, null)
        pool.process.store(process)
        for field in (pool.threads, pool.sleepers, pool.unclaimed):  # the last, lest they take up the parent's job
            field.store(f.i64(0))
    thread, serve = f.stack(8), f.symbol(f.module.add(_serve(f.module)))
    with f.loop(pool.threads.load(INT64), count), f.when(_c(f, "pthread_create", thread, null, serve, null).eq(0)):
        _c(f, "pthread_detach", thread.load(INT64))
        pool.threads.store(pool.threads.load(INT64) + 1)


def _serve(module: Module) -> NativeFunction:
    f = NativeFunction(module, returns="ptr")
    f.pointer()
    pool, turns = ThreadPool(f), f.cell(0)
    with f.repeat_while(lambda: f.i64(1).ne(0)):
        turns.set(0)
        with f.repeat_while(lambda: (host.shared_word(f, pool.unclaimed) <= 0) & (turns.get() < _SPINS + _YIELDS)):
            turns.set(_pause(f, turns.get()))
        with f.when(turns.get() >= _SPINS + _YIELDS):
            _c(f, "pthread_mutex_lock", pool.mutex)
            pool.sleepers.atomic("add", 1)  # either the caller sees this, or this thread sees its slots
            with f.repeat_while(lambda: pool.unclaimed.atomic("add", 0) <= 0):
                _c(f, "pthread_cond_wait", pool.condition, pool.mutex)
            pool.sleepers.atomic("add", -1)
            _c(f, "pthread_mutex_unlock", pool.mutex)
        _help(f, pool)
    return f


def _help(f: NativeFunction, pool: ThreadPool) -> None:
    """Runs slots while there are any. The job is read after a claim, since it cannot end before that slot has."""
    slot = f.cell(0)

    def claim() -> Value:
        slot.set(pool.unclaimed.atomic("add", -1))
        return slot.get() > 0

    with f.repeat_while(claim):
        work, record = f.load_all(pool.job, Pointer, Pointer)
        f.call(work, slot.get(), slot.get() + 1, record)
        pool.unfinished.atomic("add", -1)


def _pause(f: NativeFunction, turns: Value) -> Value:
    with f.when(turns < _SPINS):
        if f.processor.is_arm:
            f.call("llvm.aarch64.isb", f.constant(15, INT32))
        else:
            f.call("llvm.x86.sse2.pause")
    with f.when(turns >= _SPINS):
        _c(f, "sched_yield")
    return turns + 1
