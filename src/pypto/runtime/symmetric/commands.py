"""Commands for a remote PE's heap. A batch holds its size, its count of commands, a row for each, and their data."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pypto.backends.scratch import aligned
from pypto.ir.dtype import UINT8, DataType
from pypto.runtime.symmetric.layout import Box

HEAD = 1024  # bytes. A receiver must know a message's size, so a batch is one of this size, and perhaps the rest

_COUNTS = 16
_ROW = np.dtype(
    [(name, "<i8") for name in ("kind", "counter", "value", "data", "dtype", "start")]
    + [(name, "<i8", 4) for name in ("extents", "strides")]
)


class CommandKind(enum.IntEnum):
    SET = enum.auto()  # a counter
    INCREASE = enum.auto()
    FINISH = enum.auto()  # raises a counter to say that one tensor is done with
    WRITE = enum.auto()  # a box
    ADD = enum.auto()  # under the lock that `counter` is
    READ = enum.auto()  # the only kind that gets a reply


class Command(NamedTuple):
    kind: CommandKind
    counter: int = 0
    value: int = 0
    box: Box = Box(UINT8, 0, (1,), (1,))


class Batch:
    def __init__(self) -> None:
        self.rows: list[tuple[Any, ...]] = []
        self.data = bytearray()

    def add(self, command: Command, data: bytes) -> None:
        kind, counter, value, box = command
        extents, strides = (*box.extents, 1, 1, 1)[:4], (*box.strides, 0, 0, 0)[:4]
        self.rows.append((kind, counter, value, len(self.data), box.dtype.value, box.start, extents, strides))
        self.data += data.ljust(aligned(len(data), 8), b"\0")

    def messages(self) -> list[NDArray[np.uint8]]:
        rows = np.array(self.rows, _ROW).tobytes()
        counts = np.array([_COUNTS + len(rows) + len(self.data), len(self.rows)], "<i8").tobytes()
        whole = np.frombuffer(bytearray().join((counts, rows, self.data)).ljust(HEAD, b"\0"), np.uint8)
        return [part for part in (whole[:HEAD], whole[HEAD:]) if part.size]


def size_of(head: NDArray[np.uint8]) -> int:
    return int(head.view("<i8")[0])


def unpack(batch: NDArray[np.uint8]) -> Iterator[tuple[Command, Box]]:
    """Yields each command, and where in the batch its data would be."""
    rows = np.frombuffer(batch, _ROW, int(batch[:_COUNTS].view("<i8")[1]), _COUNTS)
    for kind, counter, value, data, dtype, start, extents, strides in rows.tolist():
        box = Box(DataType(dtype), start, extents.tolist(), strides.tolist())
        yield Command(CommandKind(kind), counter, value, box), box.packed(_COUNTS + rows.nbytes + data)
