"""Outputs that are rebound, as in `out = a + b`, where they should have been written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import FrameType

from pypto.checker.findings import Finding, Kind
from pypto.error import FeError
from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO
from pypto.ir.location import Location
from pypto.ir.traverse import read_in, written_in
from pypto.language.tensor.tensor import Tensor

_REBOUND = "`{0} = ...` only rebinds the name, so the argument is not written"


def lost_output(name: str, location: Location) -> FeError:
    """The error for a parameter whose name is rebound, and which the kernel neither reads nor writes."""
    return FeError(ValueError(f"{_REBOUND.format(name)}. Use `{name}[:] = ...`\n{location.render()}"))


def rebound_outputs(program: ir.Program, rebound: Mapping[ir.Buffer, tuple[str, Location]]) -> list[Finding]:
    """Returns a finding for each rebound parameter that is never used, or for all if the kernel writes nothing."""
    if not rebound:
        return []
    written = written_in(program.body) & set(program.parameters)
    used = written | read_in(program.body) if written else set()
    return [
        Finding(Kind.REBOUND, location, _REBOUND.format(name), f"Use `{name}[:] = ...`")
        for buffer, (name, location) in rebound.items()
        if buffer not in used
    ]


def unwritten_results(program: ir.Program, first: int, location: Location) -> list[Finding]:
    """Returns a finding for each result that nothing writes. The parameters from `first` on are the results."""
    written = written_in(program.body)
    return [
        Finding(Kind.UNWRITTEN, location, f"`{buffer.name}` is returned, but nothing writes it", "Give it a value")
        for buffer in program.parameters[first:]
        if buffer not in written and ZERO not in buffer.shape
    ]


class ParameterNames:
    """Finds the parameters that a builder block rebinds, by comparing its frame's names before and after it."""

    def __init__(self, frame: FrameType, parameters: Sequence[Tensor]) -> None:
        self._frame, self._start = frame, Location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        names = {id(value): name for name, value in frame.f_locals.items()}
        self._names = [(names.get(id(tensor), ""), tensor) for tensor in parameters]

    def rebound(self, program: ir.Program) -> dict[ir.Buffer, tuple[str, Location]]:
        """Each parameter whose name now stands for another tensor, with that name and the line that made the tensor."""
        rebound, values = {}, self._frame.f_locals
        for buffer, (name, old) in zip(program.parameters, self._names, strict=True):
            if isinstance(new := values.get(name), Tensor) and new is not old:
                rebound[buffer] = name, tile.loc if (tile := new.contents.latest_tile()) else self._start
        return rebound
