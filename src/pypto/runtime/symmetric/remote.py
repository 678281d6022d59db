"""A PE that shares no memory with this one. Commands to it are batched until something depends on them."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pypto.ir.dtype import UINT8
from pypto.runtime.symmetric.commands import Batch, Command, CommandKind
from pypto.runtime.symmetric.heap import Heap
from pypto.runtime.symmetric.layout import Box
from pypto.runtime.symmetric.messages import Connection, Pending, Tag
from pypto.runtime.symmetric.server import Server

MAX_BATCH = 1 << 22  # bytes
MAX_IN_FLIGHT = 8  # batches


class Remote:
    def __init__(self, connection: Connection, own: Heap) -> None:
        self._connection, self.server = connection, Server(connection, own)
        self._batch = Batch()
        self._in_flight: deque[list[Pending]] = deque()
        self.is_flushed = True  # whether the program's own puts and signals are known to have landed

    def post(self, command: Command, data: bytes = b"") -> None:
        self._batch.add(command, data)
        if len(self._batch.data) >= MAX_BATCH:
            self._send()

    def write(self, start: int, data: bytes) -> None:
        self.post(Command(CommandKind.WRITE, box=Box(UINT8, start, (len(data),), (1,))), data)

    def change(self, counter: int, value: int, adds: bool = False) -> None:
        self.post(Command(CommandKind.INCREASE if adds else CommandKind.SET, counter, value))
        self._send()

    def read(self, box: Box) -> NDArray[Any]:
        self.post(Command(CommandKind.READ, box=box))
        self._send(reply := np.empty(box.size, np.uint8))
        self.flush()
        return box.packed().over(reply)

    @property
    def has_unsent_commands(self) -> bool:
        return bool(self._batch.rows)

    def request_ack(self) -> None:
        self.post(Command(CommandKind.READ))
        self._send(np.empty(1, np.uint8))

    def flush(self) -> None:
        """Waits for the reply to the last batch, which shows that all before it have been applied."""
        self._complete(leaving=0)
        self.is_flushed = True

    def _send(self, reply: NDArray[np.uint8] | None = None) -> None:
        batch, self._batch = self._batch, Batch()
        awaited = [] if reply is None else [self._connection.receive(Tag.REPLY, reply)]
        self._in_flight.append(awaited + [self._connection.send(Tag.COMMANDS, message) for message in batch.messages()])
        self._complete(leaving=MAX_IN_FLIGHT)

    def _complete(self, leaving: int) -> None:
        while len(self._in_flight) > leaving:
            self._connection.complete(*self._in_flight[0])
            self._in_flight.popleft()

    def close(self) -> None:
        self._connection.close()
        self.server.stop(patience=0)

    def failure(self) -> str | None:
        return "has exited or failed" if self.server.is_cut_off else None
