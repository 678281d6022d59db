"""Gloo's point-to-point messages, on the user's own process group, under tags that programs do not use."""

from __future__ import annotations

import contextlib
import datetime
import enum
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from pypto.runtime.symmetric import settings


class Tag(enum.IntEnum):
    HANDSHAKE = 1 << 30
    COMMANDS = enum.auto()
    REPLY = enum.auto()
    UNUSED = enum.auto()


class Pending(NamedTuple):
    work: dist.Work
    memory: torch.Tensor  # Gloo does not keep it alive


class Connection:
    """A connection to one PE. Messages of one tag arrive in order, and a send waits for its receiver."""

    def __init__(self, group: dist.ProcessGroup, pe: int) -> None:
        self._group, self._pe = weakref.ref(group), pe
        self.rank = dist.get_global_rank(group, pe)

    def group(self) -> dist.ProcessGroup:
        """Returns the process group. It is held weakly, so that destroying it frees its `Team` too."""
        if group := self._group():
            return group
        raise ConnectionError("the group has been destroyed")

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if "Timed out" in str(error):
                raise settings.too_late(f"rank {self.rank} to answer") from error
            raise ConnectionError(f"the connection to rank {self.rank} is lost: it has exited or failed") from error

    def send(self, tag: Tag, array: NDArray[Any]) -> Pending:
        with self._translating_errors():
            return Pending(self.group().send([memory := torch.from_numpy(array)], self._pe, tag), memory)

    def receive(self, tag: Tag, array: NDArray[Any]) -> Pending:
        with self._translating_errors():
            return Pending(self.group().recv([memory := torch.from_numpy(array)], self._pe, tag), memory)

    def complete(self, *messages: Pending, seconds: float | None = None) -> None:
        limit = datetime.timedelta(seconds=seconds or settings.timeout())
        with self._translating_errors():
            for message in messages:
                message.work.wait(limit)

    def close(self) -> None:
        """Ends the waits at both ends of the connection. Gloo has no call for that, but closes a group on a timeout."""
        with contextlib.suppress(TimeoutError, ConnectionError):
            self.complete(self.receive(Tag.UNUSED, np.zeros(1, np.uint8)), seconds=0.001)
