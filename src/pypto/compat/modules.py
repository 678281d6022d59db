"""The module paths of Ascend PyPTO, over all its releases. Each is a namespace of names that live elsewhere."""

from __future__ import annotations

import sys
from collections import ChainMap
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pypto.compat import internals, retired_operations, retired_options, suggestions
from pypto.ir.dtype import DataType
from pypto.language.aten.functions import public_functions
from pypto.language.tensor.tensor import TensorAnnotation
from pypto.runtime.dtypes import dtype_from

# One beta had a class like `PrecisionType` for each of these operations.
ALGORITHMS = " ".join(
    f"{name}Algorithm" for name in ("Div", "Pow", "Exp", "Sqrt", "Rsqrt", "Log", "Recip", "Fmod", "Rem")
)

# A parent comes before its children.
MODULES = {
    "config": """
        CompStage ConvTile CubeTile get_codegen_options get_current_scope get_debug_options get_global_config
        get_host_options get_option get_options_tree get_pass_options get_runtime_options get_verify_options options
        reset_options set_codegen_options set_debug_options set_global_config set_host_options set_option set_options
        set_pass_options set_print_options set_runtime_options set_semantic_label set_verify_options""",
    "converter": "from_torch _dtype_from",
    "distributed": "",
    "element": "Element",
    "enum": """
        AtomicRMWMode AtomicType CachePolicy CastMode DataType DequantScaleRoundingMode OpType OutType PrecisionType
        ReLuType ReduceMode SaturationMode ScatterMode StatusType TileOpFormat TopKAlgo TransMode
        DYN DYNAMIC STATIC ROUND_DOWN ROUND_UP """
    + " ".join([*DataType.__members__, ALGORITHMS]),
    "error": "",
    "experimental": "get_operation_config load set_operation_config",
    "experimental.gather": "gather_in_l1 gather_in_ub",
    "experimental.operation": """
        get_operation_options nop online_softmax online_softmax_update set_operation_options transposed_batchmatmul""",
    "experimental.shmem": "shmem_load shmem_store",
    "frontend": "",
    "frontend.parser": "",
    "frontend.parser.entry": "JitCallableWrapper JitKernel jit",
    "functions": "Function get_current_function get_last_function",
    "op": "",
    "op.comparison": "argsort eq ge greater gt le lt mrgsort ne sort32 topk",
    "op.conv": "conv",
    "op.creation": "arange full ones zeros",
    "op.distributed": """
        create_shmem_signal create_shmem_tensor my_symbolic_pe shmem_barrier_all shmem_clear_data shmem_clear_signal
        shmem_get shmem_put shmem_signal shmem_view shmem_wait_until""",
    "op.indexing": """
        gather gathermask index_add index_add_ index_add__ub index_add_ub index_put_ index_select scatter scatter_
        scatter_update""",
    "op.joining": "concat deinterleave interleave",
    "op.math": """
        abs acos acosh add asin asinh atan atan2 atanh axpy_ bitwise_and bitwise_left_shift bitwise_not bitwise_or
        bitwise_right_shift bitwise_xor cbrt ceil ceil_div clip copysign cos cosh cumprod cumsum div erf erfc exp exp2
        expm1 floor floor_div fmod gcd hypot isfinite isnan log log10 log1p log2 logical_and logical_not lrelu mul neg
        pow prelu reciprocal relu remainder round rsqrt sign signbit sin sinh sqrt sub tan tanh tril triu trunc var""",
    "op.matmul": "matmul scaled_mm",
    "op.mutating": "cast expand_clone pack permute transpose unpack",
    "op.other": "expand_exp_dif fillpad one_hot pad where",
    "op.quantization": "dequantize quant_mx quantize",
    "op.random": "normal uniform",
    "op.reduction": "amax amin argmax argmin maximum minimum prod sum",
    "op.verify": "pass_verify_print pass_verify_save",
    "operation": "assemble atomic_add clone max min op_wrapper reshape unsqueeze view",
    "operator": "cos rms_norm sigmoid sin softmax",
    "pass_config": """
        PassConfigKey PassConfigs get_pass_config get_pass_configs get_pass_default_config set_pass_config
        set_pass_default_config""",
    "pypto_impl": """
        ConvReLuType Element GetCompilerMonitorTotalElapsed LogBaseType LogTopFolder Reset ScalarDivS SetGlobalConfig
        TileL0Info TileL1Info topk_extract topk_merge topk_sort """
    + ALGORITHMS,
    "runtime": """
        RunMode jit set_verify_golden_data verify
        _device_fini _device_init _device_run_once_data_from_host _device_synchronize""",
    "symbolic_scalar": "SymbolicScalar SymInt",
    "tensor": "ShmemTensor Tensor TensorAnnotation",
}
AT_TOP_LEVEL = f"get_option get_runtime_options set_option set_runtime_options {ALGORITHMS}"
NOT_IN_OP = "op.distributed"  # `op` has the names of all its other children
# `from pypto import *` brings these modules, and none that could hide the user's own `enum` or `operator`.
STARRED = {"converter", "operation", "pypto_impl"}


def _names(package: Any) -> ChainMap[str, Any]:
    renamed = {
        "TensorAnnotation": TensorAnnotation,
        "_dtype_from": dtype_from,
        "get_operation_config": package.experimental.get_operation_options,
        "set_operation_config": package.experimental.set_operation_options,
        **dict.fromkeys(ALGORITHMS.split(), package.PrecisionType),
    }
    sources = package, package.experimental, package.distributed, internals, retired_operations, retired_options
    return ChainMap(renamed, *map(vars, sources))


def _module(path: str) -> ModuleType:
    """Returns a module, put into `sys.modules` now: importing it later would overwrite a class like `pypto.tensor`."""
    if path not in sys.modules:
        module = sys.modules[path] = ModuleType(path)
        module.__spec__ = ModuleSpec(path, None, is_package=True)
        vars(module).update(__all__=[], __path__=[])
    return sys.modules[path]


def install(package: ModuleType) -> None:
    names, hidden = _names(package), dict[str, object](public_functions())
    vars(package).update({name: names[name] for name in AT_TOP_LEVEL.split()})
    modules = {path: _module(f"pypto.{path}") for path in MODULES}
    for path, module in modules.items():
        members = {name: names[name] for name in MODULES[path].split()}
        parent, _, child = path.rpartition(".")
        for holder in [module, modules["op"]] if parent == "op" and path != NOT_IN_OP else [module]:
            vars(holder).update(members)
            getattr(holder, "__all__", []).extend(name for name in members if not name.startswith("_"))
        attributes = vars(modules[parent] if parent else package)
        if child not in attributes:
            (attributes if parent or path in STARRED else hidden)[child] = module
        elif attributes[child] is not module:  # a class or a function has the same name, and gets its members
            for name, member in members.items():
                setattr(attributes[child], name, member)
    served = [package, *modules.values()]
    for module in served:
        suggestions.explain_missing_names(module, served, hidden if module is package else {})
    sys.meta_path.append(suggestions.MissingModules(served))
