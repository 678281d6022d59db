"""Run-time branches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, truth
from pypto.language import joins, options
from pypto.language.recorder import Recorder, Region


class Branch:
    """Records an `If`: each arm in turn, from the same state, and then `finish`."""

    def __init__(self, recorder: Recorder, condition: Expr) -> None:
        self.recorder, self.condition = recorder, truth(condition)
        self.arms: list[Region] = []
        self._outcomes: list[joins.Outcome] = []
        self._options = contextlib.ExitStack()

    def open_arm(self) -> None:
        self.arms.append(self.recorder.open("arm"))
        self._options.enter_context(options.scope())

    def close_arm(self) -> None:
        self._options.close()
        self.recorder.close(self.arms[-1])
        self._outcomes.append(joins.rewind(self.arms[-1]))

    def dissolve(self) -> bool:
        """Finishes without an `If`, if the arms only read scalars, which is safe whatever the condition."""
        only_reads = all(isinstance(node, ir.ReadScalar | ir.Get) for arm in self.arms for node in arm.nodes)
        if not only_reads or any(self._outcomes):
            return False
        for arm in self.arms:
            self.recorder.region.nodes.extend(arm.nodes)
            arm.joined = True
        return True

    def finish(self) -> None:
        then, otherwise = self.arms
        joins.join(self._outcomes, self.recorder.region, str(then.loc))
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
