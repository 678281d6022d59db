"""The table of the spellings. Each is one function with torch's parameters, and its rules beside it:

    @spelling("mv", ranks={"input": [2], "vec": [1]}, one_dtype="input out", empty="any")
    def mv(input: Tensor, vec: Tensor) -> Tensor:
        return matmul(input, vec)

That gives `torch.mv` and `pypto.mv`. Since the first parameter is `input`, it gives `Tensor.mv` too, and `Tensor.mv_`
if torch has one. An argument that its annotation does not admit is refused.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from pypto.error import NotStaticError, PyptoError, type_error, value_error
from pypto.ir.nodes import MAX_RANK
from pypto.language import ops, padding, recording
from pypto.language.ops.operands import DtypeSet
from pypto.language.scalars.integers import is_symbolic
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.tensor import Tensor, ndim, zero_dim_of
from pypto.language.tensor.variable import Variable
from pypto.language.tensor.views import SharedView
from pypto.language.torch_spellings import sharing
from pypto.language.torch_spellings.arguments import (
    AnyFunction,
    Arguments,
    bind,
    listed,
    mismatch,
    refuse_torch_tensors,
    signature_of,
    tensors_in,
)
from pypto.language.torch_spellings.empties import is_empty, is_one_element, refuse_empty
from pypto.language.torch_spellings.rules import all_are_zero_dim, always

F = TypeVar("F", bound=AnyFunction)

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "axis0": "dim0", "axis1": "dim1"}
_PLACEMENT_KEYWORDS = {"device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad"}
_TARGET_KEYWORDS = {"out", "inplace"}


@dataclasses.dataclass(frozen=True)
class TorchSpelling:
    """One of torch's operators. The defaults are the rules of a pointwise one. A name that ends in `_` is in place."""

    name: str
    compute: AnyFunction
    # The ranks and dtypes that torch takes for some parameters, and those that it requires to be of one dtype.
    ranks: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    dtypes: Mapping[str, DtypeSet] = dataclasses.field(default_factory=dict)
    one_dtype: str = ""
    # Whether a result of shape [1] has no axes in torch. `compute` sees an operand with none as one of shape [1].
    zero_dim: Callable[[Arguments], bool] = all_are_zero_dim
    # Whether the result may have elements when any operand is empty, as a sum's, or only when all are.
    empty: Literal["any", "all"] | None = None
    # Cuts the padding off each operand, for a result that depends on where the data ends.
    trim: Callable[[Tensor], Tensor] | None = None
    # Whether the result may be an operand, or share its memory. Otherwise it is a new tensor.
    is_view: bool = False
    is_property: bool = False
    # Torch's functions for it, if they are not those of its name in `torch`, `torch.nn.functional` and `torch.special`.
    functions: Sequence[AnyFunction] = ()
    # Whether `compute` is for these arguments. Torch's dispatcher gets the other calls.
    applies: Callable[[Arguments], bool] = always
    # Whether the ATen operator of its name, if there is one, has these parameters in this order.
    is_aten: bool = True

    @property
    def is_in_place(self) -> bool:
        return self.name.endswith("_") and not self.name.endswith("__")

    @property
    def doc(self) -> str:
        """The docstring of `compute`, or else that of the operation of this name, after a line that names torch's."""
        operation = getattr(ops, self.name) if self.name in vars(ops)["__all__"] else self.compute
        details = self.compute.__doc__ or operation.__doc__ or ""
        return f"PyTorch's `{self.name}`, on the valid elements.\n\n{details}".strip()

    def computed_by(self, compute: AnyFunction) -> TorchSpelling:
        return dataclasses.replace(self, compute=compute)

    def in_place(self) -> TorchSpelling:
        """Returns the form that writes the result into its first operand, as `add_` does."""

        @functools.wraps(self.compute)
        def update(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return sharing.written(self.compute(input, *args, **kwargs), input)

        return dataclasses.replace(self, name=f"{self.name}_", compute=update)

    def as_function(self, what: str) -> AnyFunction:
        """Returns `call` as a plain function, with the signature of `compute`."""
        function = functools.wraps(self.compute)(lambda *args, **kwargs: self.call(what, args, kwargs))
        function.__name__, function.__qualname__, function.__doc__ = self.name, self.name, self.doc
        return function

    def binds(self, args: Sequence[Any], kwargs: Arguments) -> bool:
        return (given := bind(self.compute, args, _own_keywords(kwargs))) is not None and self.applies(given)

    def takes(self, args: Sequence[Any], kwargs: Arguments) -> bool:
        """Returns whether the arguments fit the parameters, and are of the classes that those admit."""
        given = bind(self.compute, args, _own_keywords(kwargs))
        return given is not None and self.applies(given) and not mismatch(self.compute, given)

    def call(self, what: str, args: Sequence[Any], kwargs: Arguments) -> Any:
        """Checks the arguments, records the operator and returns its result. `what` names it in errors."""
        refuse_torch_tensors([*args, *kwargs.values()])
        out, inplace, kwargs = kwargs.get("out"), kwargs.get("inplace"), _own_keywords(kwargs)
        self._check(what, args, kwargs, out)
        with recording.as_extension(what, self.name), recording.in_operator():
            try:
                result = self._result(args, kwargs, args[0] if inplace else out)
            except (PyptoError, NotStaticError):
                _note_whole_axes([*args, *kwargs.values()])
                raise
        self.check_empties(what, tensors_in([*args, *kwargs.values()]), result)
        if out is None:
            self.mark_zero_dim(args, kwargs, result, ZeroDim.IN_METHODS_TOO)
        return result

    def _check(self, what: str, args: Sequence[Any], kwargs: Arguments, out: object) -> None:
        """Refuses the classes, ranks and dtypes that torch refuses."""
        try:
            bound = signature_of(self.compute).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{what} does not take these arguments in a kernel: {error}") from None
        bound.apply_defaults()
        given = bound.arguments | {"out": out}
        if found := mismatch(self.compute, given):
            type_error(f"`{found[0]}` of {what} must be {found[1]}, not {given[found[0]]!r}")
        for parameter, allowed in self.ranks.items():
            for each in tensors_in([given[parameter]]):
                _require_rank(each, allowed, parameter, what)
        alike = tensors_in(given[parameter] for parameter in self.one_dtype.split())
        if len(labels := dict.fromkeys(each.dtype.label for each in alike)) > 1:
            found_dtypes = " and ".join(labels)
            type_error(f"as in torch, {what} takes operands of one dtype, not {found_dtypes}. Convert with `to`")
        for parameter, kind in self.dtypes.items():
            for each in tensors_in([given[parameter]]):
                kind.of(each, f"as in torch, `{parameter}` of {what}")

    def _result(self, args: Sequence[Any], kwargs: Arguments, target: Any) -> Any:
        """Computes the result, and writes it into `target` if that is given: a tensor, or one for each result."""
        for each in tensors_in([args[0] if self.is_in_place else target]):
            each.contents.sharing.share()
        operands, keywords = [*map(self._trimmed, args)], {key: self._trimmed(each) for key, each in kwargs.items()}
        with padding.declaring_nothing():
            result = self.compute(*operands, **keywords)
        if isinstance(target, list | tuple):
            return result._make(map(sharing.written, result, target))
        if target is not None:
            return sharing.written(result, target)
        if self.is_view:
            sharing.share_views(result, tensors_in([*args, *kwargs.values()]))
        return result if self.is_view or self.is_in_place else sharing.unshared(result, args)

    def _trimmed(self, value: Any) -> Any:
        if self.trim and isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in value):
            return [self._trimmed(each) for each in value]
        if not (self.trim and isinstance(value, Tensor) and isinstance(value.storage, Variable | SharedView)):
            return value
        result = self.trim(value)
        result.declared.zero_dim = value.declared.zero_dim
        return result

    def check_empties(self, what: str, operands: Sequence[Tensor], result: object) -> None:
        """Refuses a result that has elements, though an operand had none to give."""
        empties = [*map(is_empty, operands)]
        if not any(empties) or self.empty == "any" or (self.empty == "all" and all(empties)):
            return
        if not all(map(is_empty, _new_tensors(result, operands))):
            refuse_empty(what, *operands)

    def mark_zero_dim(self, args: Sequence[Any], kwargs: Arguments, result: object, least: ZeroDim) -> None:
        """Marks each new tensor in `result` that would have no axes in torch, no less strongly than `least`."""
        if not (results := [each for each in tensors_in([result]) if is_one_element(each)]):
            return
        operands = tensors_in([*args, *kwargs.values()])
        if self.zero_dim is all_are_zero_dim:
            is_zero_dim = not any(map(ndim, operands))
        else:  # PyPTO's method of this name may have taken arguments that torch's does not
            is_zero_dim = (given := bind(self.compute, args, kwargs)) is not None and self.zero_dim(given)
        for each in _new_tensors(results, operands):
            each.declared.zero_dim = max([least, *map(zero_dim_of, operands)]) if is_zero_dim else ZeroDim.NO


SPELLINGS: dict[str, TorchSpelling] = {}


def spelling(names: str, **rules: Any) -> Callable[[F], F]:
    """Returns a decorator that enters a function under each of `names`. `rules` are the fields of `TorchSpelling`."""

    def enter(compute: F) -> F:
        SPELLINGS.update({name: TorchSpelling(name, compute, **rules) for name in names.split()})
        return compute

    return enter


def _own_keywords(kwargs: Arguments) -> Arguments:
    """Returns the keywords for `compute`: by torch's names, and without those that torch takes everywhere."""
    kept = (key for key in kwargs if key not in _PLACEMENT_KEYWORDS and key not in _TARGET_KEYWORDS)
    return {_NUMPY_KEYWORDS.get(key, key): kwargs[key] for key in kept}


def _note_whole_axes(arguments: Sequence[Any]) -> None:
    """After a refusal, lets the kernel be traced again for the call's own sizes, if an argument has a dynamic one."""
    sizes = recording.current().sizes
    given = [size for each in arguments for size in (each.shape if isinstance(each, Tensor) else listed(each))]
    sizes.has_whole_axes |= any(is_symbolic(size) and sizes.covers(size.expr) for size in given)


def _new_tensors(result: object, operands: Sequence[Tensor]) -> list[Tensor]:
    return [each for each in tensors_in([result]) if not any(each is operand for operand in operands)]


def _require_rank(tensor: Tensor, allowed: Sequence[int], parameter: str, what: str) -> None:
    if ndim(tensor) not in allowed and not (zero_dim_of(tensor) is ZeroDim.IN_SPELLINGS and 1 in allowed):
        counts = f"at least {allowed[0]}" if MAX_RANK in allowed else " or ".join(map(str, allowed))
        value_error(
            f"as in torch, the number of axes of `{parameter}` must be {counts} for {what}, and it is "
            f"{ndim(tensor)}. Change it with `unsqueeze`, `squeeze` or `reshape`"
        )
