"""Refuses updates that nothing reads. In PyTorch they would have changed a slice's source, or an argument."""

from __future__ import annotations

from pypto.error import runtime_error
from pypto.ir import nodes as ir
from pypto.language.recording import current
from pypto.language.tensor.variable import Variable


class SnapshotWrites:
    """The writes to one snapshot. If any of them is read, the program knows that the snapshot is a copy."""

    def __init__(self, snapshot: Variable) -> None:
        self._snapshot, self._time = snapshot, next(snapshot.recorder.clock)
        self._region, self._loc = snapshot.recorder.region, snapshot.recorder.here()
        self._values: list[ir.Tile] = []
        snapshot.recorder.final_checks.append(self._check)

    def add(self) -> None:
        self._snapshot.recorder.updates.update(self._snapshot.buffers)
        if value := self._snapshot.latest:
            self._values.append(value)
            self._snapshot.recorder.updates.add(value)

    def _check(self) -> None:
        snapshot = self._snapshot
        # A loop that happens to run once would have read it in its second iteration.
        is_for_next_time = any(x.kind == "once" and snapshot in x.exposed for x in self._region.outward())
        # Its only reader may be the next write, as in `row[:] = row + x`.
        is_used = not snapshot.recorder.used.isdisjoint([*self._values, *snapshot.buffers])
        if not (is_for_next_time or (is_used and snapshot.is_read_after(self._time, self._region))):
            runtime_error(
                "this write would be lost: nothing reads it. In PyPTO a slice, `view`, `reshape([...])` or `transpose` "
                f"is a copy. Write into the source with one key, as in `out[i, j] = ...`\n{self._loc.render()}"
            )


def refuse_if_unread(updated: ir.Tile, name: str | None) -> None:
    """For `-=` or its like, which gave `updated` and left its operand as it was: `name`, or else a slice."""
    recorder, loc = current(), current().here()
    remedy = f"Use `{name}[:] -= ...`" if name else "Update the source with one key, as in `out[i] -= ...`"

    def check() -> None:
        if updated not in recorder.used:
            runtime_error(
                "this update would be lost. In PyPTO an operator such as `-=` only rebinds the name, and nothing reads "
                f"the result. {remedy}\n{loc.render()}"
            )

    recorder.updates.add(updated)
    recorder.final_checks.append(check)
