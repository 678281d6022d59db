"""A record of the public operations that a kernel calls, which is what Ascend's limits are about.

The IR no longer shows them. They are observed through Python's profiling hook, so a trace that nobody is checking
pays nothing, and a new operation needs no line here.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pypto.error import PyptoError
from pypto.ir.dtype import DataType
from pypto.ir.location import Location
from pypto.language import ops, options, recorder
from pypto.language.enums import TileOpFormat
from pypto.language.ops import attention, matrix
from pypto.language.tensor import Tensor


class Operand(NamedTuple):
    """A tensor, as it was at the call."""

    dtype: DataType
    shape: tuple[int, ...]  # with 0 for an extent that is known only at run time
    is_nz: bool


@dataclass
class Call:
    name: str
    location: Location
    arguments: dict[str, Any]  # in the order of the signature, with an `Operand` for each tensor
    vector_tile: list[int]
    cube_tile: options.CubeTile
    conv_tile: options.ConvTile
    matrix_size: list[int]
    results: list[Operand] = field(default_factory=list)

    def __getitem__(self, parameter: str) -> Any:
        return self.arguments.get(parameter)

    @property
    def inputs(self) -> list[Operand]:
        return list(_operands_in(self.arguments))

    @property
    def tensors(self) -> list[Operand]:
        return self.inputs + self.results

    @property
    def first(self) -> Operand:
        return self.tensors[0]

    @property
    def rank(self) -> int:
        return len(self.first.shape)


def _frozen(value: object) -> object:
    if isinstance(value, Tensor):
        shape = tuple(max(extent, 0) if isinstance(extent, int) else 0 for extent in value.shape)
        return Operand(value.dtype, shape, value.format is TileOpFormat.TILEOP_NZ) if shape else None
    if isinstance(value, dict):
        return {key: _frozen(each) for key, each in value.items()}
    return [_frozen(each) for each in value] if isinstance(value, list | tuple) else value


def _operands_in(value: object) -> Iterator[Operand]:
    if isinstance(value, Operand):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _operands_in(each)


@functools.cache
def _operations() -> dict[CodeType, str]:
    functions = [getattr(ops, name) for name in ops.__all__]
    functions += [attention.gather_in_l1, attention.gather_in_ub, matrix.transposed_batchmatmul]
    functions += [attention.online_softmax, attention.online_softmax_update]
    return {function.__code__: function.__name__ for function in functions} | {ops.binary.quotient.__code__: "div"}


class _Observer:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._recorder: recorder.Recorder | None = None
        self._running: tuple[FrameType, Call] | None = None  # what this one calls in turn is our own business

    def __call__(self, frame: FrameType, event: str, result: object) -> None:
        if event == "call" and not self._running and frame.f_code in _operations():
            with contextlib.suppress(PyptoError):  # the operation will refuse that tensor itself
                self._begin(frame)
        elif event == "return" and self._running and self._running[0] is frame:
            call, self._running = self._running[1], None
            if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):  # raising is a "return" too
                call.results = list(_operands_in(_frozen(result)))
                self.calls.append(call)

    def _begin(self, frame: FrameType) -> None:
        if (recording := recorder.active()) is None:
            return
        if recording is not self._recorder:  # the front end has started over
            self._recorder = recording
            self.calls.clear()
        code = frame.f_code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        arguments = {name: _frozen(frame.f_locals[name]) for name in names}
        tiles = map(options.lookup, ("vec_tile_shapes", "cube_tile_shapes", "conv_tile_shapes", "matrix_size"))
        self._running = frame, Call(_operations()[code], recording.here(), arguments, *tiles)


@contextlib.contextmanager
def observing() -> Iterator[list[Call]]:
    """Collects the calls of the kernel that this thread records inside the block."""
    observer, previous = _Observer(), sys.getprofile()
    sys.setprofile(observer)
    try:
        yield observer.calls
    finally:
        sys.setprofile(previous if callable(previous) else None)  # a profiler written in C cannot be put back
