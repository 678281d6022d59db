"""A variant as text in a torch graph, which another process can run without the kernel's source.

Users keep that text in files. `docs/pytorch.md` has the format.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from pypto.backends import subnormals
from pypto.error import PyptoError, PyptoRtError, value_error
from pypto.frontend.parameters import common_device
from pypto.frontend.results import NamedAxes, as_returned, require_one_size_a_name, torch_shape
from pypto.ir import serialisation
from pypto.ir.expr import Expr, as_exprs
from pypto.ir.nodes import Program
from pypto.ir.saved_names import VERSION
from pypto.ir.validation import validate
from pypto.passes.unwritten import zero_unwritten
from pypto.runtime import dtypes, launches, torch_internals
from pypto.runtime.torch_tensors import made_like_all, require_plain, with_lazy_computed
from pypto.tools.observed import ObservedKernel
from pypto.tools.requests import NO_REQUESTS

Shapes = Sequence[tuple[int, ...]]


def text_of(program: Program, argument_dtypes: Sequence[torch.dtype], named_axes: NamedAxes | None = None) -> str:
    """The parameters that have no argument are results."""
    content: dict[str, object] = {"arguments": [str(dtype) for dtype in argument_dtypes]}
    content |= {"named_axes": named_axes} if named_axes else {}
    body = json.dumps(content | {"entries": serialisation.encode(program)}, separators=(",", ":"))
    return f"openpto {VERSION} {_checksum(body)} {body}"


def _checksum(body: str) -> str:
    return hashlib.sha256(body.encode(errors="replace")).hexdigest()


@functools.lru_cache(maxsize=1024)
def load(text: str) -> SavedKernel:
    if not (header := re.match(r"openpto (\d{1,9}) ", text)):
        _refuse("is damaged: it does not begin with a format version")
    if not 1 <= int(header[1]) <= VERSION:
        _refuse(f"has format version {header[1]}, and this release reads 1 to {VERSION}", "Upgrade OpenPTO, or save")
    checksum, _, body = text[header.end() :].partition(" ")
    if checksum != _checksum(body):
        _refuse("is damaged: its checksum does not match")
    with _blaming_the_text("is no program that this release can read"):
        content = json.loads(body)
        validate(program := serialisation.decode(content["entries"]))
        argument_dtypes, named_axes = content["arguments"], content.get("named_axes", {})
        _validate_signature(program, argument_dtypes, named_axes)
        # A program of version 1 may leave its results partly unwritten.
        program = zero_unwritten(program, len(program.parameters) - len(argument_dtypes))
        return SavedKernel(program, argument_dtypes, named_axes)


def _validate_signature(program: Program, argument_dtypes: Sequence[str], named_axes: NamedAxes) -> None:
    arguments = program.parameters[: len(argument_dtypes)]
    for buffer, name in zip(arguments, argument_dtypes, strict=True):
        if not dtypes.can_hold(vars(torch)[name.removeprefix("torch.")], buffer.dtype):
            raise ValueError(f"`{buffer.name}` is {buffer.dtype.label}, and its argument {name}")
    places = {(number, axis) for number, buffer in enumerate(arguments) for axis in range(len(buffer.shape))}
    used = [*(size[:2] for size in program.dynamic_axes), *(x for axes in named_axes.values() for x in axes)]
    if not all((operator.index(number), operator.index(axis)) in places for number, axis in used):
        raise ValueError("a size is taken from an axis that no argument has")


@contextlib.contextmanager
def _blaming_the_text(fault: str) -> Iterator[None]:
    """Edited text can upset any constructor, rule or pass."""
    try:
        yield
    except PyptoError:
        raise
    except Exception as error:
        cause = f"it has no field or kind {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        _refuse(f"{fault} ({cause:.500})")


def _refuse(fault: str, remedy: str = "Save") -> NoReturn:
    raise PyptoRtError(ValueError(f"a kernel saved in this graph {fault}. {remedy} the model again from its source"))


class SavedKernel:
    """Its constants, dtypes and static sizes are those that it was saved with."""

    def __init__(self, program: Program, argument_dtypes: Sequence[str], named_axes: NamedAxes) -> None:
        self.kernel, self.arity = ObservedKernel(program, NO_REQUESTS), len(argument_dtypes)
        self._parameters, self._named_axes = program.parameters, named_axes
        self._dtypes = [*argument_dtypes, *(str(dtypes.to_torch(x.dtype)) for x in program.parameters[self.arity :])]

    def __repr__(self) -> str:
        return f"<saved pypto kernel {self.kernel.program.name}>"

    def _shapes(self, tensors: Sequence[torch.Tensor]) -> tuple[Shapes, Shapes]:
        """Checks the tensors. Gives the extents of all parameters, and torch's shapes of the results still to make."""
        if len(tensors) not in (self.arity, len(self._parameters)):
            value_error(f"{self} takes {self.arity} tensors, and got {len(tensors)}")
        shapes, signature = [self._extents(number, x) for number, x in enumerate(tensors)], self.kernel.signature
        sizes = dict(zip(signature.size_variables, as_exprs(signature.extents(shapes)), strict=True))

        def evaluated(shape: Sequence[Expr]) -> tuple[int, ...]:
            return tuple(extent.substitute(sizes).const for extent in shape)

        require_one_size_a_name(self._named_axes, shapes)
        wanted = [evaluated(parameter.shape) for parameter in self._parameters]
        for number, shape in enumerate(shapes):
            if shape != wanted[number]:
                self._refuse_argument(number, f"the shape {list(shape)}")
        return wanted, [evaluated(torch_shape(each)) for each in self._parameters[len(tensors) :]]

    def _allocated(self, shapes: Shapes, make: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        buffers = self._parameters[len(self._parameters) - len(shapes) :]
        return [make(shape, dtype=dtypes.to_torch(x.dtype)) for shape, x in zip(shapes, buffers, strict=True)]

    def results_for(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Allocates the results for arguments that torch is tracing or transforming."""
        with torch_internals.suspended():
            _, shapes = self._shapes([*map(torch_internals.example_of, arguments)])
        return self._allocated(shapes, made_like_all(arguments).new_empty if arguments else torch.empty)

    @subnormals.kept()
    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Takes the arguments, and then the results if the graph has allocated them."""
        wanted, shapes = self._shapes(tensors)
        device, kernel = common_device({tensor.device for tensor in tensors}), self.kernel
        with _blaming_the_text("cannot be compiled for this call"):
            results = self._allocated(shapes, functools.partial(torch.empty, device=device))
            operands = launches.Operands([*with_lazy_computed(tensors, kernel.signature), *results], wanted)
            executable = kernel.executable_for(kernel.pattern(operands.tensors), device, False)
        run = _blaming_the_text("cannot be run")(kernel.run)
        execute = functools.partial(run, executable, kernel.arguments(operands))
        launches.submit(launches.Launch(operands.tensors, kernel.signature.written, execute))
        return as_returned(operands.tensors[self.arity :])

    def _extents(self, number: int, tensor: torch.Tensor) -> tuple[int, ...]:
        parameter = self._parameters[number]
        require_plain(tensor, f"the argument for `{parameter.name}` of {self}")
        if str(tensor.dtype) != self._dtypes[number]:
            self._refuse_argument(number, str(tensor.dtype))
        if len(extents := dtypes.extents_of(tensor, parameter.dtype)) != len(parameter.shape):
            self._refuse_argument(number, f"the shape {list(extents)}")
        return extents

    def _refuse_argument(self, number: int, actual: str) -> NoReturn:
        parameter = self._parameters[number]
        value_error(
            f"{self} was saved for `{parameter.name}` of {self._dtypes[number]} {list(parameter.shape)}, and got "
            f"{actual}. Annotate the axes that vary with pypto.DYNAMIC, and save the model again"
        )
