"""Compiled code, kept between processes. It is disposable: a damaged entry, or one never written, is a miss."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

import llvmlite
import platformdirs

FOLDER_VARIABLE = "PYPTO_CACHE_DIR"
MAX_BYTES = 256 << 20

_SUFFIX = ".pto"
_DIGEST_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_path("openpto"))


@functools.cache
def compiler_digest() -> str:
    """Of the compiler's own code, so that no entry outlives a change to it."""
    package, digest = Path(__file__).parents[1], hashlib.sha256(llvmlite.__version__.encode())
    for part in ("ir", "passes", "backends"):
        for source in sorted((package / part).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join((compiler_digest(), *parts)).encode()).hexdigest()


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def load(key: str) -> bytes | None:
    path = folder() / (key + _SUFFIX)
    try:
        data = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    payload = data[_DIGEST_BYTES:]
    return payload if data[:_DIGEST_BYTES] == _seal(key, payload) else None


def store(key: str, payload: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        # Under the suffix too, so that one which a crash leaves behind is trimmed in time.
        descriptor, draft = tempfile.mkstemp(dir=folder(), suffix=_SUFFIX)
        try:
            with open(descriptor, "wb") as file:
                file.write(_seal(key, payload) + payload)
            os.replace(draft, folder() / (key + _SUFFIX))
        except BaseException:
            Path(draft).unlink(missing_ok=True)
            raise
        _note_growth(folder(), len(payload) + _DIGEST_BYTES)


_room: dict[Path, int] = {}  # what this process may still write to a folder before it looks at the total again


def _note_growth(place: Path, size: int) -> None:
    _room[place] = _room.get(place, 0) - size
    if _room[place] < 0:
        _room[place] = MAX_BYTES // 16
        _trim(place, MAX_BYTES - _room[place])


def entries(place: Path) -> list[tuple[os.stat_result, Path]]:
    found = []
    for path in place.glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            found.append((path.stat(), path))
    return found


def clear() -> None:
    """Leaves alone whatever else the folder holds."""
    _trim(folder(), -1)


def _trim(place: Path, limit: int) -> None:
    total = 0
    for status, path in sorted(entries(place), key=lambda entry: entry[0].st_mtime, reverse=True):
        total += status.st_size
        if total > limit:
            path.unlink(missing_ok=True)
