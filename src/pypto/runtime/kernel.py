"""A recorded program, and its executables: one for each backend and each way in which its arguments lie in memory."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import torch

from pypto import forks
from pypto.backends.cpu.runtime import process as process  # watches for forks from now on
from pypto.backends.interface import CheckFailedError, Executable, lack_of_memory
from pypto.error import value_error
from pypto.ir import aliasing
from pypto.ir.exchanges import exchanges_in
from pypto.ir.nodes import Program
from pypto.ir.signature import Signature
from pypto.ir.verifier import verify
from pypto.ir.views import KnownStrides, View, overlaps_itself
from pypto.passes.copies import snapshot_overlapping
from pypto.passes.strides import with_strides
from pypto.runtime import routing
from pypto.runtime.results import ResultTypes, Shapes
from pypto.runtime.torch_tensors import view_of

if TYPE_CHECKING:
    from pypto.runtime.symmetric.calls import ExchangePlan


MAX_EXECUTABLES = 16  # of one program


class CompileClock:
    """The time that this process has spent compiling."""

    seconds = 0.0


def prepare_backend() -> None:
    """Loads the compiler, so that the first compilation costs what any other does."""
    if routing.compiles_for_host():
        with forks.importing:
            from pypto.backends.cpu.compiler import prepare

        prepare()


class Operands(NamedTuple):
    """A tensor for each parameter of a program, the shape in which the program sees it, and its run-time numbers."""

    tensors: Sequence[torch.Tensor]
    shapes: Shapes
    device: torch.device
    numbers: Sequence[int] = ()


class Kernel:
    def __init__(self, program: Program, results: ResultTypes | None = None) -> None:
        verify(program)
        self.program, self.signature, self.results = program, Signature(program), results or ResultTypes(program)
        self.communicates = bool(exchanges_in(program.body))
        self._executables: dict[Hashable, Executable] = {}
        self._compiling = forks.Lock()

    def executable_for(self, pattern: aliasing.AliasPattern, device: torch.device, is_simulated: bool) -> Executable:
        """Returns the executable for tensors on `device`. `is_simulated` says that the program chose `RunMode.SIM`."""
        return self.executable(pattern, routing.choose(device))

    def executable(self, pattern: aliasing.AliasPattern, route: routing.Route) -> Executable:
        def compile() -> Executable:
            return self.connected(routing.load(route)(self.program_for(pattern, route), pattern))

        return self._cached((route, pattern), compile)

    def _cached(self, key: Hashable, compile: Callable[[], Executable]) -> Executable:
        """Returns the executable under `key`. A hit takes no lock, and so never waits for another thread's compile."""
        if executable := self._executables.get(key):
            return executable
        with self._compiling:
            if not (executable := self._executables.get(key)):
                spent, began = CompileClock.seconds, time.perf_counter()
                executable = self._executables[key] = compile()
                CompileClock.seconds = max(CompileClock.seconds, spent + time.perf_counter() - began)  # these nest
                while len(self._executables) > MAX_EXECUTABLES:
                    del self._executables[next(iter(self._executables))]
        return executable

    def among_peers(self, is_dry_run: bool = False) -> AbstractContextManager[None]:
        """Brackets one run of the program. A dry run, such as the checker's, meets only other ranks' dry runs."""
        return self._exchange_plan.call(is_dry_run) if self.communicates else contextlib.nullcontext()

    @functools.cached_property
    def _exchange_plan(self) -> ExchangePlan:
        with forks.importing:
            from pypto.runtime.symmetric.calls import ExchangePlan  # with LLVM, which is slow to load

        return ExchangePlan(self.program)

    def connected(self, executable: Executable) -> Executable:
        """Wraps a backend's executable so that it can reach other processes, if the program communicates."""

        def run(*arguments: int) -> int:
            with self.among_peers():
                return self.fail(status) if (status := executable(*arguments)) else 0

        return run if self.communicates else executable

    def pattern(self, tensors: Sequence[torch.Tensor]) -> aliasing.AliasPattern:
        """Returns how the tensors overlap, and the strides of those that are not contiguous."""
        views, starts = [view_of(tensor) for tensor in tensors], [tensor.data_ptr() for tensor in tensors]
        spans = [view.span if view else tensor.nbytes for view, tensor in zip(views, tensors, strict=True)]
        overlaps = aliasing.classify(starts, spans, self.signature.written, views)
        return tuple(
            each._replace(strides=self._known_strides(number, view)) if view else each
            for number, (each, view) in enumerate(zip(overlaps, views, strict=True))
        )

    def _known_strides(self, number: int, view: View) -> KnownStrides:
        buffer = self.program.parameters[number]
        known, what = view.known_strides([x.is_const for x in buffer.shape]), f"the argument for `{buffer.name}`"
        if self.signature.written[number] and overlaps_itself(view.shape, view.strides):
            value_error(f"{what} is written, and some of its elements share memory, as after `expand`. Pass its clone")
        if view.element_bytes != buffer.dtype.bytes:
            value_error(f"{what} is read as {buffer.dtype.label}, of another size, and is not contiguous")
        if buffer.is_packed and known[-1] != 1:
            value_error(f"{what} has two elements in each byte, so its rows must be dense. Pass `.contiguous()`")
        return known

    def program_for(self, pattern: aliasing.AliasPattern, route: routing.Route | None = None) -> Program:
        """Returns the program as a backend gets it for one pattern."""
        program = with_strides(self.program, pattern)
        if len({each.group for each in pattern}) < len(pattern):
            program = snapshot_overlapping(dataclasses.replace(program, pattern=pattern))
        return dataclasses.replace(program, in_order=True) if route and route.is_npu else program

    def arguments(self, operands: Operands) -> list[int]:
        """Returns the values that an executable takes for these operands."""
        tensors = operands.tensors
        strides = (stride for tensor in tensors if not tensor.is_contiguous() for stride in tensor.stride())
        return self.signature.arguments([x.data_ptr() for x in tensors], operands.shapes, operands.numbers, strides)

    def run(self, executable: Executable, arguments: Sequence[int]) -> None:
        if status := executable(*arguments):
            self.fail(status)

    def fail(self, status: int) -> NoReturn:
        """Raises for an executable's status: the bytes that it lacked, or the negated address of an exception."""
        if status < 0:
            exception = ctypes.cast(-status, ctypes.py_object).value
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(exception))
            raise exception.for_user(self.program) if isinstance(exception, CheckFailedError) else exception
        raise lack_of_memory(self.program, status)
