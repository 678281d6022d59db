"""The names that programs reach for, and the attributes of a tensor."""

import functools
import importlib

import pytest

import pypto
from tests.language.support import FP16, FP32, blank, kernel, ramp, run, same

CALLABLE = """
    Function CubeTile ConvTile PassConfigs jit frontend.jit frontend.function frontend.dynamic function from_torch
    get_last_function get_current_function loop loop_unroll cond is_loop_begin is_loop_end min max ceildiv bytes_of
    view assemble atomic_add reshape unsqueeze clone verify set_verify_golden_data pass_verify_print pass_verify_save
    log_info check internal_check raise_error options error.FeError experimental.set_operation_options
    runtime._device_init runtime._device_fini runtime._device_synchronize runtime._device_run_once_data_from_host
    converter._dtype_from operation.op_wrapper pypto_impl.Element pypto_impl.TileL1Info pypto_impl.TileL0Info
    pypto_impl.ConvReLuType pypto_impl.SetGlobalConfig pypto_impl.LogTopFolder pypto_impl.Reset
    pypto_impl.GetCompilerMonitorTotalElapsed pypto_impl.LogBaseType
"""


def test_names_are_reachable_after_a_bare_import():
    assert all(callable(functools.reduce(getattr, name.split("."), pypto)) for name in CALLABLE.split())
    assert all(getattr(pypto, dtype.name) is dtype for dtype in pypto.DataType)


@pytest.mark.parametrize("name", ["Tensor", "Element", "SymbolicScalar"])
def test_a_class_is_also_a_module_of_its_lower_case_name(name):
    lower = {"SymbolicScalar": "symbolic_scalar"}.get(name, name.lower())
    assert getattr(importlib.import_module(f"pypto.{lower}"), name) is getattr(pypto, name) is getattr(pypto, lower)


def test_a_star_import_brings_the_operations_that_shadow_built_ins():
    namespace = {}
    exec("from pypto import *", namespace)
    assert all(namespace[name] is getattr(pypto, name) for name in ("sum", "abs", "min", "tensor", "DT_FP32", "loop"))


def test_a_declaration():
    t = pypto.Tensor((2, -1, pypto.SymbolicScalar(3)), FP16, "t")
    assert (t.dim, t.shape[0], t.shape[2], t.dtype, t.name) == (3, 2, 3, FP16, "t")
    assert isinstance(t.shape, list) and not t.shape[1].is_concrete() and t.valid_shape[0].concrete() == 2
    assert (t.data_ptr, t.device, t.ori_shape, t.is_empty()) == (None, None, None, False)
    copy = t.copy("c")
    assert (copy.dim, copy.dtype, copy.name) == (3, FP16, "c") and copy.id != t.id
    assert (pypto.tensor().dtype, pypto.tensor().is_empty(), pypto.tensor().shape) == (FP32, True, [])


def test_the_cache_policy_is_stored():
    t, policy = pypto.tensor([1]), pypto.CachePolicy.NONE_CACHEABLE
    assert not t.get_cache_policy(policy)
    t.set_cache_policy(policy, True)
    assert t.get_cache_policy(policy)


def test_operations_outside_a_kernel_give_shapes():
    t = pypto.tensor([2, 4], FP16, format=pypto.TileOpFormat.TILEOP_NZ)
    result = pypto.reshape(t[0:1], [4])
    assert (result.shape, result.dtype, result.format) == ([4], FP16, t.format)
    result[:] = pypto.cast(t, FP32)
    assert (result.shape, result.dtype) == ([2, 4], FP32)


def test_scalar_division_of_the_native_module(backend):
    @kernel
    def k(x, out):
        four = pypto.pypto_impl.Element(FP32, 4)
        out[0], out[1] = pypto.pypto_impl.ScalarDivS(x, four), pypto.pypto_impl.ScalarDivS(x, four, True)

    same(run(k, ramp(2), blank(2, 2)), [[0.25, 0.5], [4, 2]])
