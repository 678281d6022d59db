"""Applies a remote PE's commands to this one's heap, while the kernel computes and after it has returned."""

from __future__ import annotations

import multiprocessing.util
import threading
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pypto.runtime import dtypes
from pypto.runtime.symmetric import commands, settings
from pypto.runtime.symmetric.commands import HEAD, Command, CommandKind
from pypto.runtime.symmetric.heap import FAILED, Heap
from pypto.runtime.symmetric.layout import Box
from pypto.runtime.symmetric.messages import Connection, Pending, Tag


class Server:
    """Serves one peer, on a thread that lives while the peer has a tensor to finish. Exiting waits for that."""

    def __init__(self, connection: Connection, heap: Heap) -> None:
        self._connection, self._heap = connection, heap
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._unfinished = 0
        self.is_cut_off = False
        # Unlike `atexit`, this also runs in a process that `multiprocessing` forked.
        multiprocessing.util.Finalize(None, _stop_at_exit, (weakref.ref(self),), exitpriority=0)

    def expect_tensor(self) -> None:
        with self._lock:
            self._unfinished += 1
            if self._unfinished == 1:
                self._thread = threading.Thread(target=self._serve, args=(self._connection.group(),), daemon=True)
                self._thread.start()

    def stop(self, patience: float) -> None:
        """Joins the thread, disconnecting after `patience`. Leaving Gloo during shutdown would abort the process."""
        if thread := self._thread:
            try:
                thread.join(patience)
            finally:
                if thread.is_alive():
                    self._heap.change(FAILED, 1)
                    self._connection.close()
                    thread.join()

    def _serve(self, _group_to_keep_alive: object) -> None:
        try:
            while True:
                batch, finished = self._next_batch(), 0
                for command, data in commands.unpack(batch):
                    self._apply(command, batch, data)
                    finished += command.kind is CommandKind.FINISH
                with self._lock:
                    self._unfinished -= finished
                    if not self._unfinished:
                        return
        except Exception as error:
            self.is_cut_off = True  # which the kernel's thread reports
            if not isinstance(error, ConnectionError):
                self._connection.close()
                raise

    def _complete(self, message: Pending) -> None:
        """Waits for `message` with no timeout. The kernel's thread disconnects if what it awaits is late."""
        self._connection.complete(message, seconds=settings.FOREVER)

    def _next_batch(self) -> NDArray[np.uint8]:
        head = np.empty(HEAD, np.uint8)
        self._complete(self._connection.receive(Tag.COMMANDS, head))
        if (size := commands.size_of(head)) <= HEAD:
            return head
        batch = np.empty(size, np.uint8)
        batch[:HEAD] = head
        self._complete(self._connection.receive(Tag.COMMANDS, batch[HEAD:]))
        return batch

    def _apply(self, command: Command, batch: NDArray[np.uint8], data: Box) -> None:
        match command.kind:
            case CommandKind.WRITE:
                command.box.over(self._heap.bytes)[...] = data.over(batch)
            case CommandKind.ADD:
                self._add(command, data.over(batch))
            case CommandKind.READ:
                self._complete(
                    self._connection.send(Tag.REPLY, command.box.over(self._heap.bytes).flatten().view(np.uint8))
                )
            case _:
                self._heap.change(command.counter, command.value, command.kind is CommandKind.INCREASE)

    def _add(self, command: Command, addend: NDArray[Any]) -> None:
        heap, dtype = self._heap, dtypes.to_torch(command.box.dtype)
        while not heap.wait(command.counter, 0, 1):
            if heap.read(FAILED):
                raise ConnectionAbortedError("the kernel has failed")
        torch.from_numpy(command.box.over(heap.bytes)).view(dtype).add_(torch.from_numpy(addend).view(dtype))
        heap.change(command.counter, 0)


def _stop_at_exit(server: weakref.ref[Server]) -> None:
    if alive := server():
        alive.stop(settings.timeout())
