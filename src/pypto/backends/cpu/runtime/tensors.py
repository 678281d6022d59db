"""Checks a torch tensor and reads where it lies, in one call from Python. Asked from Python, that takes ten."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.ir.dtype import INT32, INT64, UINT8, DataType

READ, RECALL = "tensors.read", "tensors.recall"

_ANY = -1


class Expected(NamedTuple):
    """What a tensor must be, and where to look. In memory, a size and a stride for each axis follow."""

    python_type: int  # its address
    handle_offset: int  # of the `at::Tensor` in the Python object
    keys_offset: int  # of the dispatch keys in the `TensorImpl`
    keys_mask: int
    keys: int
    dtype: int  # torch's code
    device_index: int
    element_bytes: int
    is_strided: int
    gives_shape: int
    rank: int

    def packed(self, shape: Sequence[int | None], strides: Sequence[int | None]) -> bytes:
        """Returns the record that the reader takes. None stands for any size or stride."""
        axes = [_ANY if x is None else x for axis in zip(shape, strides, strict=True) for x in axis]
        return struct.pack(f"{len(self)}q{len(axes)}q", *self, *axes)


def define(module: Module) -> None:
    """`read(expected, tensor)` gives its address and its end, then its shape and its strides if they are wanted.

    It gives () for any other object, and for a tensor whose storage does not reach to its end.
    """
    f = NativeFunction(module, returns="ptr")
    packed, tensor = f.pointers(2)
    record = f.call_pointer("PyBytes_AsString", packed)
    expected = Expected(*f.load_all(record, *[Value] * len(Expected._fields)))
    answer = f.stack(8)

    def require(condition: Value) -> None:
        with f.when(~condition):
            f.leave(f.call_pointer("PyTuple_New", 0))

    def ask(function: str, dtype: DataType = INT64) -> Value:
        """Calls a getter of torch's stable C interface on the tensor."""
        require(Value(f, f.call(function, handle, answer, returns="i32"), INT32).eq(0))
        return answer.load(dtype).convert(INT64)

    f.call("Py_DecRef", python_type := f.call_pointer("PyObject_Type", tensor))
    require(python_type.as_int().eq(expected.python_type))
    handle = tensor + expected.handle_offset
    # The keys tell the device and the layout, and whether it is lazy or a wrapper. Those may have no memory to ask for.
    require(((handle.load_pointer() + expected.keys_offset).load(INT64) & expected.keys_mask).eq(expected.keys))
    require(ask("aoti_torch_get_dtype", INT32).eq(expected.dtype))
    require(ask("aoti_torch_get_device_index", INT32).eq(expected.device_index))
    require(ask("aoti_torch_get_dim").eq(expected.rank))
    require(ask("aoti_torch_is_contiguous", UINT8).ne(expected.is_strided))
    sizes, strides = Pointer.of(ask("aoti_torch_get_sizes")), Pointer.of(ask("aoti_torch_get_strides"))
    count, last = f.cell(1), f.cell(0)
    with f.loop(0, expected.rank) as axis:
        size, stride = (each.at(axis, INT64).load(INT64) for each in (sizes, strides))
        fixed_size, fixed_stride = f.load_all(record.at(axis * 2 + len(expected), INT64), Value, Value)
        require(fixed_size.eq(_ANY) | size.eq(fixed_size))
        require(fixed_stride.eq(_ANY) | stride.eq(fixed_stride) | size.eq(1))
        count.set(count.get() * size)
        last.set(last.get() + (size - 1) * stride)
    span = count.get().eq(0).choose(0, last.get() + 1) * expected.element_bytes
    address = ask("torch_get_mutable_data_ptr")  # which first copies a storage that is shared until written
    offset = ask("aoti_torch_get_storage_offset") * expected.element_bytes
    require(span.eq(0) | (address.ne(offset) & (offset + span <= ask("aoti_torch_get_storage_size"))))

    result = _new_tuple(f, f.i64(2) + expected.gives_shape + expected.is_strided)
    for place, word in enumerate((address, address + span)):
        _set_item(f, result, place, f.call_pointer("PyLong_FromLongLong", word))
    as_tuple = f.module.add(_as_tuple(module))
    for place, is_wanted, words in ((2, expected.gives_shape, sizes), (3, expected.is_strided, strides)):
        with f.when(f.i64(is_wanted).ne(0)):
            _set_item(f, result, place, f.call_pointer(as_tuple, words, expected.rank))
    f.leave(result)
    module.add(f, READ)
    module.add(_recall(module), RECALL)


def _recall(module: Module) -> NativeFunction:
    """`recall(record, _)` gives a tuple of objects if some words of memory are as the record has them, and else ().

    The record has the numbers of words and of objects, each word's address and value, and the objects' addresses.
    The words are read in order, so each may vouch that the later ones, and the objects, are still there.
    """
    f = NativeFunction(module, returns="ptr")
    record = f.call_pointer("PyBytes_AsString", f.pointers(2)[0])
    words, objects = f.load_all(record, Value, Value)
    result = _new_tuple(f, objects)  # first, since it may run the garbage collector
    with f.loop(0, words) as number:
        address, value = f.load_all(record.at(number * 2 + 2, INT64), Pointer, Value)
        with f.when(address.load(INT64).ne(value)):
            f.call("Py_DecRef", result)
            f.leave(f.call_pointer("PyTuple_New", 0))
    with f.loop(0, objects) as number:
        f.call("Py_IncRef", item := record.at(words * 2 + 2 + number, INT64).load_pointer())
        _set_item(f, result, number, item)
    f.leave(result)
    return f


def _as_tuple(module: Module) -> NativeFunction:
    f = NativeFunction(module, returns="ptr")
    words, count = f.pointer(), f.integer()
    result = _new_tuple(f, count)
    with f.loop(0, count) as place:
        _set_item(f, result, place, f.call_pointer("PyLong_FromLongLong", words.at(place, INT64).load(INT64)))
    f.leave(result)
    return f


def _new_tuple(f: NativeFunction, length: Value) -> Pointer:
    result = f.call_pointer("PyTuple_New", length)
    with f.when(result.as_int().eq(0)):
        f.leave(result)
    return result


def _set_item(f: NativeFunction, target: Pointer, place: Value | int, item: Pointer) -> None:
    """Sets an item of a tuple. A null item means a `MemoryError`, so the function returns null."""
    with f.when(item.as_int().eq(0)):
        f.call("Py_DecRef", target)
        f.leave(item)
    f.call("PyTuple_SetItem", target, place, item, returns="i32")
