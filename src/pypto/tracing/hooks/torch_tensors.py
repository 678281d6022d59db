"""What a trace does with torch tensors. An operation on one is recorded, on the hidden argument that stands for it.

The program keeps its own objects, so `self.weight` is still a `Parameter`. `TorchTensors` is a mode of torch's, and so
sees every function and method that is called on one, in any code:

    w.shape, w.device         Python goes by the answer, which gets a guard
    w.item(), w.tolist()      likewise, by a guard on the elements. If the kernel writes `w`, they are run-time values
    w.t(), w * 2, w.add_(1)   are recorded, as is anything that is also given a tensor of the kernel
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pypto.error import runtime_error, type_error
from pypto.ir.nodes import Buffer, Program
from pypto.ir.traverse import written_in
from pypto.language import grad_modes, hidden, recording
from pypto.language.locations import is_ours
from pypto.language.tensor import known
from pypto.language.tensor.declaration import Placement
from pypto.language.tensor.tensor import Tensor
from pypto.runtime import torch_internals
from pypto.runtime.torch_internals import storage_id
from pypto.runtime.torch_tensors import require_plain
from pypto.tracing.control_flow.places import leaves
from pypto.tracing.guards import hidden_arguments
from pypto.tracing.guards.guard import Guards
from pypto.tracing.guards.hidden_arguments import Held, HiddenArgument
from pypto.tracing.guards.reads import Reads

# The names of torch's functions, methods and properties, by what they do with a tensor.
_TYPE = {"shape", "dtype", "ndim", "size", "dim", "ndimension", "numel", "nelement", "__len__", "element_size"}
_TYPE |= {"itemsize", "nbytes", "is_floating_point", "is_complex", "is_signed"}
_LAYOUT = {"stride", "storage_offset", "is_contiguous", "data_ptr", "get_device", "is_inference", "is_neg", "is_conj"}
_ELEMENTS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__index__", "__float__", "__complex__"}
_ELEMENTS |= {"__format__", "__deepcopy__", "__reduce_ex__"}
_IDLE = {"__repr__", "__hash__", "__dir__", "untyped_storage"}
_VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}  # the properties that are operations

_FEW = 4096  # elements


class TorchTensors(TorchFunctionMode):
    """The hidden arguments of one trace. `add` gives the program a parameter of this name, dtype and shape.

    `written` has the ids of the storages that an earlier trace both wrote and read as Python values.
    """

    def __init__(
        self, reads: Reads, add: Callable[[str, torch.dtype, Sequence[int]], Tensor], written: Set[int]
    ) -> None:
        super().__init__()
        self._reads, self._add, self._written = reads, add, written
        self._operands: dict[int, Tensor] = {}  # by the id of the torch tensor
        self._by_storage: dict[int, list[tuple[Tensor, Buffer]]] = {}
        self._arguments: list[tuple[HiddenArgument, torch.Tensor | None]] = []
        self._made: dict[int, torch.Tensor] = {}  # by torch in this trace, under the id of their storage
        self._looked_at: set[int] = set()
        self._is_paused = False

    @property
    def has_arguments(self) -> bool:
        return bool(self._arguments)

    def operand(self, tensor: torch.Tensor) -> Tensor:
        """Returns the kernel's tensor for one of torch's."""
        if id(tensor) not in self._operands:
            name = self._reads.name_of(tensor) or "constant"
            with torch_internals.without_overrides():
                if torch.nn.parameter.is_lazy(tensor):
                    runtime_error(f"`{name}` is not initialised yet. Call its module once outside the kernel")
                if torch_internals.has_own_overrides(tensor):
                    type_error(f"`{name}` is a {type(tensor).__name__}, which changes what torch's functions do")
                if recording.current().evaluator:  # which reads its memory now
                    require_plain(tensor, f"`{name}`")
                argument = HiddenArgument(name, tensor.dtype, tuple(tensor.shape))
            self._operands[id(tensor)] = self._add(*argument[:3])
            self._operands[id(tensor)].declared.is_torchs = True
            with torch_internals.without_overrides():
                self._make_known(self._operands[id(tensor)], tensor)
            added = self._operands[id(tensor)], recording.current().parameters[-1]
            if evaluator := recording.current().evaluator:
                evaluator.bind(added[1], tensor)
            self._by_storage.setdefault(storage_id(tensor), []).append(added)
            self._arguments.append((argument, tensor))
            if self._reads.is_tracked(tensor):
                self._reads.operands[id(tensor)] = tensor
        return self._operands[id(tensor)]

    def _make_known(self, operand: Tensor, tensor: torch.Tensor) -> None:
        """Lets Python read what the kernel computes from a constant, or from a small tensor at the cost of a guard."""
        may_have_gradient = grad_modes.is_followed.get() and tensor.is_floating_point()
        can_be_guarded = tensor.numel() <= _FEW and not torch_internals.is_placeholder(tensor)
        if self.is_new(tensor):
            known.attach(operand, known.LazyValue(torch.detach, tensor.clone()))
        elif can_be_guarded and not may_have_gradient and storage_id(tensor) not in self._written:
            now = tensor.clone() if recording.current().evaluator else None  # since an eager kernel writes at once
            known.attach(operand, known.LazyValue(lambda: (self.look_at(tensor) if now is None else now).detach()))

    def fresh(self, make: hidden.Maker, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        argument, recorder = HiddenArgument("seed", dtype, tuple(shape), make=make, is_seed=True), recording.current()
        seed = self._add(*argument[:3])
        if recorder.evaluator:
            with torch_internals.without_overrides():
                drawn = make(recorder.state(Placement).device)
            recorder.evaluator.bind(recorder.parameters[-1], drawn)
            argument = argument._replace(make=drawn.to)
        self._arguments.append((argument, None))
        return seed

    @contextlib.contextmanager
    def left_to_torch(self) -> Iterator[None]:
        """Has torch compute on its own tensors, as it would outside a kernel."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def stands_for(self, value: object, tensor: object) -> bool:
        return value is self._operands.get(id(tensor), self)

    def is_new(self, tensor: torch.Tensor) -> bool:
        """Whether torch has made a tensor in this trace, from nothing that is older."""
        return storage_id(tensor) in self._made

    def is_recorded(self, tensor: Any, name: str) -> bool:
        """Whether a function, a method or a property of this name is one of the kernel's tensor for `tensor`."""
        if not issubclass(type(tensor), torch.Tensor) or name in _TYPE or name in _LAYOUT or name in _IDLE:
            return False
        sharing = self._by_storage.get(storage := storage_id(tensor), ())
        if name in _ELEMENTS:
            return storage in self._written or any(operand.contents.last_write for operand, _ in sharing)
        return bool(sharing) or storage not in self._made

    def member(self, tensor: Any, name: str) -> Any:
        """Returns a method or a view of a torch tensor as the kernel's tensor has it, or None if it is not recorded."""
        if name == "item" and self.is_number(tensor):
            return functools.partial(self.number, tensor)
        is_operation = name in _VIEWS or callable(getattr(torch.Tensor, name, None))
        if not (is_operation and self.is_recorded(tensor, name)):
            return None
        operand = self.operand(tensor)
        if name in _VIEWS:
            return operand.detach() if name == "data" else getattr(operand, name)
        return (
            functools.partial(self._call, getattr(operand, name), tensor) if name[-1] == "_" else getattr(operand, name)
        )

    def _call(self, function: Callable[..., Any], first: object, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function on the kernel's tensors. One in place gives back `first`, as in `self.total += x`."""
        args, kwargs = hidden.as_operands(args, kwargs)
        result = function(*args, **kwargs)
        return first if self.stands_for(result, first) else result

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        given = leaves([*args, *kwargs.values()])
        tensors = [each for each in given if issubclass(type(each), torch.Tensor)]
        if self._is_paused or recording.active() is None:
            return func(*args, **kwargs)
        if isinstance(func, torch.ScriptMethod):
            runtime_error("a kernel cannot see the weights of a TorchScript module. Call the module that was scripted")
        if name in ("__get__", "__set__"):
            return self._property(func, func.__self__.__name__, *args)
        is_mixed = tensors and any(isinstance(each, Tensor) for each in given)
        if is_mixed or any(self.is_recorded(each, name) for each in tensors):
            return self._recorded(func, name, args, kwargs)
        result = func(*args, **kwargs)
        for tensor in tensors:
            if name in _ELEMENTS:
                self.look_at(tensor)
            elif name not in _IDLE and not is_ours(sys._getframe(1).f_code.co_filename):
                self._guard(tensor, name, functools.partial(func, *args, **kwargs), result)
        for each in leaves(result) if name not in _IDLE else ():
            if issubclass(type(each), torch.Tensor):
                self._made[storage_id(each)] = each
        return result

    def is_number(self, tensor: Any) -> bool:
        """Whether a value is a tensor of the program's, whose one element Python may read."""
        is_older = issubclass(type(tensor), torch.Tensor) and self._reads.is_tracked(tensor) and not self.is_new(tensor)
        return is_older and tensor.numel() == 1 and not self.is_recorded(tensor, "item")

    def number(self, tensor: torch.Tensor) -> Any:
        """Returns `tensor.item()`. As a number in an attribute does, it goes to run time once it is seen to change."""
        self._looked_at.add(storage_id(tensor))
        self._reads.pinned.add(id(tensor))
        with torch_internals.without_overrides():
            value = (read := functools.partial(torch.Tensor.item, tensor))()
        if (proxy := self._reads.proxy(tensor, "item()", read, value)) is None:
            self._reads.note(tensor, "item()", read, value)
        return value if proxy is None else proxy

    def look_at(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a tensor, whose elements the program now depends on."""
        self._looked_at.add(storage_id(tensor))
        with torch_internals.without_overrides():
            if not self.is_new(tensor):
                self._reads.elements(tensor)
        return tensor

    def _guard(self, tensor: torch.Tensor, name: str, read: Callable[[], object], value: object) -> None:
        if name in _TYPE:
            self._reads.type_of(tensor)
        elif self._reads.is_tracked(tensor):
            self._reads.note(tensor, (name, repr(value)), read, value)

    def _property(self, func: Any, name: str, tensor: torch.Tensor, *new: Any) -> Any:
        if new and not self.is_new(tensor):
            return self._assign(tensor, name, *new)
        if not new and (view := self.member(tensor, name)) is not None:
            return view
        value = func(tensor, *new)
        if not is_ours(sys._getframe(2).f_code.co_filename):  # the hooks make their own guards
            self.guard_attribute(tensor, name, value)
        return value

    def guard_attribute(self, tensor: torch.Tensor, name: str, value: object) -> None:
        if name in _TYPE:
            self._reads.type_of(tensor)
        elif not callable(value):  # a method is guarded as it is called
            self._reads.attribute(tensor, name, value)

    def _assign(self, tensor: torch.Tensor, name: str, value: Any) -> None:
        operand, value = self.operand(tensor), hidden.as_operand(value)
        if (
            name != "data"
            or not isinstance(value, Tensor)
            or (value.dtype, value.shape) != (operand.dtype, operand.shape)
        ):
            runtime_error(f"a kernel can change the elements of `{operand.name}`, and not its `{name}` or its type")
        with torch.no_grad():
            operand.copy_(value)

    def _recorded(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        if not (isinstance(first, torch.Tensor) and getattr(torch.Tensor, name, None) is func):
            return self._call(func, first, *args, **kwargs)
        return self._call(getattr(self.operand(first), name), first, *args[1:], **kwargs)

    def looked_at_and_written(self, program: Program) -> set[int]:
        """Returns the ids of the older storages that the program writes, though Python has read their elements."""
        return self._looked_at & self._written_by(program) - self._made.keys()

    def _written_by(self, program: Program) -> set[int]:
        written = written_in(program.body) if self._by_storage else ()
        return {key for key, found in self._by_storage.items() if any(buffer in written for _, buffer in found)}

    def settle(self, program: Program, guards: Guards) -> tuple[Guards, list[HiddenArgument]]:
        """Returns the finished trace's guards, now on the types of its hidden arguments, and those arguments."""
        if not self._arguments:
            return guards, []
        guards, reads = hidden_arguments.refetching(guards, self._operands.keys(), self._reads.pinned)
        written = self._written_by(program)
        arguments = [
            each if tensor is None else self._found(each, tensor, reads[id(tensor)], storage_id(tensor) in written)
            for each, tensor in self._arguments
        ]
        return Guards([*guards, hidden_arguments.guard_on(arguments)]), arguments

    def _found(self, argument: HiddenArgument, tensor: torch.Tensor, reads: list[Any], is_written: bool) -> Any:
        """Returns the argument, with the way in which a call gets it."""
        is_tracked = self._reads.is_tracked(tensor)
        if reads or not is_written or (is_tracked and not self.is_new(tensor)):
            return argument._replace(reads=reads or [Held(tensor, self.is_new(tensor) or not is_tracked)])
        is_shared = len(self._by_storage[storage := storage_id(tensor)]) > 1 or storage in self._looked_at
        if is_tracked or is_shared or not self.is_new(tensor):
            runtime_error(
                f"the kernel writes a torch tensor of shape {list(argument.shape)}, which a library has made and "
                "may keep or share. Write its clone, or keep it in an attribute"
            )
        return argument._replace(make=lambda device: tensor.to(device, copy=True))

    def held_elements(self) -> list[torch.Tensor]:
        """Returns the constants that the trace made, which are as much a part of its program as the nodes are."""
        return [x for _, x in self._arguments if x is not None and (self.is_new(x) or not self._reads.is_tracked(x))]


def of(recorder: recording.Recorder) -> TorchTensors:
    tensors = recorder.state(hidden.Supply).supplier
    assert isinstance(tensors, TorchTensors)
    return tensors
