"""The backend's entry: finds or generates a kernel's object code, and links it into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, cast

import llvmlite.binding as llvm

from pypto import forks
from pypto.backends import disk_cache
from pypto.backends.cpu.codegen import exchanges, kernels, printing
from pypto.backends.cpu.codegen.frame import MAX_PARAMETERS
from pypto.backends.cpu.codegen.host import PARALLEL_FOR, THREAD_COUNT
from pypto.backends.cpu.codegen.timed import TimedKernel
from pypto.backends.cpu.llvm import machine_code
from pypto.backends.cpu.llvm.builder import Module
from pypto.backends.cpu.processor import Processor, host
from pypto.backends.cpu.runtime import builtin, catalogue, process, tensors, torch_host
from pypto.backends.cpu.scheduling import target_for
from pypto.backends.interface import Executable
from pypto.ir.aliasing import AliasPattern
from pypto.ir.fingerprint import fingerprint
from pypto.ir.nodes import Program
from pypto.ir.signature import Signature
from pypto.passes.pipeline import optimise
from pypto.schedule.nodes import Schedule
from pypto.schedule.pipeline import schedule

_IN_PYTHON = printing.FUNCTIONS | exchanges.FUNCTIONS | torch_host.FUNCTIONS

LINKS_PER_JIT = 16  # LLVM keeps about 9 KiB of each library that it has unloaded, until the whole JIT goes

_lock = forks.Lock()
_unused: list[Any] = []  # linked code that nothing can call any more


def schedule_for(processor: Processor, program: Program, pattern: AliasPattern) -> Schedule:
    return schedule(optimise(program, pattern), target_for(processor))


def compile_program(program: Program, pattern: AliasPattern) -> Executable:
    processor = host()
    with _lock:
        linked = _linker(processor).link(
            f"{pattern}\n{fingerprint(program)}",
            lambda: kernels.generate(schedule_for(processor, program, pattern), processor),
        )
        call = _linker(processor).address(builtin.CALL)
    entry = _entry(linked, count := len(Signature(program).slots))
    return builtin.from_ctypes(entry, call) if count <= builtin.MAX_ARGUMENTS else entry


def compile_timed(program: Program, pattern: AliasPattern) -> tuple[Executable, TimedKernel]:
    """Compiles a program with timers, for profiles. It has its own cache entry, and also takes a log."""
    processor = host()
    with _lock:
        timed = TimedKernel(schedule_for(processor, program, pattern), processor)
        linked = _timed_linker(processor).link(f"timed\n{pattern}\n{fingerprint(program)}", timed.generate)
    return _entry(linked, len(Signature(program).slots) + 1), timed


def _entry(linked: Any, argument_count: int) -> Executable:
    if argument_count > MAX_PARAMETERS:
        entry, array = _entry(linked, 1), ctypes.c_int64 * argument_count
        return lambda *arguments: entry(cast(int, array(*arguments)))
    arguments = [ctypes.c_void_p] * argument_count
    function = ctypes.CFUNCTYPE(ctypes.c_int64, *arguments)(linked[kernels.ENTRY])  # a call releases the GIL
    # Unloading is left to the next link. The thread that drops the function would wait for any other that is in LLVM.
    weakref.finalize(function, _unused.append, linked).atexit = False
    return function


def routine(name: str, argument_count: int) -> Callable[..., int]:
    """A library routine of int64s, for Python to call."""
    with _lock:
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * argument_count)(_linker(host()).address(name))


def tensor_reader(expected: bytes, routine: str = tensors.READ) -> Callable[[object], tuple[Any, ...]]:
    return builtin.bound(_reader_address(host(), routine), builtin.ONE_ARGUMENT, expected)


@functools.cache
def _reader_address(processor: Processor, routine: str) -> int:
    """Returns the tensor reader's address, cached so that no launcher waits for another thread's compile."""
    with _lock:
        return _linker(processor).address(routine)


def prepare() -> None:
    """Does the work that every first compilation would begin with."""
    _prepare(host())


@functools.cache
def _prepare(processor: Processor) -> None:
    with _lock:
        for routine in (THREAD_COUNT, "threads.spread", builtin.CALL):
            _linker(processor).address(routine)
    _reader_address(processor, tensors.READ)
    _reader_address(processor, tensors.RECALL)


class Linker:
    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._jit: Any = None
        self._symbols = process.symbols()
        self._given = {name: id(function) for name, function in _IN_PYTHON.items()}  # in place of library routines
        self._units: dict[str, Any] = {}
        self._numbers = itertools.count()

    def address(self, routine: str) -> int:
        if routine in self._given:
            return self._given[routine]
        unit = catalogue.unit_of(routine)
        if unit not in self._units:
            self._units[unit] = self.link(unit, lambda: catalogue.generate(unit, self._processor))
        address: int = self._units[unit][routine]
        return address

    def link(self, identity: str, generate: Callable[[], Module]) -> Any:
        """Links code from the disk cache, generating it on a miss. An entry is imports, exports and object code."""
        key = disk_cache.key_of(self._processor.key, identity)
        if (entry := disk_cache.load(key)) is None:
            module = generate()
            header = "".join(" ".join(sorted(names)) + "\n" for names in (module.imports, module.exports))
            disk_cache.store(key, entry := header.encode() + machine_code.object_code(module))
        imports, exports, code = entry.split(b"\n", 2)
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in (self._symbols | {name: self.address(name) for name in imports.decode().split()}).items():
            library.import_symbol(name, address)
        for name in exports.decode().split():
            library.export_symbol(name)
        while _unused:
            _unused.pop().close()
        if (number := next(self._numbers)) % LINKS_PER_JIT == 0 or self._jit is None:  # libraries keep their own alive
            self._jit = llvm.create_lljit_compiler(machine_code.machine_for(self._processor), use_jit_link=True)
        return library.link(self._jit, f"pypto{number}")


class TimedLinker(Linker):
    """Links the same library routines anew, with a clock round each worker's part."""

    def __init__(self, processor: Processor) -> None:
        super().__init__(processor)
        ctypes.CFUNCTYPE(None)(self.address("timers.prepare"))()
        self._given[PARALLEL_FOR] = self.address("timers.parallel_for")


_linker, _timed_linker = functools.cache(Linker), functools.cache(TimedLinker)
