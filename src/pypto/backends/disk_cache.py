"""Compiled code, kept between processes. It is disposable: a damaged entry, or one never written, is a miss.

The checksum of an entry finds damage, not forgery. So only what no other user can have written is loaded.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
import warnings
from pathlib import Path
from typing import NoReturn

import llvmlite
import platformdirs

from pypto.error import PyptoWarning

FOLDER_VARIABLE = "PYPTO_CACHE_DIR"
MAX_BYTES = 256 << 20

_SUFFIX, _DRAFT_PREFIX = ".pto", ".openpto-draft-"
_DIGEST_BYTES = 32

_refused: set[Path] = set()


def folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_path("openpto"))


@functools.cache
def compiler_digest() -> str:
    """Returns a hash of the compiler's own code, so that no entry outlives a change to it."""
    package, digest = Path(__file__).parents[1], hashlib.sha256(llvmlite.__version__.encode())
    for part in ("ir", "passes", "schedule", "backends"):
        for source in sorted((package / part).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join((compiler_digest(), *parts)).encode()).hexdigest()


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can write the file or folder."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _keeps_its_children(status: os.stat_result) -> bool:
    """Whether no other user can replace what this user has in the folder."""
    is_closed = not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or bool(status.st_mode & stat.S_ISVTX)
    return status.st_uid in (0, os.geteuid()) and is_closed


def private_folder(path: Path) -> Path:
    """The real path of a folder, made if it is missing. Raises `OSError` if another user can write or replace it."""
    real = Path(os.path.realpath(path))
    for each in (*reversed(real.parents), real):
        if not each.exists():
            each.mkdir(mode=0o700, exist_ok=True)
        if not (is_private if each == real else _keeps_its_children)(each.lstat()):
            refuse_folder(path, each)
    return real


def refuse_folder(path: Path, exposed: Path) -> NoReturn:
    """Raises `PermissionError`, and warns the first time."""
    fault = f"compiled code is not kept in {path}, since another user can write {exposed}"
    if path not in _refused:
        _refused.add(path)
        remedy = "Each process compiles its kernels anew. Use a folder of your own, or `chmod go-w` that one"
        warnings.warn(f"{fault}. {remedy}", PyptoWarning, stacklevel=1)
    raise PermissionError(fault)


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _payload_of(path: Path) -> bytes | None:
    """The contents of an entry, or None for any other file."""
    if not stat.S_ISREG((status := path.lstat()).st_mode) or status.st_size > MAX_BYTES:
        return None
    data = path.read_bytes()
    payload = data[_DIGEST_BYTES:]
    return payload if data[:_DIGEST_BYTES] == _seal(path.stem, payload) else None


def load(key: str) -> bytes | None:
    try:
        path = private_folder(folder()) / (key + _SUFFIX)
        payload = _payload_of(path) if is_private(path.lstat()) else None
    except OSError:
        return None
    if payload is not None:
        with contextlib.suppress(OSError):
            os.utime(path)  # the least recently used go first
    return payload


def store(key: str, payload: bytes) -> None:
    with contextlib.suppress(OSError):
        place = private_folder(folder())
        descriptor, draft = tempfile.mkstemp(dir=place, prefix=_DRAFT_PREFIX, suffix=_SUFFIX)
        try:
            with open(descriptor, "wb") as file:
                file.write(_seal(key, payload) + payload)
            os.replace(draft, place / (key + _SUFFIX))
        except BaseException:
            Path(draft).unlink(missing_ok=True)
            raise
        _note_growth(place, len(payload) + _DIGEST_BYTES)


_room: dict[Path, int] = {}  # what this process may still write to a folder before it looks at the total again


def _note_growth(place: Path, size: int) -> None:
    _room[place] = _room.get(place, 0) - size
    if _room[place] < 0:
        _room[place] = MAX_BYTES // 16
        # Telling entries from other files means reading them, so a trim makes room for a long while.
        if sum(status.st_size for status, _ in _files(place)) > MAX_BYTES - _room[place]:
            _trim(place, MAX_BYTES * 3 // 4)


def _files(place: Path) -> list[tuple[os.stat_result, Path]]:
    found = []
    for path in place.glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            found.append((path.lstat(), path))
    return found


def entries(place: Path) -> list[tuple[os.stat_result, Path]]:
    """The cache's own files: those with a checksum that matches their name, and drafts that a crash left behind."""
    found = []
    for status, path in _files(place):
        with contextlib.suppress(OSError):
            if status.st_uid == os.geteuid() and (path.name.startswith(_DRAFT_PREFIX) or _payload_of(path) is not None):
                found.append((status, path))
    return found


def clear() -> None:
    """Removes the entries, and leaves whatever else the folder holds."""
    _trim(folder(), -1)


def _trim(place: Path, limit: int) -> None:
    total = 0
    for status, path in sorted(entries(place), key=lambda entry: entry[0].st_mtime, reverse=True):
        total += status.st_size
        if total > limit:
            path.unlink(missing_ok=True)
