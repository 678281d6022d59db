"""What a backend gives the runtime: an executable, and the error of a `Check` that has failed."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from pypto.error import PyptoRtError, check_error
from pypto.ir import nodes as ir
from pypto.ir.aliasing import AliasPattern
from pypto.ir.location import NOWHERE

# Takes what the program's `Signature` lists. Gives 0; or the bytes that it could not allocate; or
# minus the address of an exception that Python raised meanwhile, whose reference the caller now owns.
Executable = Callable[..., int]

Backend = Callable[[ir.Program, AliasPattern], Executable]


class CheckFailedError(Exception):
    """What compiled code raises, since it knows no source lines. The arguments: a check's number, and its values."""

    def for_user(self, program: ir.Program) -> PyptoRtError:
        number, *values = self.args
        return error_of(
            next(x for x in ir.walk(program.body) if isinstance(x, ir.Check) and x.number == number), values
        )


def lack_of_memory(program: ir.Program, size: int) -> PyptoRtError:
    return PyptoRtError(MemoryError(f"kernel `{program.name}` could not allocate {size:,} bytes for its local tensors"))


def error_of(check: ir.Check, values: Iterable[object]) -> PyptoRtError:
    """Returns the error of a failed check. `values` are the run-time values of `check.values`."""
    shown = iter(values)
    text = "".join(part if isinstance(part, str) else str(next(shown)) for part in check.message)
    return check_error(check.error, text if check.loc is NOWHERE else f"{text}\n{check.loc.render()}")
