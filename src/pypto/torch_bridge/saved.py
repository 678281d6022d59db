"""A variant's program as text in a torch graph, which another process can run without the kernel's source.

Users keep that text in files. `docs/pytorch.md` has the format.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

from pypto.backends import subnormals
from pypto.error import PyptoError, PyptoRtError, value_error
from pypto.ir import serialisation
from pypto.ir.expr import ONE
from pypto.ir.nodes import Program
from pypto.ir.saved_names import VERSION
from pypto.ir.validation import validate
from pypto.passes.unwritten import zero_unwritten
from pypto.runtime import dtypes, launches, routing, torch_internals
from pypto.runtime.results import NamedAxes, ResultTypes, Shapes, evaluate
from pypto.runtime.torch_tensors import made_like_all, require_plain
from pypto.tools.observed import ObservedKernel


def text_of(program: Program, argument_dtypes: Sequence[torch.dtype], results: ResultTypes | None = None) -> str:
    """Returns the saved form of a program. Its parameters beyond `argument_dtypes` are results."""
    content: dict[str, object] = {"arguments": [str(dtype) for dtype in argument_dtypes]}
    if results:
        optional = {"named_axes": results.named_axes, "without_axes": results.without_axes}
        content |= {field: value for field, value in optional.items() if value}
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
        return SavedKernel(program, argument_dtypes, named_axes, content.get("without_axes", ()))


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
    """Turns an unexpected error into a refusal of the text, since an edit can upset any constructor, rule or pass."""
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
    """A loaded program. Its constants, dtypes and static sizes are those that it was saved with."""

    def __init__(
        self, program: Program, argument_dtypes: Sequence[str], named_axes: NamedAxes, without_axes: Sequence[int]
    ) -> None:
        self.arity, self._parameters = len(argument_dtypes), program.parameters
        results = ResultTypes(program, len(program.parameters) - self.arity, named_axes, without_axes=without_axes)
        if any(results.buffers[number].shape != (ONE,) for number in without_axes):
            raise ValueError("a result with no axes has more than one element")
        # A program of version 1 may leave its results partly unwritten.
        self.kernel = ObservedKernel(zero_unwritten(program, results.count), results)
        self._dtypes = [*argument_dtypes, *(str(dtypes.to_torch(x.dtype)) for x in results.buffers)]

    def __repr__(self) -> str:
        return f"<saved pypto kernel {self.kernel.program.name}>"

    def kernel_for(self, tensors: Sequence[torch.Tensor]) -> ObservedKernel:
        return self.kernel

    def results_for(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Allocates the results for arguments that torch is capturing or transforming."""
        with torch_internals.suspended():
            shapes = self._checked_shapes([*map(torch_internals.example_of, arguments)])
        results, like = self.kernel.results, made_like_all(arguments) if arguments else None
        return results.allocate(results.shapes(shapes), routing.HOST if like is None else like.device, like)

    @subnormals.kept()
    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Runs the kernel. `tensors` are the arguments, and then the results if the graph has allocated them."""
        shapes, device = self._checked_shapes(tensors), routing.common_device({x.device for x in tensors})
        arguments, given = tensors[: self.arity], tensors[self.arity :] or None
        with _blaming_the_text("cannot be compiled for this call"):
            launch = launches.prepare(self.kernel, launches.bind(self.kernel, arguments, shapes, device, given=given))
        with _blaming_the_text("cannot be run"):
            return launch.submit()

    def _checked_shapes(self, tensors: Sequence[torch.Tensor]) -> Shapes:
        """Checks the tensors against the program's parameters, and returns the shapes of the arguments."""
        if len(tensors) not in (self.arity, len(self._parameters)):
            value_error(f"{self} takes {self.arity} tensors, and got {len(tensors)}")
        shapes = [self._extents(number, tensor) for number, tensor in enumerate(tensors)]
        sizes = self.kernel.signature.sizes_for(shapes)
        for number, shape in enumerate(shapes):
            if shape != tuple(evaluate(extent, sizes) for extent in self._parameters[number].shape):
                self._refuse_argument(number, f"the shape {list(shape)}")
        return shapes[: self.arity]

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
