"""A log of the public operations that a kernel calls. Ascend's limits are about those, which the IR hides."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from pypto.error import PyptoError
from pypto.ir.dtype import DataType
from pypto.ir.location import Location
from pypto.language import options
from pypto.language.enums import TileOpFormat
from pypto.language.recording import Recorder
from pypto.language.tensor.tensor import Tensor

T = TypeVar("T")


class TensorType(NamedTuple):
    """A tensor, as it was at the call."""

    dtype: DataType
    shape: tuple[int, ...]  # with 0 for an extent that is known only at run time
    is_nz: bool


@dataclass
class OperationCall:
    name: str
    location: Location
    arguments: dict[str, Any]  # in the order of the signature, with a `TensorType` for each tensor
    vector_tile: list[int]
    cube_tile: options.CubeTile
    conv_tile: options.ConvTile
    matrix_size: list[int]
    results: list[TensorType] = field(default_factory=list)

    def __getitem__(self, parameter: str) -> Any:
        return self.arguments.get(parameter)

    @property
    def inputs(self) -> list[TensorType]:
        return list(_types_in(self.arguments))

    @property
    def tensors(self) -> list[TensorType]:
        return self.inputs + self.results

    @property
    def first(self) -> TensorType:
        return self.tensors[0]

    @property
    def rank(self) -> int:
        return len(self.first.shape)


def _frozen(value: object) -> object:
    if isinstance(value, Tensor):
        shape = tuple(max(extent, 0) if isinstance(extent, int) else 0 for extent in value.shape)
        return TensorType(value.dtype, shape, value.format is TileOpFormat.TILEOP_NZ) if shape else None
    if isinstance(value, dict):
        return {key: _frozen(each) for key, each in value.items()}
    return [_frozen(each) for each in value] if isinstance(value, list | tuple) else value


def _types_in(value: object) -> Iterator[TensorType]:
    if isinstance(value, TensorType):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _types_in(each)


class CallLog:
    """Makes itself the recorder's observer, which is then handed each call of an operation."""

    def __init__(self, recorder: Recorder) -> None:
        self.calls: list[OperationCall] = []
        self.extensions: dict[tuple[str, str, Location], None] = {}
        self._recorder, recorder.observer = recorder, self

    def note_extension(self, what: str, remedy: str) -> None:
        self.extensions[what, remedy, self._recorder.here()] = None

    def call(self, operation: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        call = None
        with contextlib.suppress(PyptoError, TypeError):  # the operation will refuse such arguments itself
            bound = inspect.signature(operation).bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = {name: _frozen(value) for name, value in bound.arguments.items()}
            tiles = map(options.lookup, ("vec_tile_shapes", "cube_tile_shapes", "conv_tile_shapes", "matrix_size"))
            name = "div" if operation.__name__ == "quotient" else operation.__name__
            call = OperationCall(name, self._recorder.here(), arguments, *tiles)
        self._recorder.observer = None  # the operations that this one is made of are no calls of the program's
        try:
            result = operation(*args, **kwargs)
        finally:
            self._recorder.observer = self
        if call:
            call.results = list(_types_in(_frozen(result)))
            self.calls.append(call)
        return result
