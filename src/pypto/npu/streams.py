"""Streams and events. Work is finished by the time its call returns, so only communication needs waiting for."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pypto import forks
from pypto.npu import devices
from pypto.npu.devices import DeviceLike

_handles = itertools.count(1)


class Stream:
    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        self.device = torch.device("npu", devices.index_of(device))
        self.priority = priority
        self.npu_stream = next(_handles)

    def __repr__(self) -> str:
        return f"<torch.npu.Stream device={self.device} npu_stream={self.npu_stream:#x}>"

    def query(self) -> bool:
        """Whether all work on this stream is done."""
        return True

    def synchronize(self) -> None:
        """Wait for the work on this stream."""

    def wait_stream(self, stream: Stream) -> None:
        """Order later work on this stream after the work so far on `stream`."""

    def wait_event(self, event: Event) -> None:
        """Order later work on this stream after `event`."""

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._timed = enable_timing
        self._recorded_at: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._recorded_at = time.perf_counter()

    def query(self) -> bool:
        """Whether the work before this event is done."""
        return True

    def synchronize(self) -> None:
        """Wait for the work before this event."""

    def wait(self, stream: Stream | None = None) -> None:
        """Order later work on `stream` after this event."""

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to `end_event`."""
        if not (self._timed and end_event._timed):
            raise RuntimeError("elapsed_time needs both events to be created with enable_timing=True")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise RuntimeError("elapsed_time needs both events to be recorded first")
        return (end_event._recorded_at - self._recorded_at) * 1e3


class _Selected(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}


_selected = _Selected()
_defaults: dict[int, Stream] = {}


def default_stream(device: DeviceLike = None) -> Stream:
    index = devices.index_of(device)
    return _defaults.get(index) or _defaults.setdefault(index, Stream(index))


def current_stream(device: DeviceLike = None) -> Stream:
    return _selected.streams.get(devices.index_of(device)) or default_stream(device)


def set_stream(stream: Stream) -> None:
    """Make `stream`, and its device, current in this thread."""
    devices.set_device(stream.device)
    _selected.streams[stream.device.index] = stream


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """Make `stream` current inside a `with` block. `None` changes nothing."""
    stream = stream or current_stream()
    with devices.device(stream.device):
        previous = current_stream()
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(previous)


_lock = forks.Lock()
_works: list[Any] = []


def add_collective(work: Any) -> None:
    """Note a collective that runs in the background, for `synchronize` to wait for."""
    with _lock:
        _works[:] = [each for each in (*_works, work) if not each.is_completed()]


def synchronize(device: DeviceLike = None) -> None:
    """Wait for the work on all streams of `device`."""
    devices.index_of(device)
    with _lock:
        works = [each for each in _works if not each.is_completed()]
        _works.clear()
    for work in works:
        work.wait()
