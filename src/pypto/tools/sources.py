"""Names the groups, tiles and tensors of a schedule by the lines that the user wrote."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from pypto.ir import names
from pypto.ir import nodes as ir
from pypto.ir.location import NOWHERE, Location
from pypto.schedule import terms
from pypto.schedule.nodes import Group, Stage

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_ASSIGNED = re.compile(r"([\w.]+)(\[[^=]*\] *[-+*/]?=(?!=)|\.(move|assemble)\()")


def place(loc: Location) -> str:
    return "(no line)" if loc is NOWHERE else f"{Path(loc.file).name}:{loc.line}"


def places(locs: Iterable[Location]) -> str:
    """Returns the lines in short, as in `model.py:7-9,12`."""
    runs: dict[str, list[list[int]]] = defaultdict(list)
    for file, line in sorted({(Path(loc.file).name, loc.line) for loc in locs if loc is not NOWHERE}):
        if runs[file] and runs[file][-1][1] == line - 1:
            runs[file][-1][1] = line
        else:
            runs[file].append([line, line])
    return " ".join(f"{file}:" + ",".join(f"{a}-{b}" if a < b else str(a) for a, b in runs[file]) for file in runs)


def operations(group: Group) -> dict[Location, list[str]]:
    """Returns the names of the group's operations for each line, in the order of the source."""
    found: dict[Location, Counter[str]] = defaultdict(Counter)
    for stage in group.stages:
        for loc, name in _operations(stage):
            found[loc][name] += 1
    return {
        loc: [name if count == 1 else f"{name} x{count}" for name, count in found[loc].items()]
        for loc in sorted(found, key=_lines)
    } or {group.loc: ["copy"]}


def operation(tile: ir.Tile) -> str:
    """Returns the operation that made `tile`, as a noun."""
    match tile:
        case ir.Elementwise():
            return tile.opcode
        case ir.Reduce() | ir.Scan():
            return ("cum" if isinstance(tile, ir.Scan) else "") + _REDUCTIONS[tile.combiner]
        case ir.Load():
            return f"{'gather from' if tile.lookups else 'view of'} {tensor(tile.ref.buffer)}"
        case ir.Remap() if not tile.lookups:
            axes = ir.axes(tile.shape)
            return "transpose" if tile.index != axes and set(tile.index) == set(axes) else "view"
        case ir.Remap():
            return "gather"
    return "indices" if isinstance(tile, ir.Position) else type(tile).__name__.lower()


def tensor(state: ir.State, write: Location = NOWHERE) -> str:
    """Returns the name of `state`. An unnamed local goes by the assignment on the line of a `write` to it."""
    if state.name not in names.UNNAMED or (isinstance(state, ir.Buffer) and state.is_external):
        return names.described(state.name)
    assigned = _ASSIGNED.match(write.text)
    return f"`{assigned[1]}`" if assigned else "a local tensor"


def _lines(loc: Location) -> tuple[int, ...]:
    return (*_lines(loc.caller), loc.line) if loc.caller else (loc.line,)


def _operations(stage: Stage) -> Iterator[tuple[Location, str]]:
    for term in reversed(stage.terms):
        match term:
            case terms.Apply() if term.loc is not NOWHERE:
                yield term.loc, term.opcode
            case terms.Convert() if term.loc is not NOWHERE:
                yield term.loc, f"cast to {term.dtype.label}"
            case terms.Fold():
                yield stage.loc, _REDUCTIONS[term.combiner]
            case terms.RoutineResult():
                yield stage.loc, term.name
    if stage.kind == "sort":
        yield stage.loc, "sort"
    elif stage.kind != "map" and stage.combiner:
        yield stage.loc, ("cum" if stage.kind == "scan" else "") + _REDUCTIONS[stage.combiner]
    elif stage.target.buffer.is_external:
        yield stage.loc, f"write {names.listed(stage.target.buffer.name)}"
    elif isinstance(stage.value, terms.Access | terms.Constant) and stage.loc is not NOWHERE:
        yield stage.loc, "copy" if isinstance(stage.value, terms.Access) else "fill"
