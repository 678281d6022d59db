"""Arguments that are not contiguous: what compiled code may assume of their strides, and which bytes they take."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# For each axis, the stride that code is compiled for, or None if it takes any. Empty for a contiguous argument.
KnownStrides = tuple[int | None, ...]

SHORT_ROW = 64  # elements. Vectors must run on from one such row to the next, so it pays to know that they can


class View(NamedTuple):
    """A strided argument's layout. Strides count elements and are not negative. No extent is 0."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_bytes: int

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        return (1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))) * self.element_bytes

    def known_strides(self, is_static: Sequence[bool]) -> KnownStrides:
        """Returns the strides to compile for: as few as fast code needs, so that new strides seldom recompile."""
        known: list[int | None] = [None] * len(self.shape)
        row, axis = 1, len(self.shape) - 1
        while axis >= 0 and row < SHORT_ROW and (self.strides[axis] == row or self.shape[axis] == 1):
            known[axis] = row
            row, axis = row * self.shape[axis] if is_static[axis] else SHORT_ROW, axis - 1
        if known[-1] is None and self.strides[-1] == 0:
            known[-1] = 0
        elif known[-1] is None and self.strides[-2:-1] == (1,):
            known[-2] = 1
        return tuple(known)

    def steps(self) -> list[tuple[int, int]]:
        """The stride in bytes and the extent of each axis that has several elements, smallest stride first."""
        return sorted((step * self.element_bytes, n) for n, step in zip(self.shape, self.strides, strict=True) if n > 1)


@functools.lru_cache(maxsize=1024)
def overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    view, reach = View(shape, strides, 1), 1
    for stride, extent in view.steps():
        if stride < reach:
            break
        reach += stride * (extent - 1)
    else:
        return False
    if math.prod(shape) > view.span:
        return True
    offsets = functools.reduce(np.add.outer, (np.arange(extent) * stride for stride, extent in view.steps()))
    return np.unique(offsets).size < offsets.size


@functools.lru_cache(maxsize=1024)
def interleave(distance: int, a: View, b: View) -> bool:
    """Whether two views are sure to share no byte, with `b` starting `distance` bytes after `a`.

    They are if both repeat with some period, and take different parts of it, as the chunks of a row do.
    """

    def width(view: View, period: int) -> int:
        return view.element_bytes + sum(step * (n - 1) for step, n in view.steps() if step % period)

    periods = {step for view in (a, b) for step, _ in view.steps() if step}
    return any(width(a, period) <= distance % period <= period - width(b, period) for period in periods)
