"""Gives `Tensor` torch's operators, methods and properties.

One that PyPTO has too keeps PyPTO's meaning, and takes torch's only for the arguments that PyPTO refuses.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, NoReturn

import torch

from pypto.error import type_error
from pypto.language import grad_modes, recording
from pypto.language.ops.operands import is_number
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.calling import AnyFunction, spelt, unless_refused
from pypto.language.torch_spellings.functions import torch_function
from pypto.language.torch_spellings.refusals import remedy_for
from pypto.language.torch_spellings.selection import where
from pypto.language.torch_spellings.sharing import fitted, written
from pypto.language.torch_spellings.table import SPELLINGS

# Each operator's symbol and spelling. These have reflected and augmented forms too.
_ARITHMETIC = {
    "add": ("+", "add"),
    "sub": ("-", "sub"),
    "mul": ("*", "mul"),
    "truediv": ("/", "div"),
    "floordiv": ("//", "floor_divide"),
    "mod": ("%", "remainder"),
    "pow": ("**", "pow"),
    "matmul": ("@", "matmul"),
    "and": ("&", "bitwise_and"),
    "or": ("|", "bitwise_or"),
    "xor": ("^", "bitwise_xor"),
    "lshift": ("<<", "bitwise_left_shift"),
    "rshift": (">>", "bitwise_right_shift"),
}
_OTHER_OPERATORS = {
    "eq": ("==", "eq"),
    "ne": ("!=", "ne"),
    "lt": ("<", "lt"),
    "le": ("<=", "le"),
    "gt": (">", "gt"),
    "ge": (">=", "ge"),
    "invert": ("~", "bitwise_not"),
    "neg": ("-", "neg"),
    "abs": ("abs()", "abs"),
}
_PROPERTIES = {"T", "mT", "ndim", "itemsize"}
_NOT_IN_PLACE = {"squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims"}  # an argument keeps its shape


def _pyptos(attribute: str) -> AnyFunction | None:
    own = next((vars(each)[attribute] for each in Tensor.__mro__[:-1] if attribute in vars(each)), None)
    if own is None:
        return None
    return functools.wraps(own.__get__(None, Tensor))(
        lambda *args, **kwargs: own.__get__(None, Tensor)(*args, **kwargs)
    )


def _member(attribute: str, name: str, what: str, function: AnyFunction) -> AnyFunction:
    if own := _pyptos(attribute):
        return unless_refused(own, spelt(name, f"{what} on these operands", function))
    return spelt(name, what, function)


def _operator(attribute: str, name: str, symbol: str, function: AnyFunction) -> AnyFunction:
    """One that PyPTO lacks leaves an operand of an unknown class to try its own."""
    member = _member(attribute, name, f"`{symbol}`", function)
    if _pyptos(attribute):
        return member
    return lambda *operands: member(*operands) if all(map(_is_operand, operands)) else NotImplemented


def _is_operand(value: object) -> bool:
    return isinstance(value, Tensor | torch.Tensor) or is_number(value)


def _reflected(function: AnyFunction) -> AnyFunction:
    return lambda self, other: function(other, self)


def _augmented(operator: str, name: str, what: str) -> AnyFunction:
    """`t += u` binds the name to a new tensor, as in PyPTO. Only a view that shares memory is updated in place."""
    compute = in_torch = spelt(name, what, lambda self, other: fitted(SPELLINGS[name](self, other), self))
    if own := _pyptos(f"__{operator}__"):
        compute = unless_refused(own, compute)

    def call(self: Tensor, other: object) -> Tensor:
        if self.contents.sharing.shared_link() or grad_modes.is_off():
            return written(in_torch(self, other), self)
        result: Tensor = compute(self, other)
        self.contents.note_update_into(result.contents)
        return result

    return call


def _operators() -> dict[str, AnyFunction]:
    members = {}
    for operator, (symbol, name) in (_ARITHMETIC | _OTHER_OPERATORS).items():
        members[f"__{operator}__"] = _operator(f"__{operator}__", name, symbol, SPELLINGS[name])
    for operator, (symbol, name) in _ARITHMETIC.items():
        members[f"__r{operator}__"] = _operator(f"__r{operator}__", name, symbol, _reflected(SPELLINGS[name]))
        members[f"__i{operator}__"] = _augmented(operator, name, f"`{symbol}=` on these operands")
    either = members["__or__"]
    # An annotation may say `Tensor(...) | None`. Every tensor parameter takes None anyway.
    members["__or__"] = lambda self, other: self if other is None and not recording.active() else either(self, other)
    return members


def _in_place(function: AnyFunction) -> AnyFunction:
    return functools.wraps(function)(lambda self, *args, **kwargs: written(function(self, *args, **kwargs), self))


def _is_method(function: AnyFunction) -> bool:
    return next(iter(inspect.signature(function).parameters)) == "input"


def _methods() -> dict[str, Any]:
    functions = {name: each for name, each in SPELLINGS.items() if _is_method(each)}
    functions["where"] = lambda input, condition, other: where(condition, input, other)
    in_place = {name for name in functions.keys() - _NOT_IN_PLACE if hasattr(torch.Tensor, f"{name}_")}
    functions = {f"{name}_": _in_place(functions[name]) for name in in_place} | functions
    members = {name: _member(name, name, f"`Tensor.{name}`", each) for name, each in functions.items()}
    return members | {name: property(members[name]) for name in _PROPERTIES}


def _missing(tensor: Tensor, name: str) -> NoReturn:
    is_torchs = not name.startswith("_") and hasattr(torch.Tensor, name)
    remedy = f". {remedy_for(name)}" if is_torchs else ""
    raise AttributeError(f"a pypto.Tensor has no attribute {name!r}{remedy}", name=name, obj=tensor)


def _unassignable(name: str) -> property:
    """An attribute of torch's that a kernel lacks. Assigning it would otherwise be accepted, and do nothing."""

    def assign(self: Tensor, _: object) -> NoReturn:
        type_error(f"`{name}` of a pypto.Tensor cannot be assigned. Write `t[:] = value`, or `t = t.detach()`")

    return property(functools.partial(_missing, name=name), assign)


def install() -> None:
    protocols: dict[str, Any] = {"__getattr__": _missing, "__torch_function__": classmethod(torch_function)}
    protocols |= {name: _unassignable(name) for name in ("data", "grad", "requires_grad")}
    for attribute, member in (_operators() | _methods() | protocols).items():
        setattr(Tensor, attribute, member)
