"""Sends the Triton backend's launches to the simulator, through Triton's own compiler and launcher."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from pypto.backends.interface import error_of
from pypto.backends.triton import compiler
from pypto.backends.triton.device import INTERPRETED
from pypto.backends.triton.kernels import TritonKernel
from pypto.ir import nodes as ir
from pypto.ir.signature import Signature
from tools.simulated_gpu import libcuda
from tools.simulated_gpu.blocks import DeviceAssertionError, Grid, run_grid
from tools.simulated_gpu.memory import Region, host_regions
from tools.simulated_gpu.ptx import Module

ARCH_VARIABLE = "SIMULATED_GPU"  # tells pytest, and its workers, that they run under the simulator
MEMORY_BYTES = 4 << 30  # of the largest allocation

_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.c_void_p))


class _Launching(threading.local):
    """What passes around the launcher, which takes only addresses and returns only a status."""

    regions: Sequence[Region] = ()
    error: BaseException | None = None


class SimulatedGpu(CudaDriver):
    """Triton's driver, on the mock library. `faults` lists all that launches have met."""

    def __init__(self) -> None:
        self._callback = _Callback(self._on_launch)
        libcuda.library().set_launch_handler(self._callback)
        triton.knobs.nvidia.libcuda_path = libcuda.FOLDER.name
        super().__init__()
        self.arch, self.launching, self.faults, self._sources = 90, _Launching(), list[str](), dict[int, str]()
        self.get_current_device, self.get_current_stream = lambda: self.arch, lambda _: 0
        self.get_device_capability = lambda device: divmod(device, 10)
        triton.knobs.runtime.kernel_load_end_hook.add(self._on_load)

    def _on_load(self, module: int, function: int, name: str, files: dict[str, str], key: str) -> None:
        self._sources[function] = Path(files[f"{name[:150]}.ptx"]).read_text()

    @staticmethod
    @functools.lru_cache(64)
    def parse(ptx: str) -> Module:
        return Module(ptx)

    def _on_launch(self, function: int, blocks: int, threads: int, shared_bytes: int, pointers: Sequence[int]) -> int:
        try:
            module = self.parse(self._sources[function])
            arguments = [ctypes.string_at(pointers[n], size) for n, size in enumerate(module.entry.parameters.values())]
            run_grid(module, Grid(blocks, threads, shared_bytes), arguments, self.launching.regions)
        except BaseException as error:
            self.launching.error = error
            if isinstance(error, Exception) and not isinstance(error, DeviceAssertionError):
                self.faults.append(f"{type(error).__name__}: {error}")
            return 1
        return 0


class _Invocation(compiler.Invocation):
    """Poisons scratch, tells the simulator what memory the call owns, and raises what a launch met."""

    def _allocate(self, key: object, size: int) -> torch.Tensor:
        if size > MEMORY_BYTES:
            raise compiler.NoRoom(size)
        return super()._allocate(key, size).fill_(0xFF)

    def _start(self, kernel: TritonKernel, programs: int, arguments: list[int]) -> None:
        program, launching = self._executable.program, _gpu().launching
        parameters = zip(program.parameters, Signature(program).written, strict=True)
        spans = [(f"`{x.name}`", self._values[x], self._number(x.bytes), is_written) for x, is_written in parameters]
        spans += [("scratch", memory.data_ptr(), len(memory), True) for memory in self._memories.values()]
        launching.regions, launching.error = host_regions(spans), None
        try:
            super()._start(kernel, programs, arguments)
        except RuntimeError as failure:
            raise _for_user(launching.error or failure, program) from None
        finally:
            launching.regions, launching.error = (), None


def _for_user(error: BaseException, program: ir.Program) -> BaseException:
    """Returns a failed assertion as its check's error, which a program can catch. A real GPU would be left unusable."""
    checks = (node for node in ir.walk(program.body) if isinstance(node, ir.Check))
    errors = (error_of(check, ["?"] * len(check.values)) for check in checks)
    return next((each for each in errors if isinstance(error, DeviceAssertionError) and str(each) == str(error)), error)


_gpu = functools.cache(SimulatedGpu)


def install(arch: int = 90) -> SimulatedGpu:
    """From now on the Triton backend runs host tensors on the simulator, compiled for this compute capability."""
    if INTERPRETED:
        raise RuntimeError("the simulated GPU runs compiled code: unset TRITON_INTERPRET")
    (gpu := _gpu()).arch = arch
    triton.runtime.driver.set_active(gpu)
    compiler.compile_program, compiler.Invocation = compiler.TritonExecutable, _Invocation
    return gpu
