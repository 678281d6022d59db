"""Refuses updates that nothing reads. In PyTorch they would have changed a slice's source, or an argument."""

from __future__ import annotations

from pypto.error import runtime_error
from pypto.ir import nodes as ir
from pypto.ir.traverse import buffer_read, operands
from pypto.language.recording import current
from pypto.language.tensor.variable import Variable
from pypto.passes.dead_code import is_observed, slice_of


class Updates(set[ir.Tile | ir.Buffer]):
    """The values and buffers of one kernel that are lost unless something reads them."""

    _used: set[object] | None = None

    def used_in(self, body: ir.Block) -> set[object]:
        """Returns the nodes of a finished kernel that go into anything but these, and the buffers that they read."""
        if self._used is None:
            self._used = self._find_used(body)
        return self._used

    def _find_used(self, body: ir.Block) -> set[object]:
        inner = {operand for node in ir.walk(body) for operand in operands(node)}

        def is_use(node: ir.Node) -> bool:
            is_last = isinstance(node, ir.Tile) and not (node in inner or node in self or isinstance(node, ir.Load))
            is_stored = isinstance(node, ir.Store) and node.ref.buffer not in self
            return is_last or is_stored or is_observed(node) or isinstance(node, ir.Print)

        nodes = list(ir.walk(slice_of(body, is_use)))
        return {*nodes, *map(buffer_read, nodes)}


class SnapshotWrites:
    """The writes to one snapshot. If any of them is read, the program knows that the snapshot is a copy."""

    def __init__(self, snapshot: Variable) -> None:
        self._snapshot, self._time = snapshot, snapshot.recorder.clock.tick()
        self._region, self._loc = snapshot.recorder.region, snapshot.recorder.here()
        self._values: list[ir.Tile] = []
        self._updates = snapshot.recorder.state(Updates)
        snapshot.recorder.final_checks.append(self._check)

    def add(self) -> None:
        self._updates.update(self._snapshot.buffers)
        if value := self._snapshot.latest:
            self._values.append(value)
            self._updates.add(value)

    def _check(self) -> None:
        snapshot = self._snapshot
        # A loop that happens to run once would have read it in its second iteration.
        is_for_next_time = any(x.kind == "once" and snapshot in x.exposed for x in self._region.outward())
        # Its only reader may be the next write, as in `row[:] = row + x`.
        is_used = not self._updates.used_in(snapshot.recorder.top.nodes).isdisjoint([*self._values, *snapshot.buffers])
        if not (
            is_for_next_time
            or snapshot.recorder.is_one_path
            or (is_used and snapshot.is_read_after(self._time, self._region))
        ):
            runtime_error(
                "this write would be lost: nothing reads it. In PyPTO a slice, `view`, `reshape([...])` or `transpose` "
                f"is a copy. Write into the source with one key, as in `out[i, j] = ...`\n{self._loc.render()}"
            )


def refuse_if_unread(updated: ir.Tile, name: str | None) -> None:
    """Refuses the kernel if nothing reads `updated`, which `-=` or its like gave for `name`, or else for a slice."""
    recorder, loc = current(), current().here()
    remedy = f"Use `{name}[:] -= ...`" if name else "Update the source with one key, as in `out[i] -= ...`"

    def check() -> None:
        if not recorder.is_one_path and updated not in recorder.state(Updates).used_in(recorder.top.nodes):
            runtime_error(
                "this update would be lost. In PyPTO an operator such as `-=` only rebinds the name, and nothing reads "
                f"the result. {remedy}\n{loc.render()}"
            )

    recorder.state(Updates).add(updated)
    recorder.final_checks.append(check)
