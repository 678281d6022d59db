"""The error that a call raises when a `Check` fails. Every backend words it through here."""

from __future__ import annotations

from collections.abc import Iterable

from pypto.error import PyptoRtError, check_error
from pypto.ir import nodes as ir
from pypto.ir.location import NOWHERE


class CheckFailedError(Exception):
    """What compiled code raises, since it knows no source lines. The arguments: a check's number, and its values."""

    def for_user(self, program: ir.Program) -> PyptoRtError:
        number, *values = self.args
        return error_of(
            next(x for x in ir.walk(program.body) if isinstance(x, ir.Check) and x.number == number), values
        )


def error_of(check: ir.Check, values: Iterable[object]) -> PyptoRtError:
    """`values` are those of `check.values`."""
    shown = iter(values)
    text = "".join(part if isinstance(part, str) else str(next(shown)) for part in check.message)
    return check_error(check.error, text if check.loc is NOWHERE else f"{text}\n{check.loc.render()}")
