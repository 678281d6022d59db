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
from pypto.language.methods.conversions import PLACEMENT
from pypto.language.recording import Recorder
from pypto.language.regions import Region
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.tensor import Tensor, zero_dim_of
from pypto.language.torch_spellings.arguments import tensors_in

T = TypeVar("T")

# The attributes that Ascend's tensors lack or that fail there, and that no spelling reports.
_ATTRIBUTES = {"where": "failing_method", "lrelu": "failing_method", "tolist": "tensor_as_scalar"}
_ATTRIBUTES |= dict.fromkeys(["device", *PLACEMENT], "placement")
# The rows that an operation notes of its arguments. Any other that it notes is about its own workings.
_OF_OPERANDS = {"whole_axis", "scalar_operand", "float_quotient", "resizing_move"}


class TensorType(NamedTuple):
    """A tensor, as it was at the call."""

    dtype: DataType
    shape: tuple[int, ...]  # with 0 for an extent that is known only at run time
    is_nz: bool

    @property
    def splits_nz_blocks(self) -> bool:
        *_, rows, columns = 0, *self.shape
        return self.is_nz and (rows % 16 != 0 or columns * self.dtype.bits % 256 != 0)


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
        self.extensions: dict[tuple[str, str, Location], None] = {}  # rows, each with a name
        self.spellings: dict[tuple[str, str, Location], None] = {}  # labels, each with torch's name
        self._emptied: dict[int, Region] = {}  # where each tensor, by its id, was moved into a local
        self._running = ""  # an operation, whose parts are no calls of the program's
        self._recorder, recorder.observer = recorder, self

    def note_extension(self, row: str, name: str = "") -> None:
        if (self._running, row) != ("full", "scalar_operand") and (not self._running or row in _OF_OPERANDS):
            self.extensions[row, name, self._recorder.here()] = None

    def note_spelling(self, label: str, name: str) -> None:
        if not self._running:
            self.spellings[label, name, self._recorder.here()] = None

    def note_attribute(self, tensor: Tensor, name: str) -> None:
        if name in _ATTRIBUTES and not tensor.declared.is_torchs:
            self.note_extension(_ATTRIBUTES[name], name)
        elif name == "shape" and tensor.contents.storage is not None:
            if not tensor.contents.is_local and zero_dim_of(tensor) is ZeroDim.IN_METHODS_TOO:
                self.note_extension("zero_dim_shape")
            elif isinstance(kind := _frozen(tensor), TensorType) and kind.splits_nz_blocks:
                self.note_extension("nz_shape")

    def note_move(self, source: Tensor, target: Tensor) -> None:
        self._note_use(source)
        self._emptied.pop(target.id, None)
        if target.contents.is_local and not self._running:
            self._emptied[source.id] = self._recorder.region

    def _note_use(self, tensor: Tensor) -> None:
        if (region := self._emptied.get(tensor.id)) and region.is_open:  # the other arm of a branch still has it
            self.note_extension("use_after_move")

    def call(self, operation: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        if self._running:
            return operation(*args, **kwargs)
        call = None
        for each in tensors_in([*args, *kwargs.values()]):
            self._note_use(each)
        with contextlib.suppress(PyptoError, TypeError):  # the operation will refuse such arguments itself
            bound = inspect.signature(operation).bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = {name: _frozen(value) for name, value in bound.arguments.items()}
            tiles = map(options.lookup, ("vec_tile_shapes", "cube_tile_shapes", "conv_tile_shapes", "matrix_size"))
            name = "div" if operation.__name__ == "quotient" else operation.__name__
            call = OperationCall(name, self._recorder.here(), arguments, *tiles)
        self._running = operation.__name__
        try:
            result = operation(*args, **kwargs)
        finally:
            self._running = ""
        if call:
            call.results = list(_types_in(_frozen(result)))
            self.calls.append(call)
        return result
