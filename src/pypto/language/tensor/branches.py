"""Run-time branches, and the states of variables where paths merge: after a branch, and at a loop's header."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NoReturn

from pypto.error import runtime_error
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, truth
from pypto.language import options
from pypto.language.recording import Recorder
from pypto.language.regions import Region, Stateful, TileType, VariableState

Outcome = dict[Stateful, VariableState]  # of the variables that one path changed


class Branch:
    """Records an `If`: each arm in turn, from the same state, and then `finish`."""

    def __init__(self, recorder: Recorder, condition: Expr) -> None:
        self.recorder, self.condition = recorder, truth(condition)
        self.arms: list[Region] = []
        self._outcomes: list[Outcome] = []
        self._options = contextlib.ExitStack()

    def open_arm(self) -> None:
        self.arms.append(self.recorder.open("arm"))
        self._options.enter_context(options.scope())

    def close_arm(self) -> None:
        self._options.close()
        self.recorder.close(self.arms[-1])
        self._outcomes.append(rewind(self.arms[-1]))

    def speculate(self) -> bool:
        """Finishes without an `If`, if the arms only read scalars, which is safe whatever the condition."""
        only_reads = all(isinstance(node, ir.ReadScalar | ir.Get) for arm in self.arms for node in arm.nodes)
        if not only_reads or any(self._outcomes):
            return False
        for arm in self.arms:
            self.recorder.region.nodes.extend(arm.nodes)
            arm.is_inlined = True
        return True

    def finish(self, without: int | None = None) -> None:
        """Records the `If`, and merges the states that its arms left. `without` numbers an arm that raises."""
        then, otherwise = self.arms
        outcomes = [each for number, each in enumerate(self._outcomes) if number != without]
        merge_outcomes(outcomes, self.recorder.region, str(then.loc))
        self.recorder.emit(ir.If(self.condition, then.nodes, otherwise.nodes, loc=then.loc))


@contextlib.contextmanager
def only_if(recorder: Recorder, condition: Expr) -> Iterator[None]:
    branch = Branch(recorder, condition)
    branch.open_arm()
    yield
    branch.close_arm()
    branch.open_arm()
    branch.close_arm()
    branch.finish()


def rewind(arm: Region) -> Outcome:
    """Gives the variables back the states that they had before `arm`, and says what it left them with."""
    outcome = {variable: variable.state for variable in arm.changed}
    for variable, before in arm.changed.items():
        if arm.is_one_path:
            variable.materialise_in(arm)
        # What was never written has no type worth restoring, and another iteration may have filled it.
        variable.state = before if before.is_written else variable.state._replace(assigned_in=before.assigned_in)
    return outcome


def merge_outcomes(outcomes: Sequence[Outcome], region: Region, where: str) -> None:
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
        assigned_in = region if always else variable.state.assigned_in
        variable.state = VariableState(next(iter(types)), assigned_in, True, conflict)


def check_back_edge(body: Region) -> None:
    """Checks that each variable that the next iteration reads has the type that this one read."""
    for variable in body.changed:
        state, read_as = variable.state, body.exposed.get(variable)
        if read_as and state.conflict:
            runtime_error(state.conflict)
        if read_as and read_as != state.type:
            refuse_changing_type(variable.name, read_as, describe(state.type), body)


def describe(kind: TileType | None) -> str:
    return str(kind or "of run-time shape")


def refuse_changing_type(name: str, before: object, after: object, body: Region) -> NoReturn:
    runtime_error(
        f"`{name}` is read as {before} in the loop at {body.loc}, but the body leaves it {after}. "
        "What one iteration hands to the next must keep its shape and dtype. Start it from pypto.zeros of the "
        "final type, and to collect tiles, write them into a tensor"
    )
