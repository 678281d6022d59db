"""Values that are None on some run-time paths.

Beside each place a statement carries a flag, which is 1 while the place holds None. Where that flag is known only at
run time, the place gets an object of its own, and `Optionals` keeps the flag for it. So `is None` is a run-time test
wherever the object goes, and any other use of it checks that it is there.
"""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from pypto.ir import expr as ex
from pypto.ir.location import Location
from pypto.language import checks
from pypto.language.scalars.floats import SymbolicFloat, is_float
from pypto.language.scalars.integers import SymbolicScalar, is_scalar, is_symbolic
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor.contents import TensorObject
from pypto.tracing.control_flow.places import Name, Place, Places, copy_record, is_absent, items, rebuild, structure
from pypto.tracing.control_flow.stale import Conflict
from pypto.tracing.control_flow.unknown import UNKNOWN
from pypto.tracing.introspection import UNBOUND, has_fields

_SUFFIX = " is None"


def flag_of(place: str) -> str:
    return place + _SUFFIX


def flagged_by(flag: str) -> str:
    return flag.removesuffix(_SUFFIX)


def is_flag(place: str) -> bool:
    return place.endswith(_SUFFIX)


class Optionals:
    """The objects of one trace that stand for None on some paths, each with its flag."""

    def __init__(self) -> None:
        self._flags: dict[int, tuple[object, SymbolicScalar]] = {}  # each with its object, for the id's sake

    def __bool__(self) -> bool:
        return bool(self._flags)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._flags

    def is_none(self, value: object) -> Any:
        """Returns whether a value is None, as 0, 1 or a run-time flag."""
        return self._flags[id(value)][1] if value in self else int(value is None)

    def with_flags(self, places: Places) -> Places:
        """Returns the flag of each place, and then the places."""
        return Places({flag_of(text): _Flag(self, place) for text, place in places.items()} | places)

    def optional(self, place: str, value: Any, flag: Any, loc: Location) -> Any:
        """Returns what stands for None if `flag` is 1, and otherwise for `value`."""
        if not is_symbolic(flag) or is_absent(value) or value is UNKNOWN:
            return value
        if isinstance(value, TensorObject | SymbolicFloat):
            own: Any = copy.copy(value)
        elif is_scalar(value):
            own = SymbolicScalar(value).at_run_time()
        elif is_float(value):
            own = SymbolicFloat.of(value)
        elif has_fields(value) or (structure(value) and value != ()):
            own = copy_record(value, {}) if has_fields(value) else rebuild(value, items(value))
        else:
            return value if type(value) is Conflict else Conflict(place, loc, value)
        self._flags[id(own)] = own, flag
        return own

    def require_present(self, value: object) -> None:
        if value in self:
            message = "this value is None, or was never set, on the path that the kernel took"
            checks.require(ex.is_zero(to_expr(self.is_none(value))), TypeError, message)


class _Flag(NamedTuple):
    optionals: Optionals
    owner: Place

    def get(self) -> Any:
        value = self.owner.get()  # a name that is unbound has a flag of its own, from the rewrite
        return 1 if value is UNBOUND and not isinstance(self.owner, Name) else self.optionals.is_none(value)

    def set(self, value: Any) -> None:
        """Does nothing, since the flag goes with the place's value."""
