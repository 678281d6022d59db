"""The lines of a launcher that check its tensors: by a native reader where there is one, and otherwise in Python.

Of the tensor `t0`, they name the address `p0`, the end `e0`, the shape `s0`, and the strides `z0` if it has any.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pypto.frontend.parameters import Arguments
from pypto.ir import views
from pypto.ir.aliasing import AliasPattern
from pypto.ir.signature import Signature
from pypto.ir.views import KnownStrides
from pypto.runtime import tensor_readers
from pypto.runtime.formats import is_nz
from pypto.runtime.kernel import Kernel
from pypto.tracing.generated import Source

_MAX_PAIRS = 4096  # of arguments that a launcher tests for overlap one by one. Past that it sorts them


class Sample(NamedTuple):
    """An argument of the call that a launcher is made from, and what later ones must have in common with it."""

    number: int
    tensor: torch.Tensor
    shape: Sequence[int | None]  # None for a dynamic axis
    strides: KnownStrides
    is_written: bool


def samples(call: Arguments, pattern: AliasPattern, signature: Signature) -> Iterator[Sample]:
    for number, (tensor, kind) in enumerate(zip(call.tensors, call.types, strict=True)):
        pairs = zip(tensor.shape or (1,), kind.shape, strict=True)
        shape = [None if static is None else size for size, static in pairs]
        shape = shape if None in shape else [*tensor.shape]
        yield Sample(number, tensor, shape, pattern[number].strides, signature.written[number])


def require_natively(source: Source, samples: Iterable[Sample]) -> list[Sample]:
    """Gives those that are left to Python. No tracer sees these lines, and any object is safe with them."""
    unread = []
    for sample in samples:
        n, tensor, shape, strides, _ = sample
        if not (read := tensor_readers.reader(tensor, shape, strides)):
            unread.append(sample)
            continue
        names = "pesz" if strides else "pes" if None in shape else "pe"
        source.require(f"(found := {source.name(read)}(t{n}))")
        source.lines.append(f"{', '.join(f'{name}{n}' for name in names)} = found")
        if "s" not in names:
            source.namespace[f"s{n}"] = tensor.shape
        _require_the_rest(source, sample)
    return unread


def require_in_python(source: Source, samples: Sequence[Sample]) -> None:
    if samples:
        with source.refusing_on(RuntimeError):  # which sparse, nested and opaque tensors raise
            for sample in samples:
                for require in (_require_type, _require_strides, _require_memory, _require_the_rest):
                    require(source, sample)


def _require_type(source: Source, sample: Sample) -> None:
    t, s, tensor, shape = f"t{sample.number}", f"s{sample.number}", sample.tensor, sample.shape
    place = f"{t}.is_cpu" if tensor.is_cpu else f"{t}.device == {source.name(tensor.device)}"
    source.require(f"type({t}) is {source.name(type(tensor))}", f"{t}.dtype is {source.name(tensor.dtype)}", place)
    source.require(f"not {t}.is_neg()", *[f"not {t}.is_conj()"] * tensor.is_complex())
    if None in shape:
        fixed = (f"{s}[{axis}] == {size}" for axis, size in enumerate(shape) if size is not None)
        source.require(f"len({s} := {t}.shape) == {len(shape)}", *fixed)
    else:
        source.require(f"({s} := {t}.shape) == {source.name(tensor.shape)}")


def _require_strides(source: Source, sample: Sample) -> None:
    number, tensor, shape, known, _ = sample
    t, s, z, size = f"t{number}", f"s{number}", f"z{number}", tensor.element_size()
    dynamic = [f"{s}[{axis}]" for axis, extent in enumerate(shape) if extent is None]
    if known:
        source.require(f"not {t}.is_contiguous()")
        source.lines.append(f"{z} = {t}.stride()")
        source.require(*(f"({z}[{n}] == {x} or {s}[{n}] == 1)" for n, x in enumerate(known) if x is not None))
        reaches = (f"{f'({s}[{n}] - 1)' if x is None else x - 1} * {z}[{n}]" for n, x in enumerate(shape))
        span = f"(1 + {' + '.join(reaches)}) * {size}"
    else:
        source.require(f"{t}.is_contiguous()")
        span = " * ".join([*dynamic, str(size * math.prod(extent for extent in shape if extent is not None))])
    source.lines.append(f"p{number} = {t}.data_ptr(); e{number} = p{number} + {span}")


def _require_memory(source: Source, sample: Sample) -> None:
    """Its storage must reach to its end: it can be freed or shrunk under it."""
    p, e = f"p{sample.number}", f"e{sample.number}"
    source.lines.append(f"storage = t{sample.number}.untyped_storage()")
    source.require(f"((start := storage.data_ptr()) and {e} <= start + storage.nbytes() or {e} == {p})")


def _require_the_rest(source: Source, sample: Sample) -> None:
    """What no native reader checks."""
    n, tensor = sample.number, sample.tensor
    if not tensor.is_cpu:
        source.require(f"{source.name(is_nz)}(t{n}) is {is_nz(tensor)}")
    if sample.strides and sample.is_written:
        source.require(f"not {source.name(views.overlaps_itself)}(s{n}, z{n})")


def require_overlaps(source: Source, kernel: Kernel, pattern: AliasPattern, tensors: Sequence[torch.Tensor]) -> None:
    """Arguments that the executable holds to be one, or to be apart, must be so. It assumes nothing of the others."""
    written, count = kernel.signature.written, len(pattern)
    if count * sum(written) > _MAX_PAIRS:
        names = ", ".join(f"t{number}" for number in range(count))
        source.require(f"{source.name(kernel.pattern)}([{names}]) == {source.name(pattern)}")
        return

    def view(number: int) -> str:
        return f"(s{number}, z{number}, {tensors[number].element_size()})"

    for b, (group, origin, strides) in enumerate(pattern):
        if origin != b:
            source.require(f"p{b} == p{origin}", *[f"{view(b)} == {view(origin)}"] * bool(strides))
        for a in (a for a in range(b) if pattern[a].group != group and (written[a] or written[b])):
            tests = [f"e{a} <= p{b}", f"e{b} <= p{a}"]
            if strides and pattern[a].strides:
                tests.append(f"{source.name(_interleave)}(p{b} - p{a}, {view(a)}, {view(b)})")
            source.require(f"({' or '.join(tests)})")


@functools.lru_cache(maxsize=1024)
def _interleave(distance: int, a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return views.interleave(distance, views.View(*a), views.View(*b))
