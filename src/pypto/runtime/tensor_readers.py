"""Native readers of torch tensors, for warm calls.

They use torch's stable C interface, and two private facts: where a Python tensor holds its C++ one, and where that
holds its dispatch keys. Both are found by searching tensors whose answers Python gives, and each reader is tried on a
tensor first. Where any of that fails there is no reader, and calls are checked in Python, which is only slower.
"""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pypto import forks
from pypto.backends.cpu.runtime import process
from pypto.ir.views import KnownStrides
from pypto.runtime import routing, torch_internals
from pypto.runtime.torch_tensors import span_of

Reader = Callable[[object], tuple[Any, ...]]

_WORD = 8
_IMPL_BYTES = 256  # more than any `TensorImpl` so far. The search stops at the keys, which are its last field
_STORAGE_BYTES = 48  # within which a `StorageImpl` has its address, and from there its size
_INLINE_RANK = 5  # up to which the sizes and the strides lie in the `TensorImpl`


class Layout(NamedTuple):
    handle_offset: int
    keys_offset: int
    keys_mask: int  # leaves out those that a tensor of inference mode lacks, which are nothing to a kernel


def reader(sample: torch.Tensor, shape: Sequence[int | None], strides: KnownStrides) -> Reader | None:
    """Returns a reader of tensors like `sample`, with these sizes and strides where they are not None.

    The reader returns () for any other object. Otherwise it returns the address and the end; the shape too, if some of
    it is free; and the shape and the strides of a view.
    """
    is_plain = type(sample) in (torch.Tensor, torch.nn.Parameter)  # another class may give its own answers
    is_here = routing.compiles_for_host() and routing.memory_of(sample.device) == routing.HOST
    if not (is_plain and is_here and len(shape) == sample.dim() and (layout := probe())):
        return None
    with forks.importing:
        from pypto.backends.cpu.compiler import tensor_reader
        from pypto.backends.cpu.runtime.tensors import Expected

    gives_shape = bool(strides) or None in shape
    expected = Expected(
        python_type=id(type(sample)),
        **layout._asdict(),
        keys=_keys(sample) & layout.keys_mask,
        dtype=_dtype_code(id(sample) + layout.handle_offset),
        device_index=-1 if sample.device.index is None else sample.device.index,
        element_bytes=sample.element_size(),
        is_strided=bool(strides),
        gives_shape=gives_shape,
        rank=len(shape),
    )
    read = tensor_reader(expected.packed(shape, strides or [None] * len(shape)))
    answers = sample.data_ptr(), sample.data_ptr() + span_of(sample), sample.shape, sample.stride()
    return read if read(sample) == answers[: 2 + gives_shape + bool(strides)] else None


def recaller(addresses: Sequence[int], objects: Sequence[object]) -> Reader:
    """Returns a function that gives `objects` while the words at these addresses are as now, and otherwise ().

    It holds no reference. Each word, and each object, must last for as long as the words before it are unchanged.
    """
    with forks.importing:
        from pypto.backends.cpu.compiler import tensor_reader
        from pypto.backends.cpu.runtime.tensors import RECALL

    pairs = (each for address in addresses for each in (address, word_at(address)))
    return tensor_reader(array.array("q", [len(addresses), len(objects), *pairs, *map(id, objects)]).tobytes(), RECALL)


def word_at(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def words_of(tensor: torch.Tensor) -> list[int] | None:
    """Returns the addresses of all the words that a reader goes by, each after the one that points to it."""
    layout, offsets = probe(), _storage_offsets()
    if not (layout and offsets and tensor.dim() <= _INLINE_RANK):
        return None
    impl, (field, data, size) = torch_internals.impl_address(tensor), offsets
    storage = word_at(impl + field)
    in_python = id(tensor) + _WORD, id(tensor) + layout.handle_offset  # its class, and its `TensorImpl`
    in_impl = range(impl + field, impl + layout.keys_offset + 1, _WORD)
    return [*in_python, *in_impl, *range(storage + data, storage + size + 1, _WORD)]


@functools.cache
def _storage_offsets() -> tuple[int, int, int] | None:
    """Returns where a `TensorImpl` keeps its storage, and where that keeps its address and its size.

    The sizes, the strides and the offset must lie between the first and the dispatch keys.
    """
    view, layout = torch.empty(1001, device="cpu").as_strided([2, 3, 5, 7, 11], [13, 17, 19, 23, 29], 31), probe()
    impl, storage = torch_internals.impl_address(view), torch_internals.storage_address(view)
    try:
        field = _find(storage, impl, layout.keys_offset if layout else 0)
        for number in (*view.shape, *view.stride(), view.storage_offset()):
            _find(int(number), impl + field, layout.keys_offset - field if layout else 0)
        data = _find(view.untyped_storage().data_ptr(), storage, _STORAGE_BYTES)
        return field, data, data + _find(view.untyped_storage().nbytes(), storage + data, _STORAGE_BYTES)
    except LookupError:
        return None


@functools.cache
def probe() -> Layout | None:
    """Returns where this torch keeps a tensor's fields, or None if the search for them fails."""
    try:
        plain, inferred = torch.inference_mode(False)(_example)(), torch.inference_mode()(_example)()
        examples = plain, inferred, negated = plain, inferred, torch_internals.lazily_negated(plain)
        offsets, mask = {_offsets_in(each) for each in examples}, ~(_keys(plain) ^ _keys(inferred))
    except (AttributeError, LookupError):
        return None
    shows_laziness = (_keys(plain) ^ _keys(negated)) & mask
    return Layout(*offsets.pop(), mask) if len(offsets) == 1 and shows_laziness else None


def _offsets_in(tensor: torch.Tensor) -> tuple[int, int]:
    impl = torch_internals.impl_address(tensor)
    return _find(impl, id(tensor), torch_internals.python_tensor_bytes()), _find(_keys(tensor), impl, _IMPL_BYTES)


def _find(word: int, start: int, size: int) -> int:
    for offset in range(0, size, _WORD):
        if word_at(start + offset) == word:
            return offset
    raise LookupError(word)


def _keys(tensor: torch.Tensor) -> int:
    return ctypes.c_int64(torch_internals.dispatch_keys(tensor)).value


def _example() -> torch.Tensor:
    return torch.empty(1, device="cpu")


def _dtype_code(handle: int) -> int:
    get = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(process.symbols()["aoti_torch_get_dtype"])
    get(handle, ctypes.byref(code := ctypes.c_int32(-1)))
    return code.value
