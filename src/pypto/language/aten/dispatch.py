"""Runs a torch function on wrappers, and records each ATen operator that it comes to.

An operator takes the first of these that it has: its entry in the table; torch's composite kernel; torch's
decomposition. A form in place, with `out` or with `_copy` that has no entry is recorded by way of the plain form.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from pypto.error import FeError, PyptoError, runtime_error
from pypto.ir import expr as ex
from pypto.language import checks, padding, recording
from pypto.language.aten import decompositions, internals, spellings  # noqa: F401  they fill the table
from pypto.language.aten.functions import DECOMPOSED_SPELLINGS
from pypto.language.aten.internals import Operator
from pypto.language.aten.remedies import remedy_for
from pypto.language.aten.sizes import traced_value
from pypto.language.aten.table import OPERATORS, Entry
from pypto.language.aten.wrappers import Wrapper, empty, for_kernel, for_torch
from pypto.language.locations import is_ours
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings import autocast, sharing
from pypto.language.torch_spellings.arguments import AnyFunction, Arguments, bind, tensors_in
from pypto.language.torch_spellings.empties import is_empty
from pypto.language.torch_spellings.table import SPELLINGS, TorchSpelling
from pypto.runtime.torch_internals import without_autocast

_MOST_RECURSION = 3  # of one operator. A decomposition may call it on simpler arguments, but `prims` would never stop


def call(function: AnyFunction, name: str, args: Sequence[Any], kwargs: Arguments) -> Any:
    """Records `function(*args, **kwargs)`, and returns its result. It may be any torch function, or an operator."""
    mode = autocast.mode_in_force()
    with (
        without_autocast(),  # which would go by the device of the wrappers
        recording.as_extension(f"torch's `{name}`", name),
        internals.below_autograd(),
    ):
        dispatch = _Dispatch(name, tensors_in([*args, *kwargs.values()]), mode)
        try:
            return for_kernel(dispatch.run(function, for_torch([*args]), for_torch({**kwargs})))
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
            origin = traceback.extract_tb(error.__traceback__)[-1].filename
            if isinstance(error, PyptoError) or (is_ours(origin) and origin != internals.__file__):
                raise
            raise FeError(error) from None  # torch has refused the arguments


class _Dispatch:
    """One call of a torch function. `name` is the function's, and `operands` are the tensors that it was given."""

    def __init__(self, name: str, operands: Sequence[Tensor], mode: autocast.AutocastMode) -> None:
        self._name, self._operands, self._mode = name, operands, mode
        self._open: list[Operator] = []  # that are being decomposed, outermost first
        self._is_decomposing = False  # in Python, whose calls torch need not check
        self._must_check_padding = name.removesuffix("_") not in DECOMPOSED_SPELLINGS.split()

    def run(self, function: AnyFunction, args: Sequence[Any], kwargs: Arguments) -> Any:
        with internals.Interceptor(self._record):
            return internals.call(function, args, kwargs)

    def _record(self, op: Operator, args: Sequence[Any], kwargs: Arguments) -> Any:
        mode, name = self._mode, internals.name_of(op)
        if not self._is_decomposing and not internals.outputs_of(op) and mode.has_rule_for(name):
            args, kwargs = for_torch(mode.applied(name, for_kernel([*args]), for_kernel(kwargs)))
            self._mode = mode._replace(dtype=None)
            try:
                return self._record(op, args, kwargs)
            finally:
                self._mode = mode
        if self._open.count(op) < _MOST_RECURSION:
            for way in (self._by_entry, self._by_composite, self._by_decomposition, self._by_functional_form):
                if (result := way(op, args, kwargs)) is not NotImplemented:
                    return result
        return self._refuse(op)

    def _refuse(self, op: Operator) -> NoReturn:
        name = internals.name_of(op).removeprefix("prims.")
        cause = "" if name == self._name else f": it needs `{name}`"
        runtime_error(f"torch's `{self._name}` does not work in a kernel{cause}. {remedy_for(name)}")

    def _by_entry(self, op: Operator, args: Sequence[Any], kwargs: Arguments) -> Any:
        name = internals.name_of(op)
        keys = [] if internals.outputs_of(op) else [f"{name}.{internals.overload_of(op)}", name]
        for entry in (entry for key in keys for entry in OPERATORS.get(key, ())):
            self._require_whole(op)
            if (result := self._apply(entry, op, args, kwargs)) is not NotImplemented:
                return result
        return NotImplemented

    def _apply(self, entry: Entry, op: Operator, args: Sequence[Any], kwargs: Arguments) -> Any:
        if isinstance(entry, TorchSpelling):
            operands, keywords = for_kernel([*args]), for_kernel(kwargs)
            if not entry.takes(operands, keywords):
                return NotImplemented
            if entry.name not in SPELLINGS and not self._is_decomposing:
                _on_meta(op, args, kwargs)
            result = entry.call(f"torch's `{self._name}`", operands, keywords)
            return args[0] if entry.is_in_place else for_torch(result)
        return self._decomposed(op, entry, args, kwargs) if bind(entry, args, kwargs) else NotImplemented

    def _by_composite(self, op: Operator, args: Sequence[Any], kwargs: Arguments) -> Any:
        if (composite := internals.composite_of(op, _has_dynamic_sizes(args, kwargs))) is None or _is_an_update(op):
            return NotImplemented
        with self._inside(op):
            return self.run(composite, args, kwargs)

    def _by_decomposition(self, op: Operator, args: Sequence[Any], kwargs: Arguments) -> Any:
        if _is_an_update(op) or (decompose := internals.decomposition_of(op)) is None:
            return NotImplemented
        self._require_whole(op)
        return self._decomposed(op, decompose, args, kwargs)

    def _decomposed(self, op: Operator, decompose: AnyFunction, args: Sequence[Any], kwargs: Arguments) -> Any:
        """Runs a decomposition, which unlike a spelling leaves it to torch to refuse its arguments."""
        expected = _on_meta(op, args, kwargs)
        is_void = isinstance(expected, torch.Tensor) and not expected.numel()
        if is_void and not internals.may_return_operand(op) and not _has_dynamic_sizes(args, kwargs):
            return Wrapper.of(empty(expected.shape, expected.dtype))
        with self._inside(op, is_decomposing=True):
            result = self.run(decompose, args, kwargs)
        if result is NotImplemented or internals.may_return_operand(op):
            return result
        operands = [each.tensor for each in internals.leaves((args, kwargs)) if isinstance(each, Wrapper)]

        def own(each: Any) -> Any:
            is_shared = isinstance(each, Wrapper) and sharing.unshared(each.tensor, operands) is not each.tensor
            return self.run(torch.clone, [each], {}) if is_shared else each

        return internals.mapped(own, result)

    def _by_functional_form(self, op: Operator, args: Sequence[Any], kwargs: Arguments) -> Any:
        """Records `add_`, `add.out` or `view_copy` by way of `add` or `view`."""
        name, outputs = internals.name_of(op), internals.outputs_of(op)
        if (functional := _functional_form(op)) is None:
            return NotImplemented
        targets = [kwargs[each] for each in outputs] or args[: name.endswith("_")]
        results = self.run(functional, args, {key: each for key, each in kwargs.items() if key not in outputs})
        if not targets:
            return internals.mapped(lambda each: self.run(torch.clone, [each], {}), results)
        for target, result in zip(internals.leaves(targets), internals.leaves(results), strict=True):
            if torch.Tag.inplace_view in op.tags or (outputs and not target.numel()):
                self._reshape(target, result)
            else:
                target.tensor.contents.sharing.share()
                sharing.written(result.tensor, target.tensor)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _reshape(self, target: Wrapper, result: Wrapper) -> None:
        if any(target.tensor is each for each in self._operands):
            runtime_error(f"torch's `{self._name}` would change the shape of its operand. {remedy_for('squeeze_')}")
        target.become(result)

    @contextlib.contextmanager
    def _inside(self, op: Operator, is_decomposing: bool = False) -> Iterator[None]:
        before, self._is_decomposing = self._is_decomposing, self._is_decomposing or is_decomposing
        self._open.append(op)
        try:
            yield
        finally:
            self._open.pop()
            self._is_decomposing = before

    def _require_whole(self, op: Operator) -> None:
        """Makes the call raise on a partial tile, unless `op` is pointwise. Torch would take padding for data."""
        if not self._must_check_padding or any(torch.Tag.pointwise in each.tags for each in (op, *self._open)):
            return
        self._must_check_padding = False
        for tensor in (each for each in self._operands if not is_empty(each)):
            ends = padding.trimmed(tensor.storage.read()).valid
            for axis, (end, extent) in enumerate(zip(ends, tensor.storage.shape, strict=True)):
                message = f"torch's `{self._name}` takes whole tensors, and axis {axis} of a tile holds ", end, " of "
                remedy = " elements. Give it the whole tensor, or fill the tile with pypto.fillpad"
                checks.require(ex.is_zero(end - extent), RuntimeError, *message, extent, remedy)


def _functional_form(op: Operator) -> Callable[..., Any] | None:
    """Returns the operator that computes what `op` writes in place, writes to `out`, or copies."""
    name = internals.name_of(op)
    plain = name.removesuffix("_") if name.endswith("_") or internals.outputs_of(op) else name.removesuffix("_copy")
    is_variant = plain != name or internals.outputs_of(op)
    return getattr(torch.ops.aten, plain, None) if is_variant and op.namespace == "aten" else None


def _is_an_update(op: Operator) -> bool:
    """Returns whether `op` is another's form in place, or with `out`. The other is then its one definition."""
    return bool(internals.name_of(op).endswith("_") or internals.outputs_of(op)) and bool(_functional_form(op))


def _has_dynamic_sizes(args: Sequence[Any], kwargs: Arguments) -> bool:
    numbers = (x.shape if isinstance(x, torch.Tensor) else [x] for x in internals.leaves((args, kwargs)))
    return any(isinstance(each, torch.SymInt) for group in numbers for each in group)


def _on_meta(op: Operator, args: Sequence[Any], kwargs: Arguments) -> Any:
    """Returns the result on tensors without data, if torch can tell it. Raises torch's error for a bad argument.

    Dynamic sizes are those of the traced call.
    """

    def meta(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty([*map(traced_value, value.shape)], dtype=value.dtype, device="meta")
        return torch.device("meta") if isinstance(value, torch.device) else traced_value(value)

    kinds = {type(each) for each in internals.leaves((args, kwargs))}
    if op.namespace != "aten" or Wrapper not in kinds or torch.SymFloat in kinds:
        return None
    try:
        return internals.call(op, *internals.mapped(meta, (args, kwargs)))
    except NotImplementedError:
        return None
    except AssertionError as error:  # where the real operator has a RuntimeError
        return runtime_error(str(error))
