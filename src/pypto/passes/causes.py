"""The causes that passes record when they decide against threads or fusion, for `explain` and the profile."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from pypto.ir import nodes as ir
from pypto.ir.location import NOWHERE, Location


class Ordering(Enum):
    """Why the iterations of a loop run in order, or may have to."""

    CARRIED = auto()
    STOPS = auto()
    SAME_PART = auto()
    LAYOUTS = auto()
    PACKED = auto()
    WRITTEN_TABLE = auto()
    PRINT = auto()
    COPY = auto()
    EXCHANGE = auto()
    # These leave it to an inspector.
    FROM_DATA = auto()
    WIDER_THAN_STEP = auto()
    UNEVEN = auto()


class Hazard(NamedTuple):
    """A write, and the access that it may meet in another iteration, unless that is the same write."""

    cause: Ordering
    state: ir.State | None
    write: Location
    other: Location | None = None
    other_writes: bool = False
    other_buffer: ir.Buffer | None = None  # which is not `state` if two arguments overlap


class Need(Enum):
    """Why a tile is a stage of its own, and is not computed where it is used."""

    WHOLE = ""  # a reduction, a matmul or the like, which is never computed an element at a time
    SHARED = "it would otherwise be computed more than once"
    OPERAND = "a matmul reads its operands from memory"
    LAYOUT = "a matmul or transpose needs it in memory, with a dense axis"
    PADDED = "a matmul or transpose needs zeros past its end, so this runs only if the tile overhangs"
    MARGINS = "it is read many times, and with its zeros around it no read needs a mask"
    OFFSETS = "a matmul finds its elements by this table of offsets"
    RESHAPED = "a reshape joins its rows, which are not side by side"
    LARGE = "the expression is too large to compile in one piece"
    OVERWRITTEN = "{cause} overwrites what it is made from before its last use"
    OVERLAPPING = "{cause} writes it over other elements of what it is made from"
    SORT_KEYS = "a sort works on keys in memory"


class Obstacle(Enum):
    """Why a stage is not in the group whose result it reads."""

    ROUTINE = "the {routine} at {reader} reads it from memory"
    OTHER_SHAPE = "{reader} uses it in a loop nest over other rows"
    OTHER_ROW = "a row at {reader} needs more than the same row of this loop nest"
    EPILOGUE = "{reader} needs whole rows in order, where this {head} delivers blocks"
    FULL = "this loop nest was too long to take in {reader} as well"
    LATER = "{reader} also needs a later loop nest"


class Intermediate(NamedTuple):
    tile: ir.Tile
    need: Need
    cause: Location = NOWHERE  # the write that forced it, if one did
