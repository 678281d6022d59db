"""The builder's arguments are raw memory. One that is too small, or laid out in NZ blocks, is read through a copy."""

from __future__ import annotations

import math
import warnings

import torch

from pypto.backends.scratch import aligned
from pypto.error import PyptoRtError, PyptoWarning
from pypto.ir.nodes import Buffer
from pypto.language.tensor.margins import BLOCK_BITS, BLOCK_ROWS
from pypto.runtime import dtypes, routing
from pypto.runtime.torch_tensors import copy_bytes, is_nz

_STRIP = BLOCK_BITS // 8  # bytes


class HostCopy:
    """`tensor` has `size` bytes: those of `source`, and then zeros."""

    def __init__(self, source: torch.Tensor, size: int) -> None:
        self._source = source
        self.tensor = torch.zeros(size, dtype=torch.uint8, device=routing.memory_of(source.device))
        self.load()

    def load(self) -> None:
        copy_bytes(self.tensor, self._source, self._source.nbytes)

    def store(self) -> None:
        copy_bytes(self._source, self.tensor, self._source.nbytes)


class _Unblocked(HostCopy):
    """`tensor` has the rows of matrices that `source` holds as strips of 32 bytes, each from its top row down."""

    def __init__(self, source: torch.Tensor, count: int, rows: int, width: int, stored_rows: int) -> None:
        shape = count, -(-width // _STRIP), stored_rows, _STRIP
        self._blocks = torch.empty(shape, dtype=torch.uint8, device=routing.memory_of(source.device))
        self._shape = count, rows, width
        super().__init__(source, count * rows * width)

    def _strips(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns each strip as it lies in `tensor`, and in the blocks."""
        pairs = zip(torch.split(self.tensor.view(self._shape), _STRIP, -1), self._blocks.unbind(1), strict=False)
        return [(plain, blocked[:, : plain.shape[1], : plain.shape[2]]) for plain, blocked in pairs]

    def load(self) -> None:
        copy_bytes(self._blocks, self._source, self._blocks.nbytes)
        for plain, blocked in self._strips():
            plain.copy_(blocked)

    def store(self) -> None:
        for plain, blocked in self._strips():
            blocked.copy_(plain)
        copy_bytes(self._source, self._blocks, self._blocks.nbytes)


def copy_for(parameter: Buffer, shape: list[int], source: torch.Tensor, is_declared_nz: bool) -> HostCopy | None:
    """Returns the copy through which a parameter of `shape` reads `source`, if it needs one."""
    if is_declared_nz and len(shape) > 1 and not is_nz(source):  # a tagged tensor is row-major here
        return _unblocked(parameter, shape, source)
    if not source.is_contiguous() and tuple(shape) != dtypes.extents_of(source, parameter.dtype):
        message = f"the argument for `{parameter.name}` is not contiguous, so it must have the declared shape {shape}"
        raise PyptoRtError(ValueError(message))
    if (size := _bytes_in(parameter, math.prod(shape))) <= source.nbytes:
        return None
    warnings.warn(  # Ascend runs this unchecked
        f"`{parameter.name}` is {parameter.dtype.label}{shape}, but its argument has only {source.nbytes} bytes. "
        "The rest reads as zero, and is not written",
        PyptoWarning,
        stacklevel=2,
    )
    return HostCopy(source, size)


def _bytes_in(parameter: Buffer, count: int) -> int:
    return (count + 1) // 2 if parameter.is_packed else count * parameter.dtype.bytes


def _unblocked(parameter: Buffer, shape: list[int], source: torch.Tensor) -> HostCopy:
    """The size of `source` tells whether its strips are filled up to whole blocks of 16 rows."""
    count, rows, width = math.prod(shape[:-2]), shape[-2], _bytes_in(parameter, shape[-1])
    sizes = {count * each * int(aligned(width, _STRIP)): each for each in (int(aligned(rows, BLOCK_ROWS)), rows)}
    has_its_sizes = parameter.is_static or source.dim() == len(shape)
    if source.nbytes not in sizes or not source.is_contiguous() or not has_its_sizes:
        message = (
            f"`{parameter.name}` is NZ, so its argument must be {max(sizes)} contiguous bytes, in strips of {_STRIP} "
            f"bytes of each row, with the axes of {shape} if one is dynamic. For a row-major tensor, declare it ND, "
            "or pass `torch_npu.npu_format_cast(t.npu(), 29)`"
        )
        raise PyptoRtError(ValueError(message))
    return _Unblocked(source, count, rows, width, sizes[source.nbytes])
