"""The directory where programs look for this process's reports."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import os
import socket
import time
import warnings
from collections.abc import Iterator
from pathlib import Path


@functools.cache
def _name(pid: int) -> str:
    return f"output_{datetime.datetime.now():%Y%m%d_%H%M%S_%f}_{pid}_{socket.gethostname()}"


def path() -> Path:
    """It exists only once something has been written to it."""
    work = os.environ.get("ASCEND_WORK_PATH")
    base = os.environ.get("TILE_FWK_OUTPUT_DIR") or (Path(work, "pypto") if work else "output")
    return Path(base, _name(os.getpid())).absolute()


@contextlib.contextmanager
def timeline(kernel: str) -> Iterator[None]:
    """Times a launch, and writes it as the one bar of a Chrome trace."""
    began = time.perf_counter()
    yield
    bar = {"name": kernel, "ph": "X", "pid": 0, "tid": 0, "ts": 0, "dur": (time.perf_counter() - began) * 1e6}
    file = path() / "CostModelSimulationOutput" / "merged_swimlane.json"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"traceEvents": [bar]}), encoding="utf-8")
    except OSError as error:
        warnings.warn(f"the timeline of `{kernel}` was not written: {error}", stacklevel=1)


def timeline_if(is_wanted: bool, kernel: str) -> contextlib.AbstractContextManager[None]:
    return timeline(kernel) if is_wanted else contextlib.nullcontext()
