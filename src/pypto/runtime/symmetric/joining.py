"""A group's first meeting, where each PE learns whose memory it can share."""

from __future__ import annotations

import hashlib
import os
import secrets
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from pypto.runtime.symmetric import settings
from pypto.runtime.symmetric.heap import Heap, HeapLocation
from pypto.runtime.symmetric.messages import Line, Tag
from pypto.runtime.symmetric.remote import Remote

Link = Heap | Remote


def join(group: dist.ProcessGroup, own: Heap) -> list[Link]:
    """A link to each PE. The group's store is not used, since the rank that keeps it may already have exited."""
    me, size = group.rank(), group.size()
    greetings = np.tile(np.array([_host_id(), *own.location], "<i8"), (size, 1))
    lines = {pe: Line(group, pe) for pe in range(size) if pe != me}
    _greet(lines, greetings, me)

    def link(pe: int) -> Link:
        host, *where = greetings[pe].tolist()
        if host != greetings[me, 0]:
            return Remote(lines[pe], own)
        try:
            return Heap.open(HeapLocation(*where))
        except OSError as error:
            advice = f"If it is still running, {settings.SHARING_VARIABLE}=0 sends everything through Gloo"
            raise ConnectionError(f"cannot share the memory of rank {lines[pe].rank}: {error}. {advice}") from error

    return [own if pe == me else link(pe) for pe in range(size)]


def _greet(lines: dict[int, Line], greetings: NDArray[np.int64], me: int) -> None:
    """Exchanges greetings on another thread, since Ctrl-C cannot interrupt a wait inside Gloo."""
    outcome: Future[None] = Future()

    def exchange() -> None:
        try:
            sent = {pe: line.send(Tag.GREETING, greetings[me]) for pe, line in lines.items()}
            expected = {pe: line.receive(Tag.GREETING, greetings[pe]) for pe, line in lines.items()}
            for pe, line in lines.items():
                line.complete(expected[pe], sent[pe])
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=exchange).start()
    try:
        outcome.result()
    except BaseException:
        for line in lines.values():
            line.hang_up()
        raise


def _host_id() -> int:
    """Returns a number that is equal for processes that can open each other's files: one boot, namespace and user."""
    if not settings.shares_memory():
        return secrets.randbits(63)
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "user")]
    facts = Path("/proc/sys/kernel/random/boot_id").read_text(), namespaces, os.geteuid()
    return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:8], signed=True)
