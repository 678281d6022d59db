"""Warns of updates that nothing reads. In PyTorch they would have changed a view's source, or an argument."""

from __future__ import annotations

from pypto.ir import nodes as ir
from pypto.ir.traverse import written_in
from pypto.language.recorder import warn
from pypto.language.state.variable import Variable
from pypto.language.storage import Memory


class ViewWrites:
    """Those of one view. If any of them is read, the program knows that the view is a copy."""

    def __init__(self, view: Variable) -> None:
        self._view, self._time = view, next(view.recorder.clock)
        self._region, self._loc = view.recorder.region, view.recorder.here()
        self._values: list[ir.Tile] = []
        view.recorder.final_checks.append(self._check)

    def add(self) -> None:
        self._values += [self._view.latest] if self._view.latest else []

    def _check(self) -> None:
        # Its only reader may be the next write, as in `row[:] = row + x`.
        live = self._view.recorder.live
        is_live = not live.isdisjoint([*self._values, *self._view.buffers])
        if not (is_live and self._view.is_read_after(self._time, self._region)):
            warn(
                "this writes into a view, and nothing reads it afterwards. A view, slice, reshape or transpose is a "
                "copy, so its source does not change. Write into the source itself, as in `out[i, :] = ...`",
                self._loc,
            )


def warn_if_update_is_lost(parameter: Memory, updated: ir.Tile) -> None:
    """For `w -= step`. A kernel that writes no argument at all is told so by `checker/rebinding.py`."""
    recorder, name, loc = parameter.recorder, parameter.name, parameter.recorder.here()

    def check() -> None:
        if updated not in recorder.live and not written_in(recorder.top.nodes).isdisjoint(recorder.parameters):
            warn(
                f"an operator such as `-=` only rebinds the name, so `{name}` is not written, and nothing reads the "
                f"result. Use `{name}[:] -= ...`",
                loc,
            )

    recorder.final_checks.append(check)
