"""A process group as kernels use it: the links to its PEs, the rendezvous of a creation, and waits that can fail."""

from __future__ import annotations

import contextlib
import os
import struct
import threading
import time
import weakref
from collections.abc import Callable, Collection

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch._C._distributed_c10d import _resolve_process_group

from pypto.runtime.symmetric import settings
from pypto.runtime.symmetric.handshake import Link, join
from pypto.runtime.symmetric.heap import FAILED, Heap, Pool
from pypto.runtime.symmetric.layout import MAX_TEXT, CopyFormat
from pypto.runtime.symmetric.remote import Remote

# A heap begins with two mailboxes for each PE, since one can be a creation ahead of another, and no more. Each has a
# counter that says it is full, where the sender's copy starts, and the length and text of its layout.
_MAILBOX, _HEADER = 4096, struct.Struct("<qq")
_MESSAGE = 64
assert _MESSAGE + _HEADER.size + MAX_TEXT <= _MAILBOX

LONGEST_SLEEP = 0.005  # seconds

_teams: weakref.WeakKeyDictionary[dist.ProcessGroup, Team] = weakref.WeakKeyDictionary()


def team_named(name: str) -> Team:
    try:
        group = _resolve_process_group(name)  # type: ignore[arg-type]
    except RuntimeError:
        raise LookupError(
            f"this process is in no group named {name!r}. Make one with torch.distributed, and pass its `group_name`"
        ) from None
    return _teams.get(group) or _teams.setdefault(group, Team(name, group))


class Team:
    def __init__(self, name: str, group: dist.ProcessGroup) -> None:
        self._group, self._process = weakref.ref(group), os.getpid()
        self.me, self.ranks = group.rank(), dist.get_process_group_ranks(group)
        self.title = f"rank {self.ranks[self.me]} of group {name!r} (ranks {self.ranks})"
        self.heap = Heap.create(_MAILBOX * (1 + 2 * len(self.ranks)))
        self.pool = Pool(self.heap, len(self.ranks))
        self.links: list[Link] = []
        self.remotes: dict[int, Remote] = {}
        self._in_use = threading.Lock()
        self._creations = 0
        self._staging = np.empty(0, np.uint8)

    def enter(self) -> None:
        """Claims the group for one call. PEs match creations by order alone, so whatever could upset it is refused."""
        if self._process != os.getpid():
            raise RuntimeError("a forked process cannot take its parent's place in a group")
        if self.heap.read(FAILED):
            raise RuntimeError("an earlier kernel failed, and left the ranks out of step. Make a new group")
        if not self._in_use.acquire(blocking=False):
            raise RuntimeError("another thread is running a kernel on this group. Give each thread its own")

    def leave(self) -> None:
        self._in_use.release()

    def finish(self) -> None:
        """Waits until the last commands are applied, since exiting could lose them. Skips a peer that has exited."""
        pending = [remote for remote in self.remotes.values() if remote.has_unsent_commands]
        for step in (Remote.request_ack, Remote.flush):
            for remote in pending:
                with contextlib.suppress(ConnectionError):
                    step(remote)

    def abandon(self) -> None:
        """Tells the other PEs that this one has failed, so that their waits end."""
        self.heap.change(FAILED, 1)
        for remote in self.remotes.values():
            remote.close()

    def connect(self) -> None:
        if not self.links and (group := self._group()):
            settings.timeout()  # a mistake in it would otherwise show only at the first long wait
            self.links = join(group, self.heap)
            self.remotes = {pe: link for pe, link in enumerate(self.links) if isinstance(link, Remote)}

    def rendezvous(self, start: int, layout: CopyFormat) -> tuple[list[int], list[CopyFormat]]:
        """Tells every PE where a new copy starts and how it is laid out, and learns the same of theirs."""
        self._creations += 1
        message, mailbox = _HEADER.pack(start, len(layout.text)) + layout.text, self._mailbox(self.me)
        for remote in self.remotes.values():
            remote.server.expect_tensor()
        for pe, link in enumerate(self.links):
            if pe != self.me:
                link.write(mailbox + _MESSAGE, message)
                link.change(mailbox, 1)
        copies = [(start, layout) if pe == self.me else self._message_from(pe) for pe in range(len(self.links))]
        return [start for start, _ in copies], [layout for _, layout in copies]

    def _mailbox(self, sender: int) -> int:
        return _MAILBOX * (1 + 2 * sender + self._creations % 2)

    def _message_from(self, pe: int) -> tuple[int, CopyFormat]:
        mailbox, memory = self._mailbox(pe), self.heap.memory
        self.wait(self.heap, mailbox, 1, 0, lambda: [pe], lambda: f"rank {self.ranks[pe]} to create this tensor too")
        start, length = _HEADER.unpack_from(memory, mailbox + _MESSAGE)
        text = mailbox + _MESSAGE + _HEADER.size
        layout = CopyFormat.parse(memory[text : text + length])
        if isinstance(link := self.links[pe], Heap):
            link.follow(start + layout.bytes)
        return start, layout

    def wait(
        self,
        heap: Heap,
        counter: int,
        expected: int,
        replacement: int,
        senders: Callable[[], Collection[int]],
        awaited: Callable[[], str],
    ) -> None:
        """As `Heap.wait`, until the timeout, or until `senders`, the PEs that could still end it, are seen to fail."""
        if heap.wait(counter, expected, replacement):
            return
        began, limit = time.monotonic(), settings.timeout()
        while True:
            # Failures are read before the counter, so that a PE that signals and then exits is not blamed.
            failures = {pe: why for pe, link in enumerate(self.links) if pe != self.me and (why := link.failure())}
            possible = senders()
            if heap.wait(counter, expected, replacement, patience=0):
                return
            if not failures.keys().isdisjoint(possible):
                causes = ", and ".join(f"rank {self.ranks[pe]} {why}" for pe, why in failures.items())
                raise ConnectionError(f"{causes}, while this waited for {awaited()}")
            if not possible:
                raise RuntimeError(f"this would wait for ever for {awaited()}")
            if (waited := time.monotonic() - began) > limit:
                raise settings.too_late(awaited())
            time.sleep(min(waited / 16, LONGEST_SLEEP))

    def flush(self, except_at: int | None = None) -> None:
        """Waits until the program's puts and signals are applied, at every PE but one."""
        unflushed = [remote for pe, remote in self.remotes.items() if not remote.is_flushed and pe != except_at]
        for remote in unflushed:
            remote.request_ack()
        for remote in unflushed:
            remote.flush()

    def staging_buffer(self, size: int) -> NDArray[np.uint8]:
        """Returns private memory that holds a remote copy during one transfer."""
        if size > self._staging.size:
            self._staging = np.empty(size, np.uint8)
        return self._staging
