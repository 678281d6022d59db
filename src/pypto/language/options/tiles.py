"""Tile settings. They tell Ascend how to cut operations to fit its buffers; here they are only stored."""

from __future__ import annotations

from typing import SupportsIndex

from pypto.language.options.records import Sizes, TileL0Info, TileL1Info
from pypto.language.options.scopes import get_current_scope
from pypto.language.options.stack import store


def set_vec_tile_shapes(*sizes: SupportsIndex) -> None:
    store({"vec_tile_shapes": sizes})


def get_vec_tile_shapes() -> list[int]:
    return get_current_scope().get_vec_tile_shapes()


def set_cube_tile_shapes(m: Sizes, k: Sizes, n: Sizes, enable_split_k: bool = False) -> None:
    """Sets the matmul tiles. Each axis is `[L0, L1]`; `k` may also be `[L0, L1 of A, L1 of B]`."""
    store({"cube_tile_shapes": (m, k, n, enable_split_k)})


def get_cube_tile_shapes() -> tuple[list[int], list[int], list[int], bool]:
    """Returns `(m, k, n, enable_split_k)`, where `k` has three sizes however it was given."""
    return get_current_scope().get_cube_tile_shapes()


def set_conv_tile_shapes(tile_l1_info: TileL1Info, tile_l0_info: TileL0Info | None = None) -> None:
    has_l0 = tile_l0_info is not None
    store({"conv_tile_shapes": (tile_l1_info, tile_l0_info if has_l0 else TileL0Info(), has_l0)})


def get_conv_tile_shapes() -> tuple[TileL1Info, TileL0Info, bool]:
    """Returns the two records, and whether the program gave the second."""
    return get_current_scope().get_conv_tile_shapes()


def set_matrix_size(size: Sizes) -> None:
    """Sets `[m, k, n]` of a matmul whose NZ operand has been reshaped."""
    store({"matrix_size": size})
