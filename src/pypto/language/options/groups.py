"""A setter and a getter for each group and tile shape. A group's setter hands on its `locals()` as the keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex

from pypto.language.enums import CompStage
from pypto.language.options.keys import GROUPS
from pypto.language.options.records import Sizes, TileL0Info, TileL1Info
from pypto.language.options.scopes import get_current_scope, set_options
from pypto.language.options.stack import store

MergeMap = Mapping[Any, int | tuple[int, str]]


def set_host_options(
    *,
    compile_stage: CompStage | int | None = None,
    compile_monitor_enable: int | None = None,
    compile_timeout: int | None = None,
    compile_timeout_stage: int | None = None,
    compile_monitor_print_interval: int | None = None,
) -> None:
    set_options(host_options=locals())


def set_codegen_options(
    *,
    support_dynamic_aligned: bool | None = None,
    enable_pmu_trace: bool | None = None,
    soc_version: str | None = None,
    vf_options: str | None = None,
) -> None:
    set_options(codegen_options=locals())


def set_pass_options(
    *,
    vec_nbuffer_setting: MergeMap | None = None,
    cube_l1_reuse_setting: MergeMap | None = None,
    cube_nbuffer_setting: MergeMap | None = None,
    sg_set_scope: int | tuple[int, bool, bool] | None = None,
    sg_set_ooo_scope: int | None = None,
    ooo_sched_mode: str | None = None,
    auto_mix_partition: int | None = None,
    sg_set_tunevf_mode: int | None = None,
    enable_slice: bool | None = None,
) -> None:
    set_options(pass_options=locals())


def set_verify_options(
    *,
    enable_pass_verify: bool | None = None,
    pass_verify_save_tensor: bool | None = None,
    pass_verify_save_tensor_dir: str | None = None,
    pass_verify_pass_filter: Sequence[str] | str | None = None,
    pass_verify_error_tol: Sequence[float] | None = None,
) -> None:
    """Sets the options of verification. The tolerance goes back to its default unless the call gives a pair."""
    if not (isinstance(pass_verify_error_tol, Sequence) and len(pass_verify_error_tol) == 2):
        pass_verify_error_tol = GROUPS["verify"]["pass_verify_error_tol"].default
    set_options(verify_options=locals())


def set_debug_options(
    *,
    compile_debug_mode: int | None = None,
    runtime_debug_mode: int | None = None,
    dump_pass_graph: Sequence[str] | None = None,
) -> None:
    set_options(debug_options=locals())


def set_operation_options(*, combine_axis: bool | None = None) -> None:
    set_options(operation_options=locals())


def get_host_options() -> dict[str, Any]:
    return get_current_scope().get_options("host")


def get_codegen_options() -> dict[str, Any]:
    return get_current_scope().get_options("codegen")


def get_pass_options() -> dict[str, Any]:
    return get_current_scope().get_options("pass")


def get_verify_options() -> dict[str, Any]:
    return get_current_scope().get_options("verify")


def get_debug_options() -> dict[str, Any]:
    return get_current_scope().get_options("debug")


def get_operation_options() -> dict[str, Any]:
    return get_current_scope().get_options("operation")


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
