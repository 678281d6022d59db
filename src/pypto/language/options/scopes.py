"""Scopes as programs use them: `options`, `set_options` and the snapshot of what is in force."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from pypto.language.options.keys import GROUPS, OPTIONS, flattened
from pypto.language.options.records import ConvTile, CubeTile, Sizes, TileL0Info, TileL1Info
from pypto.language.options.stack import lookup, scope, store

P = ParamSpec("P")
R = TypeVar("R")
Settings = Mapping[str, object] | None


class OptionScope:
    """What `options` returns. Each `with`, and each call of a decorated function, opens a fresh scope."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._open = functools.partial(scope, **arguments)
        self._entered: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        opened = self._open()
        opened.__enter__()
        self._entered.append(opened)

    def __exit__(self, *_: object) -> None:
        self._entered.pop().__exit__(None, None, None)

    def __call__(self, func: Callable[P, R]) -> Callable[P, R]:
        return self._open()(func)


def options(
    name: str = "",
    codegen_options: Settings = None,
    host_options: Settings = None,
    pass_options: Settings = None,
    runtime_options: Settings = None,
    verify_options: Settings = None,
    operation_options: Settings = None,
    debug_options: Settings = None,
    vec_tile_shapes: Sizes | None = None,
    cube_tile_shapes: CubeTile | Sequence[object] | None = None,
    conv_tile_shapes: ConvTile | Sequence[object] | None = None,
    matrix_size: Sizes | None = None,
) -> OptionScope:
    """Returns a scope with these settings, as a context manager or a decorator. Whatever is set inside ends with it."""
    return OptionScope(locals())


def set_options(
    codegen_options: Settings = None,
    host_options: Settings = None,
    pass_options: Settings = None,
    runtime_options: Settings = None,
    verify_options: Settings = None,
    operation_options: Settings = None,
    debug_options: Settings = None,
    vec_tile_shapes: Sizes | None = None,
    cube_tile_shapes: CubeTile | Sequence[object] | None = None,
    conv_tile_shapes: ConvTile | Sequence[object] | None = None,
    matrix_size: Sizes | None = None,
) -> None:
    """Writes these settings to the current scope."""
    store(flattened(locals()))


class _Listing(dict[str, Any]):
    """The listed keys of a group. The others can still be asked for by name."""

    unlisted: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.unlisted[name]


class Snapshot:
    """The settings in force at one moment. Every getter returns a copy."""

    def __init__(self) -> None:
        self._settings = {key: lookup(key) for key in OPTIONS}

    def _get(self, key: str) -> Any:
        return copy.deepcopy(self._settings[key])

    def has(self, key: str) -> bool:
        return key in self._settings

    def get_all(self) -> dict[str, Any]:
        return copy.deepcopy(self._settings)

    def get_options(self, group: str) -> dict[str, Any]:
        if group not in GROUPS:
            raise RuntimeError(f"unknown option group {group!r}; the groups are {', '.join(GROUPS)}")
        values = {key.partition(".")[2]: self._get(key) for key in OPTIONS if key.startswith(f"{group}.")}
        listing = _Listing({name: value for name, value in values.items() if OPTIONS[f"{group}.{name}"].is_listed})
        listing.unlisted = values
        return listing

    get_codegen_options = functools.partialmethod(get_options, "codegen")
    get_debug_options = functools.partialmethod(get_options, "debug")
    get_host_options = functools.partialmethod(get_options, "host")
    get_operation_options = functools.partialmethod(get_options, "operation")
    get_pass_options = functools.partialmethod(get_options, "pass")
    get_runtime_options = functools.partialmethod(get_options, "runtime")
    get_verify_options = functools.partialmethod(get_options, "verify")

    def get_vec_tile_shapes(self) -> list[int]:
        return list(self._settings["vec_tile_shapes"])

    def get_cube_tile_shapes(self) -> tuple[list[int], list[int], list[int], bool]:
        tile: CubeTile = self._get("cube_tile_shapes")
        return tile.m, tile.k, tile.n, tile.enable_split_k

    def get_conv_tile_shapes(self) -> tuple[TileL1Info, TileL0Info, bool]:
        tile: ConvTile = self._get("conv_tile_shapes")
        return tile.l1, tile.l0, tile.set_l0_tile

    def get_matrix_size(self) -> list[int]:
        return list(self._settings["matrix_size"])


def get_current_scope() -> Snapshot:
    return Snapshot()
