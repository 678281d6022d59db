"""The directory where programs look for this process's reports."""

from __future__ import annotations

import csv
import datetime
import functools
import io
import logging
import os
import socket
from collections.abc import Iterable
from pathlib import Path


@functools.cache
def _name(pid: int) -> str:
    return f"output_{datetime.datetime.now():%Y%m%d_%H%M%S_%f}_{pid}_{socket.gethostname()}"


def path() -> Path:
    """Returns the run directory, which exists only once something has been written to it."""
    work = os.environ.get("ASCEND_WORK_PATH")
    base = os.environ.get("TILE_FWK_OUTPUT_DIR") or (Path(work, "pypto") if work else "output")
    return Path(base, _name(os.getpid())).absolute()


def write(name: str, content: str | bytes, append: bool = False) -> None:
    """Writes the file `name`, absolute or in the run directory. A failure is logged, since a warning could raise."""
    try:
        file = path() / name
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab" if append else "wb") as stream:
            stream.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
    except OSError as error:
        logging.getLogger("pypto").warning("the report %s was not written: %s", name, error)


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
