"""What happens around every method, operator and torch function that a kernel calls on its tensors.

- Results of a tensor that is torch's own (see `Declaration.is_torchs`) are torch's too.
- Results of known tensors are known. If a kernel cannot compute one, torch does, while compiling.
- Autocast converts the operands.
- A call that only gives empty tensors records nothing but their shapes.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pypto.error import PyptoError
from pypto.ir.dtype import TORCH_DTYPES
from pypto.language import hidden, recording
from pypto.language.scalars.floats import is_run_time
from pypto.language.scalars.kinds import RunTimeNumber
from pypto.language.tensor import known
from pypto.language.tensor.known import KnownValues, LazyValue
from pypto.language.tensor.tensor import Tensor, empty_tensor
from pypto.language.torch_spellings import autocast, factories, sharing
from pypto.language.torch_spellings.arguments import AnyFunction, Arguments, tensors_in
from pypto.language.torch_spellings.empties import is_empty
from pypto.language.torch_spellings.requirements import torch_shape
from pypto.runtime import torch_internals
from pypto.runtime.dtypes import dtype_from, to_torch

Record = Callable[[Sequence[Any], Arguments], Any]

_WRITERS = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"))}
_WRITERS |= {f"__i{name}__" for name in ("and", "or", "xor", "lshift", "rshift", "matmul")}
_REFUSALS = PyptoError, TypeError, NotImplementedError


def call(
    name: str,
    in_torch: AnyFunction,
    record: Record,
    args: Sequence[Any],
    kwargs: Arguments,
    record_as_torchs: Record | None = None,
    autocast_as: str = "",
) -> Any:
    """Returns `record(args, kwargs)`. `in_torch` is the same call on torch's tensors.

    `record_as_torchs` takes the place of `record` if an operand is torch's own. `autocast_as` is the operator's
    name in autocast's lists.
    """
    recorder = recording.active()
    if recorder is None or recorder.is_in_operator:
        return record(args, kwargs)
    args, kwargs = hidden.as_operands(args, kwargs)
    operands = tensors_in([*args, *kwargs.values()])
    is_torchs = not operands or any(each.declared.is_torchs for each in operands)
    has_target = kwargs.get("out") is not None or kwargs.get("inplace")
    run = _keeping_known if is_torchs and not has_target else _allowing_empties
    recorder.is_in_operator = True
    try:
        chosen = record_as_torchs if is_torchs and record_as_torchs else record
        result = run(name, in_torch, lambda *given: chosen(*autocast.applied(autocast_as, *given)), args, kwargs)
    finally:
        recorder.is_in_operator = False
    for each in tensors_in([result]) if is_torchs or any(map(is_empty, operands)) else ():
        if not any(each is operand for operand in operands):
            each.declared.is_torchs |= is_torchs or is_empty(each)
    return result


def _is_writer(name: str) -> bool:
    return name in _WRITERS or (name.endswith("_") and not name.endswith("__"))


def _allowing_empties(name: str, in_torch: AnyFunction, record: Record, args: Sequence[Any], kwargs: Arguments) -> Any:
    """Records a call. Where that is refused, and torch would give no elements, returns what torch would."""
    try:
        return record(args, kwargs)
    except PyptoError:
        given = known.leaves((args, kwargs))
        has_zero = any(is_empty(x) if isinstance(x, Tensor) else type(x) is int and not x for x in given)
        if not (has_zero or name in ("__getitem__", "diff", "diag", "diagonal")):
            raise
        shapes = _on_zeros("meta", in_torch, args, kwargs)
        results = shapes if isinstance(shapes, list | tuple) else [shapes]
        if not results or not all(isinstance(each, torch.Tensor) and not each.numel() for each in results):
            raise
        if _on_zeros("cpu", in_torch, args, kwargs) is None:  # which is stricter
            raise
    empties = [empty_tensor(each.shape, dtype_from(each.dtype)) for each in results]
    if _is_writer(name):
        return args[0]
    return type(shapes)(empties) if isinstance(shapes, list | tuple) else empties[0]


def _on_zeros(device: str, function: AnyFunction, args: Sequence[Any], kwargs: Arguments) -> Any:
    """Returns the result on tensors of zeros, or None if torch refuses those."""

    def zeros(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return torch.zeros([*map(operator.index, torch_shape(leaf))], dtype=to_torch(leaf.dtype), device=device)

    try:
        with torch_internals.without_overrides():
            args, kwargs = known.for_torch(known.mapped(zeros, (args, kwargs)))
            return function(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError, PyptoError):
        return None


def _keeping_known(name: str, in_torch: AnyFunction, record: Record, args: Sequence[Any], kwargs: Arguments) -> Any:
    """Records a call. If all its operands are known, so is what it gives or writes."""
    values = known.deferred((args, {key: each for key, each in kwargs.items() if key != "device"}))
    if values is None:
        return _allowing_empties(name, in_torch, record, args, kwargs)
    (given, keywords), recorder = values, recording.current()
    state, value = recorder.state(KnownValues), LazyValue(in_torch, *given, **keywords)
    count = state.unrepeatable
    try:
        with recording.unobserved():  # Ascend lets torch do this
            result = _allowing_empties(name, in_torch, record, args, kwargs)
    except _REFUSALS as refusal:
        if not _is_writer(name):
            return _as_constants(_by_torch(value, refusal))
        result = args[0]
        updated = LazyValue(_updated, in_torch, *given, **keywords)
        sharing.written(_as_constants(_by_torch(updated, refusal)), result)
    if state.unrepeatable != count:
        if recorder.observer:
            recorder.observer.note_spelling(f"torch's `{name}`", name)
        return result
    if _is_writer(name):
        known.update(args[0], in_torch, *given[1:], **keywords)
    elif isinstance(result, RunTimeNumber) and is_run_time(result):
        return value.value()
    else:
        _attach(result, args, functools.partial(_on, in_torch, given[1:], keywords), value)
    return result


def _by_torch(value: LazyValue, refusal: Exception) -> Any:
    """Has torch compute what a kernel cannot. The refusal stands if torch fails too, or draws random numbers."""
    with torch_internals.without_overrides(), contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
        before, result = torch.get_rng_state(), value.value()
        if torch.get_rng_state().equal(before):
            return result
    raise refusal


def _as_constants(result: Any) -> Any:
    """Returns what torch has computed, with known tensors for those of torch's that a kernel can have."""
    if isinstance(result, tuple):
        return type(result)([*map(_as_constants, result)])
    if not isinstance(result, torch.Tensor):
        return result
    if result.dtype not in TORCH_DTYPES.values():
        return known.copy_for_program(result)
    known.attach(tensor := factories.constant(known.copy_for_program(result)), LazyValue(torch.clone, result))
    return tensor


def _updated(write: AnyFunction, old: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    write(new := old.clone(), *args, **kwargs)
    return new


def _on(function: AnyFunction, others: Sequence[Any], keywords: Arguments, first: torch.Tensor) -> Any:
    return function(first, *known.for_torch(others), **known.for_torch(keywords))


def _attach(result: Any, args: Sequence[Any], from_first: AnyFunction, value: LazyValue) -> None:
    """Makes each new tensor in `result` known. `from_first` computes the result from the first operand."""
    if isinstance(result, list | tuple):
        for number, each in enumerate(result):
            part = functools.partial(lambda n, first: from_first(first)[n], number)
            _attach(each, args, part, LazyValue(operator.getitem, value, number))
    elif isinstance(result, Tensor) and not result.declared.known:
        first = args[0].contents if args and isinstance(args[0], Tensor) else None
        if any(each is first for each in known.bases_of(result.contents)):
            known.attach_view(result, args[0], from_first)
        else:
            known.attach(result, value)
