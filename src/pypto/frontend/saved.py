"""A variant as text in a torch graph, which another process can run without the kernel's source.

Users keep that text in files. `docs/pytorch.md` has the format.
"""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from pypto.backends import subnormals
from pypto.error import PyptoRtError, value_error
from pypto.frontend import gradients
from pypto.frontend.parameters import common_device
from pypto.frontend.results import as_returned, torch_shape
from pypto.frontend.torch_tensors import require_plain, with_lazy_computed
from pypto.ir import serialisation
from pypto.ir.expr import Expr, as_exprs
from pypto.ir.nodes import Program
from pypto.runtime import dtypes, launches
from pypto.tools.observed import ObservedKernel
from pypto.tools.requests import NO_REQUESTS

VERSION = 1


def text_of(program: Program, argument_dtypes: Sequence[torch.dtype]) -> str:
    """The parameters that have no argument are results."""
    content = {"arguments": [str(dtype) for dtype in argument_dtypes], "entries": serialisation.encode(program)}
    body = json.dumps(content, separators=(",", ":"))
    return f"openpto {VERSION} {_checksum(body)} {body}"


def _checksum(body: str) -> str:
    return hashlib.sha256(body.encode(errors="replace")).hexdigest()


@functools.lru_cache(maxsize=1024)
def load(text: str) -> SavedKernel:
    if not (header := re.match(r"openpto (\d{1,9}) ", text)):
        _refuse("is damaged: it does not begin with a format version")
    if int(header[1]) != VERSION:
        _refuse(f"has format version {header[1]}, and this release reads {VERSION}", "Upgrade OpenPTO, or save")
    checksum, _, body = text[header.end() :].partition(" ")
    if checksum != _checksum(body):
        _refuse("is damaged: its checksum does not match")
    try:
        content = json.loads(body)
        return SavedKernel(serialisation.decode(content["entries"]), content["arguments"])
    except Exception as error:  # whichever constructor or rule of the IR it upsets
        _refuse(f"is no program that this release can read ({type(error).__name__}: {error})")


def _refuse(fault: str, remedy: str = "Save") -> NoReturn:
    raise PyptoRtError(ValueError(f"a kernel saved in this graph {fault}. {remedy} the model again from its source"))


class SavedKernel:
    """Its constants, dtypes and static sizes are those that it was saved with."""

    def __init__(self, program: Program, argument_dtypes: Sequence[str]) -> None:
        self.kernel, self.arity = ObservedKernel(program, NO_REQUESTS), len(argument_dtypes)
        self._parameters = program.parameters
        self._dtypes = [*argument_dtypes, *(str(dtypes.to_torch(x.dtype)) for x in program.parameters[self.arity :])]

    def __repr__(self) -> str:
        return f"<saved pypto kernel {self.kernel.program.name}>"

    @property
    def owner(self) -> object:
        return self

    @subnormals.kept()
    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Takes the arguments, and then the results if the graph has allocated them."""
        if len(tensors) not in (self.arity, len(self._parameters)):
            value_error(f"{self} takes {self.arity} tensors, and got {len(tensors)}")
        shapes = [self._extents(number, tensor) for number, tensor in enumerate(tensors)]
        device, kernel = common_device({tensor.device for tensor in tensors}), self.kernel
        sizes = dict(zip(kernel.signature.size_variables, as_exprs(kernel.signature.extents(shapes)), strict=True))

        def evaluated(shape: Sequence[Expr]) -> tuple[int, ...]:
            return tuple(extent.substitute(sizes).const for extent in shape)

        wanted = [evaluated(parameter.shape) for parameter in self._parameters]
        for number, shape in enumerate(shapes):
            if shape != wanted[number]:
                self._refuse_argument(number, f"the shape {list(shape)}")
        results = [
            torch.empty(evaluated(torch_shape(each)), dtype=dtypes.to_torch(each.dtype), device=device)
            for each in self._parameters[len(tensors) :]
        ]
        operands = launches.Operands([*with_lazy_computed(tensors, kernel.signature), *results], wanted)
        executable = kernel.executable_for(kernel.pattern(operands.tensors), device, False)
        execute = functools.partial(kernel.run, executable, kernel.arguments(operands))
        with gradients.accounted(self, kernel, tensors):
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
