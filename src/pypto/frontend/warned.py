"""The warnings that each kernel has given, so that none comes twice."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

from pypto.ir.location import Location
from pypto.language.recording import warn_now


class Warned(set[Hashable]):
    def once(self, message: str, loc: Location, topic: str | None = None) -> None:
        """A `topic` comes once, whatever its text and line. A warning that is raised as an error comes again."""
        if (key := topic or (message, loc)) not in self:
            warn_now(message, loc)
            self.add(key)


_warned: weakref.WeakKeyDictionary[object, Warned] = weakref.WeakKeyDictionary()


def by(kernel: object) -> Warned:
    return _warned.setdefault(kernel, Warned())
