"""Launches one program of a compiled graph. A generated function does it, once a call has shown that it can."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import mmap
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pypto.backends.interface import Executable
from pypto.error import PyptoRtError
from pypto.ir import aliasing
from pypto.ir.expr import ONE, Expr, Var
from pypto.ir.frozen import FrozenProgram
from pypto.ir.signature import Signature
from pypto.runtime import launches, tensor_readers, torch_internals
from pypto.runtime.dtypes import to_torch
from pypto.runtime.results import SIZE_FUNCTIONS, evaluate
from pypto.runtime.torch_tensors import computed, is_lazy, require_memory, span_of
from pypto.tools import timing
from pypto.tools.observed import ObservedKernel
from pypto.torch_bridge.backend.layouts import GraphLayout
from pypto.torch_bridge.backend.recording import GraphProgram
from pypto.tracing.generated import Source

logger = logging.getLogger("pypto.compile")


class ProgramCall:
    """Takes the values of the graph's symbols, the program's inputs and its numbers. Returns its outputs."""

    def __init__(self, recorded: GraphProgram, symbols: Sequence[Var], device: torch.device) -> None:
        self._program, self._symbols, self._device = recorded.program, symbols, device
        self._inputs, self._outputs = ([x.layout for x in each] for each in (recorded.inputs, recorded.outputs))
        self._names = [each.node.name for each in recorded.inputs]
        self._are_floats = [isinstance(each.meta["val"], torch.SymFloat) for each in recorded.numbers]
        signature = Signature(self._program)
        self._written = signature.written[: len(self._inputs)]
        self._numbers = signature.variables[len(signature.variables) - len(recorded.numbers) :]
        self._kept: dict[int, torch.Tensor] = {}  # by the id of an executable, what it has made of the frozen inputs
        self._warm: Callable[..., Any] | None = None

    @functools.cached_property
    def kernel(self) -> ObservedKernel:
        return ObservedKernel(self._program)

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        results: Sequence[torch.Tensor] = self._warm(*args) if self._warm else NotImplemented
        return self._call_slowly(*args) if results is NotImplemented else results

    def _call_slowly(self, values: Sequence[int], *args: Any) -> Sequence[torch.Tensor]:
        given, numbers = args[: len(self._inputs)], map(_as_bits, args[len(self._inputs) :], self._are_floats)
        sizes = dict(zip([*self._symbols, *self._numbers], [*values, *numbers], strict=True))
        inputs = [self._conformed(number, tensor, sizes) for number, tensor in enumerate(given)]
        outputs = [_allocated(*layout.in_call(sizes), self._device) for layout in self._outputs]
        tensors, kernel = [*inputs, *outputs], self.kernel
        pattern = disjoint = aliasing.disjoint(len(self._program.parameters))
        if any(self._written):
            pointers, spans = [each.data_ptr() for each in tensors], [*map(span_of, tensors)]
            pattern = aliasing.classify(pointers, spans, kernel.signature.written) + disjoint[len(tensors) :]
        executable = kernel.executable_for(pattern, self._device, is_simulated=False)
        tensors += self._kept_by(executable)
        arguments = [*(each.data_ptr() for each in tensors), *map(sizes.__getitem__, kernel.signature.variables)]
        launches.Launch(kernel, executable, pattern, tensors, arguments).submit()
        for tensor, copy in itertools.compress(zip(given, inputs, strict=True), self._written):
            if copy is not tensor:
                tensor.copy_(copy)
        if not (self._warm or timing.open_profiles) and pattern == disjoint:
            self._warm = self._launcher(inputs, executable)
            if logger.isEnabledFor(logging.DEBUG):
                shapes = [[evaluate(x, sizes) for x in each.shape] for each in self._program.parameters]
                logger.debug("%s", kernel.explain(pattern, self._device, shapes, ()))
        return outputs

    def _kept_by(self, executable: Executable) -> list[torch.Tensor]:
        """Returns the last argument of a program with frozen inputs."""
        if not isinstance(self._program, FrozenProgram):
            return []
        if id(executable) not in self._kept:
            memory = mmap.mmap(-1, self._program.parameters[-1].bytes.const, mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # where the system has no huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._kept[id(executable)] = torch.frombuffer(memory, dtype=torch.uint8)
        return [self._kept[id(executable)]]

    def _conformed(self, number: int, tensor: torch.Tensor, sizes: Mapping[Var, int]) -> torch.Tensor:
        """Returns an input, or a copy with the graph's dtype and strides. Torch's results do not always have them."""
        shape, strides, dtype = self._inputs[number].in_call(sizes)
        require_memory(tensor, what := f"the input `{self._names[number]}` of a compiled graph")
        if (tensor.shape, tensor.device) != (shape, self._device):
            found, wanted = f"{list(tensor.shape)} on {tensor.device}", list(shape)
            message = f"{what} is {found}, and was compiled as {wanted} on {self._device}. Call torch.compiler.reset()"
            raise PyptoRtError(RuntimeError(message))
        steps = zip(shape, strides, tensor.stride(), strict=True)
        is_laid_out = not is_lazy(tensor) and all(size == 1 or a == b for size, a, b in steps)
        if not tensor.numel() or (is_laid_out and tensor.dtype is dtype):
            return tensor
        copy = _allocated(shape, strides, dtype, self._device)
        once = tuple(slice(None) if stride else slice(1) for stride in strides)  # an expanded axis holds one element
        copy[once].copy_(computed(tensor)[once])
        return copy

    def _launcher(self, samples: Sequence[torch.Tensor], executable: Executable) -> Callable[..., Any]:
        """Returns `_call_slowly` written out for inputs like these. It gives NotImplemented for any others."""
        source, signature = Source(), self.kernel.signature
        names = {var: f"v{number}" for number, var in enumerate([*self._symbols, *self._numbers])}
        source.namespace |= SIZE_FUNCTIONS
        frozen = set(self._program.frozen if isinstance(self._program, FrozenProgram) else ())

        def shown(extents: Sequence[Expr]) -> str:
            return f"({''.join(f'{each.show(names.__getitem__)}, ' for each in extents)})"

        owner, flag = torch_internals.IS_PROFILING
        watchers = (
            f"{source.name(launches.thread)}.hook",
            f"{source.name(owner)}.{flag}",
            source.name(timing.open_profiles),
        )
        source.require(f"not ({' or '.join(watchers)})")
        source.lines.append(f"[{', '.join(names[var] for var in self._symbols)}] = sizes")
        for var in itertools.compress(self._numbers, self._are_floats):
            source.lines.append(f"{names[var]} = {source.name(_as_bits)}({names[var]}, True)")
        for number, (sample, layout) in enumerate(zip(samples, self._inputs, strict=True)):
            if number in frozen:  # the same tensor comes at every call, and nothing else can reach it
                source.namespace[f"f{number}"] = sample.data_ptr(), sample.data_ptr() + span_of(sample), sample
            elif not _read(source, number, sample, layout, shown):
                return lambda *_: NotImplemented
        if any(self._written):
            spans = (f"f{number}" for number in range(len(samples)))
            source.require(f"{source.name(_are_apart)}([{', '.join(spans)}], {source.name(self._written)})")
            written = "".join(f"t{number}, " for number in itertools.compress(itertools.count(), self._written))
            source.lines.append(f"{source.name(torch_internals.mark_written)}(({written}))")
        allocate, device = source.name(torch.empty_strided), source.name(self._device)
        for number, (dtype, shape, strides, _) in enumerate(self._outputs):
            kind = f"dtype={source.name(to_torch(dtype))}, device={device}"
            source.lines.append(f"r{number} = {allocate}({shown(shape)}, {shown(strides)}, {kind})")
        inputs, results = [f"t{n}" for n in range(len(samples))], [f"r{n}" for n in range(len(self._outputs))]
        source.require(*(f"type({each}) is {source.name(torch.Tensor)}" for each in results[:1]))  # and not a mode's
        pointers = [
            str(each.data_ptr()) if number in frozen else f"f{number}[0]" for number, each in enumerate(samples)
        ]
        pointers += (f"{each}.data_ptr()" for each in results)
        pointers += (str(each.data_ptr()) for each in self._kept_by(executable))
        arguments = ", ".join([*pointers, *map(names.__getitem__, signature.variables)])
        source.lines.append(
            f"if status := {source.name(executable)}({arguments}): {source.name(self.kernel.fail)}(status)"
        )
        source.lines.append(f"return [{', '.join(results)}]")
        return source.function(["sizes", *inputs, *map(names.__getitem__, self._numbers)])


def _read(source: Source, number: int, sample: torch.Tensor, layout: GraphLayout, shown: Callable[..., str]) -> bool:
    """Writes the lines that test an input and take its addresses. Returns False if no native reader takes it."""
    shape = [each.const if each.is_const else None for each in layout.shape]
    pairs = zip(layout.shape, layout.strides, strict=True)
    strides = [] if sample.is_contiguous() else [stride if extent != ONE else None for extent, stride in pairs]
    known = tuple(each.const if each and each.is_const else None for each in strides)
    if read := tensor_readers.reader(sample, shape, known):
        source.require(f"(f{number} := {source.name(read)}(t{number}))")
        source.require(*[f"f{number}[2] == {shown(layout.shape)}"] * (None in shape))
        dynamic = ((axis, each) for axis, each in enumerate(strides) if each and not each.is_const)
        source.require(*(f"(f{number}[3][{axis}],) == {shown([each])}" for axis, each in dynamic))
    return read is not None


def _are_apart(spans: Sequence[tuple[Any, ...]], written: Sequence[bool]) -> bool:
    """Whether no input that is written overlaps another. Each span begins with its first address and its end."""
    reach = reach_of_written = 0
    for (start, end, *_), is_written in sorted(zip(spans, written, strict=True), key=lambda pair: pair[0][0]):
        if start < (reach if is_written else reach_of_written):
            return False
        reach, reach_of_written = max(reach, end), max(reach_of_written, end * is_written)
    return True


def _allocated(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return require_memory(torch.empty_strided(shape, strides, dtype=dtype, device=device), "a result")


def _as_bits(number: Any, is_float: bool) -> int:
    bits: int = struct.unpack("q", struct.pack("d", number))[0] if is_float else number
    return bits
