"""The types of local tensors where paths meet: after a branch, and round a loop."""

from __future__ import annotations

from collections.abc import Sequence

from pypto.error import runtime_error
from pypto.language.recorder import Region
from pypto.language.variable import State, TileType, Variable

Outcome = dict[Variable, State]


def rewind(arm: Region) -> Outcome:
    """Gives the variables back the types that they had before `arm`, and says what it left them with."""
    outcome = {variable: variable.state for variable in arm.changed}
    for variable, before in arm.changed.items():
        if arm.replayed:
            variable.settle_in(arm)
        # What was never written has no type worth restoring, and another iteration may have filled it.
        variable.state = before if before.is_written else variable.state._replace(assigned_in=before.assigned_in)
    return outcome


def join(outcomes: Sequence[Outcome], region: Region, where: str) -> None:
    """Merges the states left by alternative paths, all rewound, that meet in `region`."""
    for variable in {variable: None for outcome in outcomes for variable in outcome}:
        states = [outcome.get(variable, variable.state) for outcome in outcomes]
        types = {state.type: None for state in states if state.is_written}
        conflict = next((state.conflict for state in states if state.conflict), "")
        if len(types) > 1:
            conflict = (
                f"`{variable.name}` is {' or '.join(map(describe, types))}, depending on the branch taken at {where}. "
                "Give it one shape and dtype on every path"
            )
        always = all(state.assigned_in is not variable.state.assigned_in for state in states)
        variable.state = State(next(iter(types)), region if always else variable.state.assigned_in, True, conflict)


def close_loop(body: Region) -> None:
    """Checks that what the next iteration reads has the type that this one left."""
    for variable in body.changed:
        state, read_as = variable.state, body.exposed.get(variable)
        if read_as and (state.conflict or read_as != state.type):
            runtime_error(state.conflict or changing_type(variable.name, read_as, describe(state.type), body))


def describe(kind: TileType | None) -> str:
    return str(kind or "of run-time shape")


def changing_type(name: str, before: object, after: object, body: Region) -> str:
    return (
        f"`{name}` is read as {before} in the loop at {body.loc}, but the body leaves it {after}. "
        "What one iteration hands to the next must keep its shape and dtype"
    )
