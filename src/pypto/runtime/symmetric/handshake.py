"""The handshake of a group's PEs, in which each learns whose memory it can share."""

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
from pypto.runtime.symmetric.messages import Connection, Tag
from pypto.runtime.symmetric.remote import Remote

Link = Heap | Remote


def join(group: dist.ProcessGroup, own: Heap) -> list[Link]:
    """Returns a link to each PE. The group's store is not used, since the rank that keeps it may have exited."""
    me, size = group.rank(), group.size()
    addresses = np.tile(np.array([_host_id(), *own.location], "<i8"), (size, 1))
    connections = {pe: Connection(group, pe) for pe in range(size) if pe != me}
    _exchange(connections, addresses, me)

    def link(pe: int, connection: Connection) -> Link:
        host, *where = addresses[pe].tolist()
        if host != addresses[me, 0]:
            return Remote(connection, own)
        try:
            return Heap.open(HeapLocation(*where))
        except OSError as error:
            advice = f"If it is still running, {settings.SHARING_VARIABLE}=0 sends everything through Gloo"
            raise ConnectionError(f"cannot share the memory of rank {connection.rank}: {error}. {advice}") from error

    return [own if pe == me else link(pe, connections[pe]) for pe in range(size)]


def _exchange(connections: dict[int, Connection], addresses: NDArray[np.int64], me: int) -> None:
    """Exchanges addresses on another thread, since Ctrl-C cannot interrupt a wait inside Gloo."""
    outcome: Future[None] = Future()

    def exchange() -> None:
        try:
            sent = {pe: connection.send(Tag.HANDSHAKE, addresses[me]) for pe, connection in connections.items()}
            expected = {pe: connection.receive(Tag.HANDSHAKE, addresses[pe]) for pe, connection in connections.items()}
            for pe, connection in connections.items():
                connection.complete(expected[pe], sent[pe])
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=exchange).start()
    try:
        outcome.result()
    except BaseException:
        for connection in connections.values():
            connection.close()
        raise


def _host_id() -> int:
    """Returns a number that is equal for processes that can open each other's files: one boot, namespace and user."""
    if not settings.shares_memory():
        return secrets.randbits(63)
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "user")]
    facts = Path("/proc/sys/kernel/random/boot_id").read_text(), namespaces, os.geteuid()
    return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:8], signed=True)
