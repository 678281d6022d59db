import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest

from pypto.error import FeError, PassError
from pypto.language import options as opt
from pypto.language.enums import CompStage, PassConfigKey, RunMode
from pypto.language.options import passes, process, stack
from pypto.language.options.keys import OPTIONS, checked
from pypto.language.options.process import Platform

DUMP = PassConfigKey.KEY_DUMP_GRAPH


class Concrete:
    """Like a symbolic scalar whose value is known."""

    def __index__(self):
        return 16


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    for module, name in [(stack, "_defaults"), (process, "_config"), (passes, "_defaults"), (passes, "_by_pass")]:
        monkeypatch.setattr(module, name, dict(getattr(module, name)))
    monkeypatch.setattr(process, "_print_options", process.PrintOptions())
    monkeypatch.setattr(stack._top_level, "settings", {})
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    monkeypatch.delenv("CAMODEL_LOG_PATH", raising=False)


def set_key(key, value):
    group, name = key.split(".")
    opt.set_options(**{f"{group}_options": {name: value}})


def in_thread(func):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(func).result()


def loop_body():
    with opt.scope(vec_tile_shapes=[1]):
        yield


def test_scopes_inherit_and_restore():
    opt.set_host_options(compile_timeout=5)
    with opt.options("outer", vec_tile_shapes=[8]):
        with opt.scope(host_options={"compile_timeout": 6, "compile_stage": None}):
            opt.set_vec_tile_shapes(2)
            assert opt.lookup("host.compile_timeout") == 6
            opt.reset_options()
            assert (opt.lookup("host.compile_timeout"), opt.get_vec_tile_shapes()) == (5, [8])
        assert opt.get_options_tree() == "top level:\n  host.compile_timeout = 5\n  outer:\n    vec_tile_shapes = [8]"
    assert opt.get_vec_tile_shapes() == []


def test_one_options_object_nests_and_unwinds_on_errors():
    sliced = opt.options(pass_options={"enable_slice": True})
    with sliced:
        with pytest.raises(ZeroDivisionError), sliced:
            opt.set_pass_options(enable_slice=False)
            divmod(1, 0)
        assert opt.lookup("pass.enable_slice")
    assert not opt.lookup("pass.enable_slice")


@pytest.mark.parametrize("size", [1, 2])
@opt.options(vec_tile_shapes=[4])
def test_a_decorated_test_gets_its_arguments_and_a_fresh_scope(size):
    assert opt.get_vec_tile_shapes() == [4]
    opt.set_vec_tile_shapes(size)


def test_the_decorator_wraps_a_callable_object():
    class Kernel:
        """Adds."""

        __name__ = "add"

        def __call__(self):
            return opt.get_vec_tile_shapes()

    kernel = opt.options(vec_tile_shapes=[4])(Kernel())
    assert (kernel(), kernel.__name__, kernel.__doc__) == ([4], "add", "Adds.")


def test_a_scope_closed_late_leaves_later_scopes_alone():
    body = loop_body()
    with opt.scope():
        next(body)
    assert opt.get_vec_tile_shapes() == []
    with opt.scope(), opt.scope(vec_tile_shapes=[1]):
        body.close()
        assert opt.get_vec_tile_shapes() == [1]


def test_a_scope_closed_by_another_thread_leaves_the_stack_it_was_on():
    body = loop_body()
    next(body)
    in_thread(body.close)
    assert opt.get_vec_tile_shapes() == []


def test_threads_share_only_the_top_level():
    opt.set_vec_tile_shapes(1)
    in_thread(lambda: opt.set_vec_tile_shapes(2))
    with opt.options(vec_tile_shapes=[3]):
        assert in_thread(opt.get_vec_tile_shapes) == [1]


def test_defaults_survive_a_reset_and_do_not_count_as_set():
    opt.set_defaults({"pass.enable_slice": True})
    opt.reset_options()
    assert opt.lookup("pass.enable_slice")
    assert not opt.is_set("pass.enable_slice")


def test_run_mode_follows_the_environment(monkeypatch):
    key = "runtime.run_mode"
    assert opt.lookup(key) == RunMode.SIM
    monkeypatch.setenv("ASCEND_HOME_PATH", "somewhere")
    assert (opt.lookup(key), opt.is_set(key)) == (RunMode.NPU, False)
    set_key(key, RunMode.NPU)
    monkeypatch.setenv("CAMODEL_LOG_PATH", "somewhere")
    assert (opt.lookup(key), opt.is_set(key)) == (RunMode.SIM, True)


def test_every_default_passes_its_own_check():
    defaults = {key: opt.lookup(key) for key in OPTIONS}
    assert checked(defaults) == defaults


@pytest.mark.parametrize("group", ["host", "codegen", "pass", "verify", "debug", "operation"])
def test_every_keyword_of_a_setter_sets_its_key(group):
    setter, getter = getattr(opt, f"set_{group}_options"), getattr(opt, f"get_{group}_options")
    for name in inspect.signature(setter).parameters:
        setter(**{name: getter()[name]})
        assert opt.is_set(f"{group}.{name}")
    with pytest.raises(TypeError):
        setter(nonsense=1)


@pytest.mark.parametrize(
    ("key", "given", "stored"),
    [
        ("host.compile_stage", CompStage.TILE_GRAPH, 2),
        ("runtime.run_mode", RunMode.NPU, 0),
        ("runtime.max_workspace_kb", Concrete(), 16),
        ("pass.sg_set_scope", 3, (3, False, False)),
        ("pass.sg_set_scope", [3, True, False], (3, True, False)),
        ("pass.vec_nbuffer_setting", {-2: 0, "softmax": 4}, {-2: 0, "softmax": 4}),
        ("pass.cube_l1_reuse_setting", {"DEFAULT": 2, "func1_2": [4, "left"]}, {"DEFAULT": 2, "func1_2": (4, "left")}),
        ("verify.pass_verify_pass_filter", [], ["no_verify"]),
        ("verify.pass_verify_pass_filter", "all", "all"),
    ],
)
def test_values_are_stored_in_one_form(key, given, stored):
    set_key(key, given)
    assert repr(opt.get_current_scope().get_all()[key]) == repr(stored)


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        ("host.nonsense", 1, RuntimeError),
        ("host.compile_stage", 6, RuntimeError),
        ("host.compile_timeout", 2**31, RuntimeError),
        ("runtime.stitch_function_max_num", "8", RuntimeError),
        ("runtime.ready_on_host_tensors", "x", RuntimeError),
        ("codegen.enable_pmu_trace", 1, RuntimeError),
        ("verify.pass_verify_error_tol", [0.1], RuntimeError),
        ("pass.vec_nbuffer_setting", [1], RuntimeError),
        ("pass.vec_nbuffer_setting", {-3: 1}, RuntimeError),
        ("pass.vec_nbuffer_setting", {0: (1, "left")}, RuntimeError),
        ("pass.cube_nbuffer_setting", {-1: 0}, RuntimeError),
        ("pass.cube_l1_reuse_setting", {0: (1, "up")}, RuntimeError),
        ("pass.cube_nbuffer_setting", {-1: 1, "DEFAULT": 2}, FeError),
        ("pass.cube_nbuffer_setting", {0: 1, "func0_1": 2}, FeError),
        ("pass.sg_set_scope", -2, FeError),
        ("pass.sg_set_scope", (1, True), FeError),
        ("pass.sg_set_scope", (1, 1, 0), FeError),
        ("pass.sg_set_ooo_scope", 0, ValueError),
        ("pass.ooo_sched_mode", "FAST", ValueError),
        ("pass.sg_set_tunevf_mode", 3, ValueError),
        ("pass.enable_slice", 1, ValueError),
    ],
)
def test_bad_values_are_refused_by_name(key, value, error):
    with pytest.raises(error, match=key):
        set_key(key, value)


def test_a_refused_call_changes_nothing_and_suggests_the_key():
    with pytest.raises(RuntimeError, match=r"did you mean 'pass\.enable_slice'"):
        opt.set_options(host_options={"compile_timeout": 1}, pass_options={"enable_slices": True})
    assert not opt.is_set("host.compile_timeout")


def test_the_tolerance_resets_without_a_pair():
    opt.set_verify_options(enable_pass_verify=True, pass_verify_error_tol=(0.1, 0))
    assert opt.get_verify_options()["pass_verify_error_tol"] == [0.1, 0.0]
    opt.set_verify_options()
    assert opt.get_verify_options()["pass_verify_error_tol"] == [1e-3, 1e-3]
    assert opt.get_verify_options()["enable_pass_verify"]


def test_settings_are_copied_in_and_out():
    given = {0: 2}
    opt.set_pass_options(vec_nbuffer_setting=given)
    snapshot = opt.get_current_scope()
    given.clear()
    opt.get_pass_options()["vec_nbuffer_setting"].clear()
    opt.reset_options()
    assert snapshot.get_pass_options()["vec_nbuffer_setting"] == {0: 2}
    assert snapshot.has("pass.enable_slice") and not snapshot.has("pass.nonsense")


def test_tiles_read_back_as_ints():
    opt.set_vec_tile_shapes(4, Concrete())
    opt.set_cube_tile_shapes([1, 2], [3, Concrete()], (5, 6))
    opt.set_matrix_size([7, 8, Concrete()])
    assert opt.get_vec_tile_shapes() == [4, 16]
    assert opt.get_cube_tile_shapes() == ([1, 2], [3, 16, 16], [5, 6], False)
    assert opt.get_current_scope().get_matrix_size() == [7, 8, 16]


def test_options_takes_a_cube_tile_or_its_arguments():
    arguments = ([1, 2], [3, 4, 5], [6, 7], True)
    for tile in (arguments, opt.CubeTile(*arguments)):
        with opt.options(cube_tile_shapes=tile):
            assert opt.get_cube_tile_shapes() == arguments


@pytest.mark.parametrize(("m", "k"), [([1], [1, 1]), ([1, 1, 1], [1, 1]), ([1, 1], [1] * 4), (1, [1, 1])])
def test_malformed_cube_tiles_are_refused(m, k):
    with pytest.raises(FeError, match="cube tile"):
        opt.set_cube_tile_shapes(m, k, [1, 1])


def test_conv_tiles():
    l1, l0 = opt.TileL1Info(*range(8)), opt.TileL0Info(tileH=1, tileW=2, tileK=3, tileN=Concrete())
    opt.set_conv_tile_shapes(l1)
    assert opt.get_conv_tile_shapes() == (l1, opt.TileL0Info(0, 0, 0, 0), False)
    opt.set_conv_tile_shapes(l1, l0)
    l0.tileH = 9
    assert opt.get_conv_tile_shapes() == (l1, opt.TileL0Info(1, 2, 3, 16), True)
    with pytest.raises(TypeError, match="or none"):
        opt.TileL0Info(tileH=1)
    with pytest.raises(FeError, match="TileL1Info"):
        opt.set_conv_tile_shapes(l0, l1)


def test_labels_are_scoped_and_one_form_is_reserved():
    with opt.scope():
        opt.set_semantic_label("softmax")
        assert opt.current_label() == "softmax"
    assert opt.current_label() == ""
    with pytest.raises(FeError, match="reserved"):
        opt.set_semantic_label("func1_23")


def test_global_config():
    assert opt.get_global_config("codegen.parallel_compile") == 128
    opt.set_global_config("simulation.accuracy_level", 2)
    assert opt.get_global_config("simulation.accuracy_level") == 2
    with pytest.raises(FeError, match="nonsense"):
        opt.get_global_config("nonsense")


def test_print_options():
    assert opt.current_print_options() == (3, 4, 1000, 80)
    opt.set_print_options(precision=2)
    assert opt.current_print_options() == (3, 2, 10, 10)
    with pytest.raises(RuntimeError, match="linewidth"):
        opt.set_print_options(linewidth=-1)


def test_a_pass_overrides_the_default_config():
    assert opt.get_pass_default_config(DUMP, True) is False
    opt.set_pass_default_config(DUMP, True)
    opt.set_pass_config("strategy", "quiet", DUMP, False)
    assert opt.get_pass_config("strategy", "quiet", DUMP, True) is False
    assert opt.get_pass_configs("strategy", "quiet") == opt.PassConfigs()
    assert opt.get_pass_configs("strategy", "other") == opt.PassConfigs(dumpGraph=True)


@pytest.mark.parametrize("arguments", [("dump_graph", True), (DUMP, 1)])
def test_pass_config_refuses_foreign_keys_and_values(arguments):
    for call, names in [
        (opt.set_pass_default_config, ()),
        (opt.get_pass_default_config, ()),
        (opt.set_pass_config, ("strategy", "pass")),
        (opt.get_pass_config, ("strategy", "pass")),
    ]:
        with pytest.raises(PassError):
            call(*names, *arguments)


@pytest.mark.parametrize(("given", "read"), [("DAV_3510", "DAV_3510"), ("1001", "DAV_1001"), ("9999", "DAV_2201")])
def test_npuarch(given, read):
    platform = Platform()
    assert platform.npuarch == "DAV_2201"
    platform.npuarch = given
    assert platform.npuarch == read
