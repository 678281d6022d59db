"""Keeps Triton from loading code that another user can have written. Our own source for it never reaches a file."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import shutil
import stat
import tempfile
from pathlib import Path

import triton

from pypto.backends import disk_cache


def make_private() -> None:
    """Points Triton at a temporary folder, for the rest of the process, if its own cache is open to others."""
    if (safe := _safe_folder(configured := triton.knobs.cache.dir)) != configured:
        triton.knobs.cache.dir = safe


@functools.cache
def _safe_folder(configured: str) -> str:
    with contextlib.suppress(OSError):
        place = disk_cache.private_folder(Path(configured))
        # Triton's files follow the umask, which does no harm in a folder that nobody else can enter.
        for path in place.rglob("*") if place.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH) else ():
            if not disk_cache.is_private(path.lstat()):
                disk_cache.refuse_folder(place, path)
        return configured
    atexit.register(_remove, temporary := tempfile.mkdtemp(prefix="openpto-triton-"), os.getpid())
    return temporary


def _remove(folder: str, creator: int) -> None:
    if os.getpid() == creator:  # a forked child leaves it to its parent
        shutil.rmtree(folder, ignore_errors=True)
