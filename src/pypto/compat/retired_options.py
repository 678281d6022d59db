"""Options that earlier releases had. All are hints: they are checked and stored, and no getter lists them."""

from __future__ import annotations

from typing import Any

from pypto.error import FeError
from pypto.ir.expr import HIGHEST, LOWEST
from pypto.language import options
from pypto.language.options import checks
from pypto.language.options.keys import OPTIONS, Option

INTEGERS = """
    runtime.stitch_cfgcache_size runtime.stitch_function_inner_memory runtime.stitch_function_outcast_memory
    runtime.stitch_function_num_initial runtime.stitch_function_num_step runtime.stitch_function_size
    runtime.cfgcache_device_task_num runtime.cfgcache_root_task_num runtime.cfgcache_leaf_task_num
    pass.pg_upper_bound pass.vec_nbuffer_mode pass.cube_l1_reuse_mode pass.cube_nbuffer_mode pass.sg_cube_parallel_num
"""
FLAGS = """
    host.only_codegen codegen.codegen_expression_fusion runtime.triple_stream_sched pass.pg_skip_partition
    operation.force_combine_axis
"""
# Keys that are still there, and took more.
WIDER_CHECKS = {
    "host.compile_timeout_stage": checks.integer(-1),
    "cube_tile_shapes": checks.tile(options.CubeTile, 3, 4, 5),
}


def install() -> None:
    OPTIONS.update(dict.fromkeys(INTEGERS.split(), Option(0, checks.integer(LOWEST, HIGHEST), is_listed=False)))
    OPTIONS.update(dict.fromkeys(FLAGS.split(), Option(False, checks.integer(0, 1), is_listed=False)))
    OPTIONS.update({key: OPTIONS[key]._replace(check=check) for key, check in WIDER_CHECKS.items()})


def split(group: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """Takes out of a setter's `keywords` the keys that its signature does not name."""
    keys = [name for name in keywords if f"{group}.{name}" in OPTIONS and not OPTIONS[f"{group}.{name}"].is_listed]
    return {name: keywords.pop(name) for name in keys}


def set_runtime_options(**keys: Any) -> None:
    """Sets keys of the runtime group."""
    if unknown := [name for name in keys if f"runtime.{name}" not in OPTIONS]:
        raise TypeError(f"set_runtime_options() got an unexpected keyword argument '{unknown[0]}'")
    options.set_options(runtime_options=keys)


def get_runtime_options() -> dict[str, Any]:
    return options.get_current_scope().get_options("runtime")


_store: dict[str, object] = {}


def set_option(key: str, value: object) -> None:
    """Keeps a value for the whole process. Nothing else reads it."""
    _store[key] = value


def get_option(key: str) -> Any:
    if key not in _store:
        raise FeError(KeyError(f"no option {key!r} has been set with set_option"))
    return _store[key]
