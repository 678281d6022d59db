"""`NPUGraph`: kernels and torch operators, captured without running and replayed on the same memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from pypto.npu import capture, streams
from pypto.runtime import launches

_pools = itertools.count(1)


class NPUGraph:
    """A captured list of steps. It keeps its tensors alive, so it ignores the pools that it accepts."""

    def __init__(self) -> None:
        self._steps: list[capture.Step] | None = None
        self._recording: list[capture.Step] = []
        self._outer_hook: launches.Hook | None = None
        self._pool = graph_pool_handle()

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        """From now on, this thread's work on the device is captured instead of run."""
        if is_current_stream_capturing():
            raise RuntimeError("this thread is capturing already, and captures do not nest")
        if self._steps is not None:
            raise RuntimeError("this NPUGraph holds a capture already. Call reset() first, or make another")
        capture.thread.steps = self._recording = []
        self._outer_hook, launches.thread.hook = launches.thread.hook, self._record

    def capture_end(self) -> None:
        if capture.thread.steps is not self._recording:
            raise RuntimeError("capture_end() needs a capture_begin() of the same NPUGraph in the same thread")
        capture.thread.steps, launches.thread.hook = None, self._outer_hook
        self._steps, self._recording = self._recording, []

    def replay(self) -> None:
        """Runs what was captured, on what its tensors hold now."""
        if self._steps is None:
            raise RuntimeError("this NPUGraph holds no finished capture to replay")
        for step in self._steps:
            capture.run_or_defer(step)

    def reset(self) -> None:
        """Drops the capture, and the tensors that it kept alive."""
        self._steps = None

    def pool(self) -> tuple[int, int]:
        return self._pool

    def _record(self, launch: launches.Launch) -> None:
        if any(t.is_cpu for t in launch.tensors):
            launch.run()  # like a torch operator on CPU tensors, it is not the device's work
        else:
            self._recording.append(launch._replace(tensors=[t.detach() for t in launch.tensors]).run)


@contextmanager
def graph(
    npu_graph: NPUGraph, pool: object = None, stream: streams.Stream | None = None, capture_error_mode: str = "global"
) -> Iterator[None]:
    """Captures a `with` block into `npu_graph`. A block that raises leaves it empty."""
    with streams.stream(stream):
        npu_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        except BaseException:
            npu_graph.capture_end()
            npu_graph.reset()
            raise
        npu_graph.capture_end()


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pools)


def is_current_stream_capturing() -> bool:
    return capture.thread.steps is not None
