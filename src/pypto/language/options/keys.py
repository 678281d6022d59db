"""The table of every scoped setting, with its default and its check."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

from pypto.language.enums import CompStage, RunMode
from pypto.language.options import checks
from pypto.language.options.checks import Check, instance, integer, member, merge_map, names, one_of
from pypto.language.options.records import ConvTile, CubeTile, TileL0Info, TileL1Info, sizes


class Option(NamedTuple):
    default: Any
    check: Check
    is_listed: bool = True  # by its group's getter


_flag, _text = instance(bool), instance(str)

GROUPS: dict[str, dict[str, Option]] = {
    "runtime": {
        "run_mode": Option(None, member(RunMode)),  # the environment decides the default: see `lookup`
        "device_sched_mode": Option(0, integer(0, 3)),
        "stitch_function_max_num": Option(128, integer(1, 1024)),
        "max_workspace_kb": Option(0, integer(0)),
        "valid_shape_optimize": Option(0, integer(0, 1)),
        "ready_on_host_tensors": Option([], names),
        "device_sched_parallelism": Option(1, integer(1, 8)),
        "launch_sched_aicpu_num": Option(7, integer(1, 7)),
        "launch_early_mode": Option(0, integer(0, 2)),
    },
    "host": {
        "compile_stage": Option(int(CompStage.ALL_COMPLETE), member(CompStage)),
        "compile_monitor_enable": Option(1, integer(0, 2)),
        "compile_timeout": Option(600, integer(0)),
        "compile_timeout_stage": Option(0, integer(0)),
        "compile_monitor_print_interval": Option(60, integer(0)),
    },
    "codegen": {
        "support_dynamic_aligned": Option(False, _flag),
        "enable_pmu_trace": Option(False, _flag),
        "soc_version": Option("", _text),
        "vf_options": Option("", _text),
        "vf_compiler": Option(True, _flag),
    },
    "pass": {
        "vec_nbuffer_setting": Option({}, merge_map(least_key=-2, least_count=0)),
        "cube_l1_reuse_setting": Option({}, merge_map(least_key=-1, least_count=0, sided=True)),
        "cube_nbuffer_setting": Option({-1: 1}, merge_map(least_key=-1, least_count=1)),
        "sg_set_scope": Option((-1, False, False), checks.fusion_scope),
        "sg_set_ooo_scope": Option(-1, checks.ooo_scope),
        "ooo_sched_mode": Option("", one_of("", "GAPMIN", "HLF", error=ValueError)),
        "auto_mix_partition": Option(0, integer(0, 1)),
        "sg_set_tunevf_mode": Option(0, integer(0, 2, ValueError)),
        "enable_slice": Option(False, instance(bool, ValueError)),
        "pg_lower_bound": Option(512, integer(0), is_listed=False),
        "pg_parallel_lower_bound": Option(20, integer(0), is_listed=False),
        "pg_partition_algorithm": Option("Iso", one_of("Iso", "OspSarkar", "OspBsp"), is_listed=False),
        "mg_copyin_upper_bound": Option(100 << 20, integer(0), is_listed=False),
        "mg_vec_parallel_lb": Option(48, integer(1, 48), is_listed=False),
        "copyout_resolve_coalescing": Option(0, integer(0), is_listed=False),
        "ooo_sort_mode_aic": Option("", _text, is_listed=False),
        "ooo_sort_mode_aiv": Option("", _text, is_listed=False),
    },
    "verify": {
        "enable_pass_verify": Option(False, _flag),
        "pass_verify_save_tensor": Option(False, _flag),
        "pass_verify_save_tensor_dir": Option("", _text),
        "pass_verify_pass_filter": Option(["all"], checks.pass_filter),
        "pass_verify_error_tol": Option([1e-3, 1e-3], checks.tolerance),
    },
    "debug": {
        "compile_debug_mode": Option(0, integer(0, 2)),
        "runtime_debug_mode": Option(0, integer(0, 4)),
        "dump_pass_graph": Option([], names),
    },
    "operation": {"combine_axis": Option(True, _flag)},
}

_TILES = {
    "vec_tile_shapes": Option([], sizes),
    "cube_tile_shapes": Option(CubeTile([0, 0], [0, 0], [0, 0]), checks.tile(CubeTile, 3, 4)),
    "conv_tile_shapes": Option(ConvTile(TileL1Info(), TileL0Info()), checks.tile(ConvTile, 2, 3)),
    "matrix_size": Option([], sizes),
}

OPTIONS = {
    **{f"{group}.{name}": option for group, members in GROUPS.items() for name, option in members.items()},
    **_TILES,
    "semantic_label": Option("", checks.label),
}

_GROUP_ARGUMENTS = {f"{group}_options": group for group in GROUPS}


def checked(settings: Mapping[str, object]) -> dict[str, Any]:
    """Returns `settings`, by dotted key, in the form in which they are stored."""
    for key in settings:
        if key not in OPTIONS:
            close = difflib.get_close_matches(str(key), OPTIONS, n=1, cutoff=0.8)
            raise RuntimeError(f"unknown option '{key}'" + (f"; did you mean '{close[0]}'?" if close else ""))
    return {key: OPTIONS[key].check(key, value) for key, value in settings.items()}


def flattened(arguments: Mapping[str, object]) -> dict[str, object]:
    """Arguments such as `host_options={...}` and `vec_tile_shapes=[...]` by dotted key, without the `None`s."""
    settings: dict[str, object] = {}
    for argument, value in arguments.items():
        if argument in _TILES:
            settings[argument] = value
        elif argument not in _GROUP_ARGUMENTS:
            raise TypeError(f"unexpected keyword argument '{argument}'")
        elif isinstance(value, Mapping):
            settings |= {f"{_GROUP_ARGUMENTS[argument]}.{name}": item for name, item in value.items()}
        elif value is not None:
            raise RuntimeError(f"'{argument}' takes a dict, not {value!r}")
    return {key: value for key, value in settings.items() if value is not None}
