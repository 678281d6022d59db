"""Which of the user's lines a node or an error comes from."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, TracebackType
from typing import ParamSpec, TypeVar

import torch

import pypto.error
from pypto.error import CheckError, FeError, PyptoError
from pypto.ir.location import NOWHERE, Location

P = ParamSpec("P")
T = TypeVar("T")

TRACEBACK_VARIABLE = "PYPTO_FULL_TRACEBACK"
GENERATED = "<pypto>"  # the file of the functions that we write

_OURS = (f"{Path(pypto.error.__file__).parent}{os.sep}", contextlib.__file__)
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"  # a call of `F.silu` comes to us through it
_MODULES = str(Path(_TORCH, "nn", "modules"))


@functools.lru_cache(maxsize=1024)
def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


def locate(frames: Iterable[tuple[FrameType, int]]) -> Location:
    """Returns the user's part of a stack, which is given outermost first. In torch's own modules it is their line."""
    chain: Location | None = None
    in_module = NOWHERE
    for frame, line in frames:
        if not (filename := frame.f_code.co_filename).startswith((*_OURS, _TORCH)):
            chain = Location(filename, line, frame.f_code.co_name, chain)
        elif filename.startswith(_MODULES):
            in_module = Location(filename, line, frame.f_code.co_name)
    return chain or in_module


def located(error: BaseException, frames: Iterable[tuple[FrameType, int]]) -> PyptoError:
    """Returns `error` as the language's own class, with the user's lines that led to it."""
    wrapped = error if isinstance(error, PyptoError) else FeError(error)
    if (where := locate(frames)) is not NOWHERE and not isinstance(error, CheckError):  # which has them
        wrapped.args = (f"{wrapped}\n{where.render()}",)
    return wrapped


def hide_our_frames(error: BaseException) -> None:
    """Leaves only the user's frames in the tracebacks of an error and its causes, unless the switch asks for all."""
    if os.environ.get(TRACEBACK_VARIABLE, "") not in ("", "0"):
        return
    handled: BaseException | None = error
    seen = set()
    while handled and id(handled) not in seen:
        seen.add(id(handled))
        entries, entry = [], handled.__traceback__
        while entry:
            entries.append(entry)
            entry = entry.tb_next
        for each in reversed(entries):
            if not each.tb_frame.f_code.co_filename.startswith((*_OURS, _TORCH, GENERATED)):
                entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
        handled.__traceback__ = entry
        handled = handled.__cause__ or handled.__context__


def with_short_tracebacks(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that users call, so that their mistakes show only their own frames."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except PyptoError as error:
            hide_our_frames(error)
            raise

    return call


class Locator:
    """Finds the user's lines on the stack. `root` is the outermost frame that counts as part of the kernel."""

    def __init__(self, root: FrameType | None) -> None:
        self._root = root
        self._blamed: Location | None = None
        self._locations: dict[object, tuple[Location, list[CodeType]]] = {}  # the code is kept for its id's sake

    @contextlib.contextmanager
    def at(self, loc: Location) -> Iterator[None]:
        """Makes `here` give a line that is no longer running."""
        self._blamed = loc
        try:
            yield
        finally:
            self._blamed = None

    def here(self) -> Location:
        """Returns the running line, chained to those that called it."""
        if self._blamed:
            return self._blamed
        frames = []
        frame = self._root and sys._getframe(1)
        while frame:
            if not is_ours(frame.f_code.co_filename):
                frames.append(frame)
            frame = None if frame is self._root else frame.f_back
        # Finding a frame's line scans its code from the start, which a long kernel would pay at every operation.
        key = tuple((id(each.f_code), each.f_lasti) for each in frames)
        if key not in self._locations:
            location = locate((each, each.f_lineno) for each in reversed(frames))
            self._locations[key] = location, [each.f_code for each in frames]
        return self._locations[key][0]

    def release_frames(self) -> None:
        """Drops the root, which would keep the frames around it, and the call's tensors, until a garbage collection."""
        self._root = None
