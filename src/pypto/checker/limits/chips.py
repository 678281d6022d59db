"""The chips, and the form of a rule about them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pypto.checker.findings import Kind
from pypto.error import value_error
from pypto.ir.dtype import DataType

KB = 1024
BLOCK = 32  # bytes; Ascend moves memory in these


class Chip(NamedTuple):
    """Buffer sizes are in bytes."""

    name: str
    is_950: bool
    ub: int
    l0c: int
    bias: int
    scale: int
    l0ab: int = 64 * KB
    l1: int = 512 * KB


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("DAV_2201", is_950=False, ub=192 * KB, l0c=128 * KB, bias=1 * KB, scale=2 * KB),
        Chip("DAV_3510", is_950=True, ub=248 * KB, l0c=256 * KB, bias=4 * KB, scale=4 * KB),
    )
}


def chip_named(name: object) -> Chip:
    if not isinstance(name, str) or name not in CHIPS:
        value_error(f"the target must be 'DAV_2201' (A2 and A3) or 'DAV_3510' (950), not {name!r}")
    return CHIPS[name]


class Breach(NamedTuple):
    complaint: str  # follows the operation's name
    advice: str
    kind: Kind = Kind.LIMIT


def listed(dtypes: Iterable[DataType]) -> str:
    return ", ".join(sorted(dtype.label for dtype in dtypes))
