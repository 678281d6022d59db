"""`METHODS`, the table of every method and operator of `Tensor`: PyPTO's operation for it, and torch's spelling.

Where there are both, PyPTO's meaning stays for the arguments that PyPTO takes. The choice is made before anything is
recorded, so an error in either is final:

    x.sum(0)       fits `ops.sum`                                      PyPTO's
    x.sum()        lacks its parameter `dim`                           torch's
    x.sum((0, 1))  is of a class that its annotation does not admit    torch's
    x + x.long()   fails its `accepts`, since it needs promotion       torch's
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch

from pypto.error import type_error
from pypto.language import grad_modes, ops, options, recording
from pypto.language.aten import functions
from pypto.language.aten.functions import attribute, has_method
from pypto.language.aten.remedies import remedy_for
from pypto.language.methods import calls, conversions, elements
from pypto.language.methods.own import OWN_METHODS, OwnMethod
from pypto.language.ops.operands import is_number, is_run_time
from pypto.language.scalars.kinds import RunTimeNumber
from pypto.language.tensor import known
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.tensor import Tensor, note_if_made_by_torch
from pypto.language.torch_spellings.arguments import AnyFunction, Arguments, bind, mismatch, signature_of, tensors_in
from pypto.language.torch_spellings.empties import has_empty_axis
from pypto.language.torch_spellings.factories import FACTORIES
from pypto.language.torch_spellings.selection import where
from pypto.language.torch_spellings.sharing import fitted, written
from pypto.language.torch_spellings.table import SPELLINGS, TorchSpelling

_TILE_SHAPES = "vec_tile_shapes", "cube_tile_shapes"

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


@dataclass
class Method:
    """An entry of the table. It has a meaning in PyPTO, in torch or in both. `label` names it in errors."""

    name: str
    label: str
    own: OwnMethod | None
    spelling: TorchSpelling | None

    def call(self, args: Sequence[Any], kwargs: Arguments) -> Any:
        """Makes a call of the program's."""
        in_torch = functools.partial(_on_torch_tensor, self.name)
        return calls.call(self.name, in_torch, self.record, args, kwargs, self.record_as_torchs, self._autocast_as())

    def _autocast_as(self) -> str:
        """Returns the name in autocast's lists. Code for Ascend sets tile shapes, and its methods stay PyPTO's."""
        if self.spelling is None or (self.own and any(map(options.is_set, _TILE_SHAPES))):
            return ""
        return self.name if self.name == "__rtruediv__" or isinstance(self, AugmentedOperator) else self.spelling.name

    def record_as_torchs(self, args: Sequence[Any], kwargs: Arguments) -> Any:
        """Records a call with an operand that is torch's own."""
        own, spelling = self.own, self.spelling
        if recording.current().observer:
            note_if_made_by_torch(args)
            if spelling and own and _is_for(own, args, kwargs):  # Ascend lacks that operand, and not the method
                with recording.unobserved():
                    return self.record_as_torchs(args, kwargs)
        if own and own.as_torchs:
            return own.as_torchs(*args, **kwargs)
        is_tile = own and self.name == "view" and _is_for(own, args, kwargs)  # torch's would take the two lists too
        if own and spelling and spelling.takes(args, kwargs) and not is_tile:
            return spelling.call(self.label, args, kwargs)
        return self.record(args, kwargs)

    def record(self, args: Sequence[Any], kwargs: Arguments) -> Any:
        own, spelling = self.own, self.spelling
        if spelling is None:
            assert own is not None
            return own.operation(*args, **kwargs)
        if own is None:
            if not spelling.binds(args, kwargs) and recording.active() and has_method(self.name):
                return attribute(args[0], self.name)(*args[1:], **kwargs)
            args, kwargs = elements.with_tensors(spelling.compute, args, kwargs)
            return spelling.call(self.label, args, kwargs)
        # Arguments that fit neither signature get the error of PyPTO's.
        if not _is_for(own, args, kwargs) and spelling.binds(args, kwargs):
            return spelling.call(f"{self.label} on these operands", args, kwargs)
        result = own.operation(*args, **kwargs)
        empties = [each for each in tensors_in(args) if _is_empty_memory(each)]
        if empties and not own.is_defined_on_empty:
            spelling.check_empties(f"`{spelling.name}`", empties, result)
        spelling.mark_zero_dim(args, kwargs, result, ZeroDim.IN_SPELLINGS)
        return result

    def as_attribute(self) -> AnyFunction | property:
        """Returns a function with the signature and the docstring of PyPTO's method, or else of torch's."""
        model = self.own.operation if self.own else cast(TorchSpelling, self.spelling).as_function(self.label)
        if self.name in ("item", "tolist"):  # which see for themselves whether the tensor is known
            return model
        function = functools.wraps(model)(lambda *args, **kwargs: self.call(args, kwargs))
        function.__name__, function.__qualname__ = self.name, f"Tensor.{self.name}"
        function.__doc__ = model.__doc__ or getattr(ops, self.name).__doc__
        return property(function) if self.spelling and self.spelling.is_property else function


class Operator(Method):
    def call(self, args: Sequence[Any], kwargs: Arguments) -> Any:
        other, is_equality = args[-1], self.name in ("__eq__", "__ne__")
        if self.name == "__or__" and other is None and not recording.active():
            return args[0]  # an annotation may say `Tensor(...) | None`, though every tensor parameter takes None
        # Anything may be tested for equality, and an operator that PyPTO lacks lets an unknown class try its own.
        is_known = isinstance(other, Tensor if is_equality else Tensor | torch.Tensor) or is_number(other)
        return super().call(args, kwargs) if is_known or (self.own and not is_equality) else NotImplemented


class AugmentedOperator(Method):
    """`t += u` binds the name to a new tensor, as in PyPTO. It updates a shared view, or a tensor of torch's."""

    def record_as_torchs(self, args: Sequence[Any], kwargs: Arguments) -> Any:
        if args[0].declared.is_torchs:
            args[0].contents.sharing.share()
            return self._in_place(args, kwargs)
        return self.record(args, kwargs)

    def record(self, args: Sequence[Any], kwargs: Arguments) -> Any:
        target = args[0]
        if target.contents.sharing.shared_link() or grad_modes.is_off():
            return self._in_place(args, kwargs)
        result = super().record(args, kwargs)
        target.contents.note_update_into(result.contents)
        return result

    def _in_place(self, args: Sequence[Any], kwargs: Arguments) -> Tensor:
        assert self.spelling
        return written(self.spelling.call(f"{self.label} on these operands", args, kwargs), args[0])


def _on_torch_tensor(name: str, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    member = getattr(tensor, name)
    return member(*args, **kwargs) if callable(member) else member


def _is_for(own: OwnMethod, args: Sequence[Any], kwargs: Arguments) -> bool:
    given = bind(own.operation, args, kwargs)
    return given is not None and not mismatch(own.operation, given) and own.accepts(*given.values())


def _is_empty_memory(tensor: Tensor) -> bool:
    return tensor.contents.latest_tile() is None and has_empty_axis(tensor.shape)


def _reflected(plain: TorchSpelling) -> TorchSpelling:
    return plain.computed_by(lambda input, other: plain.compute(other, input))


def _augmented(plain: TorchSpelling) -> TorchSpelling:
    return plain.computed_by(lambda input, other: fitted(plain.compute(input, other), input))


def _operators() -> Iterator[Method]:
    for stem, (symbol, name) in (_ARITHMETIC | _OTHER_OPERATORS).items():
        own, plain = OWN_METHODS.get(f"__{stem}__"), SPELLINGS[name]
        yield Operator(f"__{stem}__", f"`{symbol}`", own, plain)
        if stem in _ARITHMETIC:
            yield Operator(f"__r{stem}__", f"`{symbol}`", OWN_METHODS.get(f"__r{stem}__"), _reflected(plain))
            yield AugmentedOperator(f"__i{stem}__", f"`{symbol}=`", own, _augmented(plain))


def _is_method(spelling: TorchSpelling) -> bool:
    return next(iter(signature_of(spelling.compute).parameters)) == "input"


def _named_methods() -> Iterator[Method]:
    spellings = {name: each for name, each in SPELLINGS.items() if _is_method(each)}
    spellings["where"] = SPELLINGS["where"].computed_by(lambda input, condition, other: where(condition, input, other))
    for name, each in [*spellings.items()]:
        if hasattr(torch.Tensor, f"{name}_") and not each.is_view:  # an argument cannot change its shape
            spellings.setdefault(f"{name}_", each.in_place())
    for name in OWN_METHODS | spellings:
        yield Method(name, f"`Tensor.{name}`", OWN_METHODS.get(name), spellings.get(name))


METHODS = {method.name: method for method in (*_named_methods(), *_operators())}


def _missing(tensor: Tensor, name: str) -> Any:
    is_torchs = not name.startswith("_") and hasattr(torch.Tensor, name)
    if recording.active() and has_method(name):
        return _dispatched(tensor, name)
    if is_torchs and known.is_known(tensor) and (name == "numpy" or not callable(getattr(torch.Tensor, name))):
        return getattr(known.value_of(tensor), name)
    if is_torchs and known.is_known(tensor):
        return _dispatched(tensor, name)
    remedy = f". {remedy_for(name)}" if is_torchs else ""
    raise AttributeError(f"a pypto.Tensor has no attribute {name!r}{remedy}", name=name, obj=tensor)


def _names(tensor: Tensor) -> set[str]:
    """Returns what completion offers: the attributes, and the methods of torch's that `_missing` serves."""
    return {*object.__dir__(tensor), *filter(has_method, dir(torch.Tensor))}


def _dispatched(tensor: Tensor, name: str) -> Any:
    """Returns a bound method of torch's that has no spelling, or the value of such a property."""
    is_method = callable(getattr(torch.Tensor, name))

    def record(args: Sequence[Any], kwargs: Arguments) -> Any:
        args, kwargs = elements.with_tensors(None, args, kwargs)
        member = attribute(args[0], name)
        return member(*args[1:], **kwargs) if is_method else member

    def method(*args: Any, **kwargs: Any) -> Any:
        return calls.call(name, functools.partial(_on_torch_tensor, name), record, (tensor, *args), kwargs)

    return method if is_method else method()


def torch_function(
    _: type, function: AnyFunction, types: object, args: Sequence[Any] = (), kwargs: Arguments | None = None
) -> Any:
    """Makes the program's call of a torch function."""
    spelling = functions.spelling_of(function)
    name, keywords = spelling.name if spelling else getattr(function, "__name__", ""), kwargs or {}
    if name == "multi_head_attention_forward" and is_run_time(keywords.get("is_causal")):
        keywords = {**keywords, "is_causal": False}  # a hint that `nn.TransformerEncoder` works out from the mask
    if name not in FACTORIES:
        args, keywords = elements.with_tensors(spelling.compute if spelling else None, args, keywords)
    record = functools.partial(functions.torch_function, Tensor, function, ())
    return calls.call(name, function, record, args, keywords, autocast_as=name if spelling else "")


def _unassignable(name: str) -> property:
    """Returns an attribute of torch's that a kernel lacks. Assigning it would otherwise be accepted, and do nothing."""

    def assign(self: Tensor, _: object) -> NoReturn:
        type_error(f"`{name}` of a pypto.Tensor cannot be assigned. Write `t[:] = value`, or `t = t.detach()`")

    return property(functools.partial(_missing, name=name), assign)


def _assign_data(tensor: Tensor, value: Tensor) -> None:
    if not isinstance(value, Tensor) or (value.dtype, value.shape) != (tensor.dtype, tensor.shape):
        type_error("`data` of a kernel's tensor takes only a tensor of its dtype and shape. Bind the value to a name")
    tensor.detach().copy_(value)


def install() -> None:
    """Gives `Tensor` the table. Its class cannot name the operations, which are built on it."""
    attributes: dict[str, object] = {name: method.as_attribute() for name, method in METHODS.items()}
    attributes |= {name: _unassignable(name) for name in ("grad", "requires_grad")}
    attributes["data"] = property(lambda self: self.detach(), _assign_data, doc="As `detach()`.")
    attributes |= {"__getattr__": _missing, "__dir__": _names, "__torch_function__": classmethod(torch_function)}
    for name, member in (attributes | conversions.PLACEMENT | conversions.PROTOCOLS).items():
        setattr(Tensor, name, member)
    setattr(RunTimeNumber, "__getattr__", elements.attribute)  # noqa: B010
