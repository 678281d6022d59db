"""A PE that shares no memory with this one. A thread on each side applies the other's orders to its own heap.

A round trip is slow, so orders wait in a batch until something depends on them. Only a read gets a reply.
"""

from __future__ import annotations

import contextlib
import enum
from collections import deque
from concurrent import futures
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pypto.backends.scratch import aligned
from pypto.ir.dtype import UINT8, DataType
from pypto.runtime import dtypes
from pypto.runtime.symmetric import settings
from pypto.runtime.symmetric.heap import FAILED, Heap
from pypto.runtime.symmetric.layout import Box
from pypto.runtime.symmetric.messages import Line, Pending, Tag

HEAD = 1024  # bytes. A receiver must know a message's size, so a batch is one of this size, and perhaps the rest
MAX_BATCH = 1 << 22  # bytes
MAX_IN_FLIGHT = 8  # batches

# A batch is its size, its count of orders, a row for each, and their data.
_ORDER = np.dtype(
    [(name, "<i8") for name in ("kind", "counter", "value", "data", "dtype", "start")]
    + [(name, "<i8", 4) for name in ("extents", "strides")]
)
_COUNTS = 16
_ANY_BYTE = Box(UINT8, 0, (1,), (1,))


class Kind(enum.IntEnum):
    SET = enum.auto()  # a counter
    INCREASE = enum.auto()
    FINISH = enum.auto()  # raises a counter to say that one tensor is done with
    WRITE = enum.auto()  # a box
    ADD = enum.auto()  # under the lock that `counter` is
    READ = enum.auto()


class Remote:
    def __init__(self, line: Line, own: Heap) -> None:
        self._line, self._server = line, Server(line, own)
        self._orders: list[tuple[Any, ...]] = []
        self._data = bytearray()
        self._in_flight: deque[list[Pending]] = deque()
        self.is_settled = True  # whether the program's own writes are known to have landed

    def post(self, kind: Kind, counter: int = 0, value: int = 0, box: Box = _ANY_BYTE, data: bytes = b"") -> None:
        extents, strides = (*box.extents, 1, 1, 1)[:4], (*box.strides, 0, 0, 0)[:4]
        self._orders.append((kind, counter, value, len(self._data), box.dtype.value, box.start, extents, strides))
        self._data += data.ljust(aligned(len(data), 8), b"\0")
        if len(self._data) >= MAX_BATCH:
            self.send()

    def write(self, start: int, data: bytes) -> None:
        self.post(Kind.WRITE, box=Box(UINT8, start, (len(data),), (1,)), data=data)

    def change(self, counter: int, value: int, adds: bool = False) -> None:
        self.post(Kind.INCREASE if adds else Kind.SET, counter, value)
        self.send()

    def read(self, box: Box) -> NDArray[Any]:
        self.post(Kind.READ, box=box)
        self.send(reply := np.empty(box.size, np.uint8))
        self.settle()
        return box.packed().over(reply)

    def ask_for_receipt(self) -> None:
        self.post(Kind.READ, box=_ANY_BYTE)
        self.send(np.empty(1, np.uint8))

    def send(self, reply: NDArray[np.uint8] | None = None) -> None:
        parts = np.array(self._orders, _ORDER).tobytes(), self._data
        counts = np.array([_COUNTS + sum(map(len, parts)), len(self._orders)], "<i8").tobytes()
        batch, line = np.frombuffer(bytearray().join((counts, *parts)).ljust(HEAD, b"\0"), np.uint8), self._line
        self._orders, self._data = [], bytearray()
        messages = [] if reply is None else [line.receive(Tag.REPLY, reply)]
        messages += [line.send(Tag.ORDERS, part) for part in (batch[:HEAD], batch[HEAD:]) if part.size]
        self._in_flight.append(messages)
        self._complete(leaving=MAX_IN_FLIGHT)

    def settle(self) -> None:
        """Waits for the reply to the last batch, which shows that all before it have been applied."""
        self._complete(leaving=0)
        self.is_settled = True

    def _complete(self, leaving: int) -> None:
        while len(self._in_flight) > leaving:
            self._line.complete(*self._in_flight[0])
            self._in_flight.popleft()

    def expect_tensor(self) -> None:
        self._server.expect_tensor()

    def take_leave(self) -> None:
        """Sends the last `FINISH`, if there was a tensor. A process that exited before the receipt might lose it."""
        if self._orders:
            self.ask_for_receipt()

    def part(self) -> None:
        """Returns once the peer has finished with every tensor. It may then exit, and its last reply be lost."""
        self._server.join()
        with contextlib.suppress(ConnectionError):
            self.settle()

    def hang_up(self) -> None:
        self._line.hang_up()
        with contextlib.suppress(OSError):
            self._server.join()

    def trouble(self) -> str | None:
        return "has exited or failed" if self._server.is_cut_off() else None


class Server:
    """Listens only while the peer has a tensor to finish, so that no thread is inside Gloo when the process exits."""

    def __init__(self, line: Line, heap: Heap) -> None:
        self._line, self._heap = line, heap
        self._thread = futures.ThreadPoolExecutor(1, f"pypto-rank{line.rank}")
        self._turn: futures.Future[None] | None = None
        self._expected = self._finished = 0
        self._error: Exception | None = None

    def expect_tensor(self) -> None:
        self._expected += 1
        self._turn = self._thread.submit(self._serve, self._expected)

    def is_cut_off(self) -> bool:
        if self._error and not isinstance(self._error, OSError):
            raise self._error
        return self._error is not None

    def join(self) -> None:
        if self._turn and not futures.wait([self._turn], settings.timeout()).done:
            raise settings.too_late(f"rank {self._line.rank} to finish the kernel")
        if self._error:
            raise self._error

    def _serve(self, tensors: int) -> None:
        try:
            while self._finished < tensors and not self._error:
                self._apply(self._next_batch())
        except Exception as error:  # the kernel's thread reports it
            self._error = error

    def _complete(self, message: Pending) -> None:
        """Only the kernel's thread keeps time: it knows what is being waited for, and hangs up if that is late."""
        self._line.complete(message, seconds=settings.FOREVER)

    def _next_batch(self) -> NDArray[np.uint8]:
        line, head = self._line, np.empty(HEAD, np.uint8)
        self._complete(line.receive(Tag.ORDERS, head))
        if (size := int(head.view("<i8")[0])) <= HEAD:
            return head
        batch = np.empty(size, np.uint8)
        batch[:HEAD] = head
        self._complete(line.receive(Tag.ORDERS, batch[HEAD:]))
        return batch

    def _apply(self, batch: NDArray[np.uint8]) -> None:
        heap = self._heap
        orders = np.frombuffer(batch, _ORDER, int(batch[:_COUNTS].view("<i8")[1]), _COUNTS)
        for kind, counter, value, data, dtype, start, extents, strides in orders.tolist():
            box = Box(DataType(dtype), start, extents.tolist(), strides.tolist())
            given = box.packed(_COUNTS + orders.nbytes + data)
            if kind == Kind.WRITE:
                box.over(heap.bytes)[...] = given.over(batch)
            elif kind == Kind.ADD:
                self._add(counter, box, given.over(batch))
            elif kind == Kind.READ:
                self._complete(self._line.send(Tag.REPLY, box.over(heap.bytes).flatten().view(np.uint8)))
            else:
                heap.change(counter, value, kind == Kind.INCREASE)
                self._finished += kind == Kind.FINISH

    def _add(self, lock: int, box: Box, addend: NDArray[Any]) -> None:
        heap, dtype = self._heap, dtypes.to_torch(box.dtype)
        while not heap.wait(lock, 0, 1):
            if heap.read(FAILED):
                raise ConnectionAbortedError("the kernel has failed")
        torch.from_numpy(box.over(heap.bytes)).view(dtype).add_(torch.from_numpy(addend).view(dtype))
        heap.change(lock, 0)
