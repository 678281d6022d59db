"""How a node of a torch graph names its kernel: by a number in this process, and by saved text in any other."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import uuid
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from pypto.error import PyptoRtError
from pypto.frontend.call_forms import CallForm, Position, with_constants
from pypto.frontend.variants import Variant, Variants
from pypto.runtime import torch_internals
from pypto.runtime.kernel import Kernel
from pypto.runtime.launches import FromGraph, Given
from pypto.torch_bridge import saved
from pypto.tracing.sameness import constant_key

MAX_NAMES = 2048  # of sites in graphs that carry their programs, and can do without the user's kernel


class UsersKernel(Hashable, Protocol):
    """What this package needs of a `JitKernel`."""

    is_method: bool
    is_differentiable: bool
    # What graphs of `torch.compile` refer to. Dynamo guards those on the kernel, so this need not outlive it.
    in_graphs: dict[Hashable, Any]

    def variants_for(self, form: CallForm) -> Variants: ...

    def call_unwrapped(
        self, form: CallForm, args: tuple[Any, ...], kwargs: dict[str, Any], given: Given = None
    ) -> Any: ...


@dataclass(frozen=True, eq=False)
class CallSite:
    """The part of a call that a graph cannot hold, and the variant that the call selected when it was captured."""

    owner: UsersKernel
    variants: Variants
    form: CallForm
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    variant: Variant
    numbers: tuple[Position, ...]  # the constants that the graph passes, each in a tensor
    is_fixed: bool = False  # the graph holds the derivative of this variant

    def __repr__(self) -> str:
        return repr(self.owner)

    @property
    def kernel(self) -> Kernel:
        return self.variant.kernel

    @property
    def arity(self) -> int:
        return len(self.variant.trace.types)

    def kernel_for(self, tensors: Sequence[torch.Tensor]) -> Kernel:
        """Returns the kernel that `call` would run. A graph may be given new dtypes and static sizes."""
        if torch_internals.tensors_are_fake() or self.numbers:
            return self.kernel
        with torch_internals.suspended(), self.variant.trace.autocast.entered():
            examples = map(torch_internals.example_of, tensors[: len(self.form)])
            arguments = self.variants.parameters.bind((*examples, *self.args), self.kwargs)
            return self.variants.select(arguments.on_device_of(tensors), ()).kernel

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Runs the kernel. `tensors` are the arguments, hidden too, any allocated results, and the numbers."""
        if self.is_fixed and not self.variant.trace.guards.hold():
            message = f"something that {self} reads has changed since torch captured its gradient"
            raise PyptoRtError(RuntimeError(f"{message}. Pass it as an argument, or call torch.compiler.reset()"))
        end = len(tensors) - len(self.numbers)
        values = {position: tensor.item() for position, tensor in zip(self.numbers, tensors[end:], strict=True)}
        args, kwargs = with_constants(self.args, self.kwargs, values) if values else (self.args, self.kwargs)
        count = len(self.form)
        given = FromGraph(tensors[self.arity : end] or None, tensors[count : self.arity], self.variant.trace.hidden_key)
        mode = self.variant.trace.autocast  # which a compiled graph does not run in
        with mode.entered() if mode.dtype or torch_internals.is_any_autocast_on() else contextlib.nullcontext():
            return self.owner.call_unwrapped(self.form, (*tensors[:count], *args), kwargs, given)


class _Name(NamedTuple):
    number: int
    text: str
    site: CallSite  # which it keeps alive


_sites: weakref.WeakValueDictionary[int, CallSite] = weakref.WeakValueDictionary()
_names: dict[Hashable, _Name] = {}  # the oldest comes first
_temporary, _private = itertools.count(-1, -1), itertools.count()


@contextlib.contextmanager
def named(site: CallSite, argument_dtypes: Sequence[torch.dtype]) -> Iterator[tuple[int, str]]:
    """Yields the site's number and its saved text. They last only for the block unless a graph is being captured."""
    if torch_internals.is_capturing():
        yield _lasting_name(site, argument_dtypes)
        return
    _sites[number := next(_temporary)] = site
    try:
        yield number, ""
    finally:
        del _sites[number]


def _lasting_name(site: CallSite, argument_dtypes: Sequence[torch.dtype]) -> tuple[int, str]:
    """Returns a number and a text for a graph to keep.

    The number is a hash of the program, so it cannot mean another kernel in another process. A graph of `torch.compile`
    gets no text, and the same number in each run of a script, so that Inductor's cache serves it.
    """
    is_private = torch_internals.graph_is_private()
    constants = constant_key((site.form, site.args, site.kwargs, site.numbers, site.is_fixed))
    key = site.owner, site.kernel, constants, *argument_dtypes, is_private
    names = site.owner.in_graphs if is_private else _names
    name: _Name | None = names.get(key)
    while not name:
        text = saved.text_of(site.kernel.program, argument_dtypes, site.variant.trace.results)
        digest = hashlib.sha256(f"{next(_private) if is_private else uuid.uuid4()} {text}".encode()).digest()
        number = int.from_bytes(digest[:6], "big")
        if _sites.setdefault(number, site) is site:
            name = names.setdefault(key, _Name(number, "" if is_private else text, site))
    if len(_names) > MAX_NAMES:
        _names.pop(next(iter(_names)), None)
    return name.number, name.text


def find(number: int, text: str) -> CallSite | saved.SavedKernel:
    """Returns what a node calls.

    That is the user's kernel, which can serve other static sizes too, while it exists and its guards hold. Otherwise it
    is the saved program.
    """
    site = _sites.get(number)
    if site and (not text or site.variant.trace.guards.hold()):
        return site
    if not text:
        message = "torch.compile made this graph, and it runs only in the process that holds its kernel"
        raise PyptoRtError(RuntimeError(f"{message}. Save models with torch.export"))
    return saved.load(text)
