"""Applies a remote PE's orders to this one's heap, while the kernel computes and after it has returned."""

from __future__ import annotations

import multiprocessing.util
import threading
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pypto.runtime import dtypes
from pypto.runtime.symmetric import orders, settings
from pypto.runtime.symmetric.heap import FAILED, Heap
from pypto.runtime.symmetric.layout import Box
from pypto.runtime.symmetric.messages import Line, Pending, Tag
from pypto.runtime.symmetric.orders import HEAD, Command, Order


class Server:
    """Serves one peer, on a thread that lives while the peer has a tensor to finish. Exiting waits for that."""

    def __init__(self, line: Line, heap: Heap) -> None:
        self._line, self._heap = line, heap
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._unfinished = 0
        self.is_cut_off = False
        # Unlike `atexit`, this also runs in a process that `multiprocessing` forked.
        multiprocessing.util.Finalize(None, _linger, (weakref.ref(self),), exitpriority=0)

    def expect_tensor(self) -> None:
        with self._lock:
            self._unfinished += 1
            if self._unfinished == 1:
                self._thread = threading.Thread(target=self._serve, args=(self._line.group(),), daemon=True)
                self._thread.start()

    def stop(self, patience: float) -> None:
        """Joins the thread, hanging up after `patience`. If it left Gloo during shutdown, the process would abort."""
        if thread := self._thread:
            try:
                thread.join(patience)
            finally:
                if thread.is_alive():
                    self._heap.change(FAILED, 1)
                    self._line.hang_up()
                    thread.join()

    def _serve(self, _group_to_keep_alive: object) -> None:
        try:
            while True:
                batch, finished = self._next_batch(), 0
                for order, data in orders.unpack(batch):
                    self._apply(order, batch, data)
                    finished += order.kind is Command.FINISH
                with self._lock:
                    self._unfinished -= finished
                    if not self._unfinished:
                        return
        except Exception as error:
            self.is_cut_off = True  # which the kernel's thread reports
            if not isinstance(error, ConnectionError):
                self._line.hang_up()
                raise

    def _complete(self, message: Pending) -> None:
        """Waits for `message` with no timeout. The kernel's thread hangs up if what it awaits is late."""
        self._line.complete(message, seconds=settings.FOREVER)

    def _next_batch(self) -> NDArray[np.uint8]:
        head = np.empty(HEAD, np.uint8)
        self._complete(self._line.receive(Tag.ORDERS, head))
        if (size := orders.size_of(head)) <= HEAD:
            return head
        batch = np.empty(size, np.uint8)
        batch[:HEAD] = head
        self._complete(self._line.receive(Tag.ORDERS, batch[HEAD:]))
        return batch

    def _apply(self, order: Order, batch: NDArray[np.uint8], data: Box) -> None:
        match order.kind:
            case Command.WRITE:
                order.box.over(self._heap.bytes)[...] = data.over(batch)
            case Command.ADD:
                self._add(order, data.over(batch))
            case Command.READ:
                self._complete(self._line.send(Tag.REPLY, order.box.over(self._heap.bytes).flatten().view(np.uint8)))
            case _:
                self._heap.change(order.counter, order.value, order.kind is Command.INCREASE)

    def _add(self, order: Order, addend: NDArray[Any]) -> None:
        heap, dtype = self._heap, dtypes.to_torch(order.box.dtype)
        while not heap.wait(order.counter, 0, 1):
            if heap.read(FAILED):
                raise ConnectionAbortedError("the kernel has failed")
        torch.from_numpy(order.box.over(heap.bytes)).view(dtype).add_(torch.from_numpy(addend).view(dtype))
        heap.change(order.counter, 0)


def _linger(server: weakref.ref[Server]) -> None:
    if alive := server():
        alive.stop(settings.timeout())
