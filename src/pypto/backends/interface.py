"""What the runtime asks of a backend."""

from __future__ import annotations

from collections.abc import Callable

from pypto.ir.aliasing import AliasPattern
from pypto.ir.nodes import Program

# Takes what the program's `Signature` lists. Gives 0; or the bytes that it could not allocate; or
# minus the address of an exception that Python raised meanwhile, whose reference the caller now owns.
Executable = Callable[..., int]

Backend = Callable[[Program, AliasPattern], Executable]
