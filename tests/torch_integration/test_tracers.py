"""A model gives under torch's tracers and transforms what it gives eagerly, which also makes its kernels warm."""

import gc
import io
import weakref

import pytest
import torch
from torch.func import functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import pypto
from pypto import Tensor
from pypto.error import FeError
from pypto.torch_bridge import sites
from tests.torch_integration.kernels import added, mirror, scaled, triple, tripled
from tests.torch_integration.test_compile import INDUCTOR
from tests.torch_integration.test_tensors import by_builder, unannotated

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


def in_place(x):
    triple(x, x)
    return x + 1


def into_a_view(x):
    whole = torch.cat([x, x])
    triple(x, whole[4:8])
    return whole


def overlapping(x):
    whole = torch.cat([x, x])
    mirror(whole[:4], whole[2:6])
    return whole


def through_detach(x):
    y = x + 1
    mirror(y.detach(), y)
    return y


def from_a_clone(x):
    mirror(x.clone(), x)
    return x + 1


def into_a_clone(x):
    y = x + 1
    mirror(y, target := y.clone())
    return target


def wrapped(x):
    unannotated(pypto.from_torch(x), pypto.from_torch(out := torch.empty_like(x)))
    return out


def returning(x):
    return added(added(x, x), x + 1) * added(x, x)


MODELS = [tripled, in_place, into_a_view, overlapping, through_detach, from_a_clone, into_a_clone, wrapped, returning]


def example():
    return torch.zeros(4)


def for_one_sample(model):
    return lambda x: torch.vmap(model)(x[None])[0]


TRACERS = {
    "jit.trace": lambda model: torch.jit.trace(model, example(), check_trace=False),
    "make_fx": lambda model: make_fx(model)(example()),
    "make_fx, fake": lambda model: make_fx(model, tracing_mode="fake")(example()),
    "make_fx, symbolic": lambda model: make_fx(model, tracing_mode="symbolic")(example()),
    "make_fx, pre-dispatch": lambda model: make_fx(model, pre_dispatch=True)(example()),
    "functionalize": functionalize,
    "make_fx of functionalize": lambda model: make_fx(functionalize(model))(example()),
    "functionalize of make_fx": lambda model: functionalize(make_fx(model)(example())),
    "vmap": for_one_sample,
    "make_fx of vmap": lambda model: make_fx(for_one_sample(model))(example()),
    "vmap of functionalize": lambda model: for_one_sample(functionalize(model)),
}


def outcome(model, size=4):
    x = torch.arange(1.0, size + 1)
    return model(x).tolist(), x.tolist()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_model_gives_what_it_gives_eagerly(tracer, model):
    expected, traced = outcome(model), TRACERS[tracer](model)
    assert [outcome(traced) for _ in range(3)] == [expected] * 3  # TorchScript optimises on a later run


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_compiler_keeps_what_shares_memory_and_what_does_not(fresh_compiler, mode):
    def model(x):
        return torch.cat([each(x) for each in (overlapping, through_detach, into_a_clone, from_a_clone)])

    with mode():
        assert outcome(torch.compile(model, fullgraph=True, backend="aot_eager")) == outcome(model)


@pytest.mark.parametrize("compiler", [INDUCTOR])
def test_a_clone_that_inductor_drops_still_parts_two_arguments(fresh_compiler, compiler):
    def model(x):  # with no operator that Inductor would call a C++ compiler for
        mirror(y := added(x, x), target := y.clone())
        mirror(x.clone(), x)
        return target

    assert outcome(torch.compile(model, fullgraph=True, backend=compiler)) == outcome(model)


@pytest.mark.parametrize("compiler", [INDUCTOR])
def test_a_compiler_computes_a_lazy_input(fresh_compiler, compiler):
    assert torch.compile(tripled, fullgraph=True, backend=compiler)(torch.tensor([1j]).conj().imag).item() == -3


@pypto.jit
def step_and_read(x: Tensor, bits: Tensor, out: Tensor):
    x[:] = x + 1.0
    out[:] = bits + 0


@pytest.mark.parametrize("compiler", ["aot_eager", INDUCTOR])
def test_a_compiler_keeps_views_of_two_dtypes_in_one_memory(fresh_compiler, compiler):
    def model(x):
        y = x + 1  # which nothing else reads, so Inductor would compute it again for each mention
        step_and_read(y[:2], y.view(torch.uint8)[1:8], out := torch.empty(7, dtype=torch.uint8))
        return out

    assert outcome(torch.compile(model, fullgraph=True, backend=compiler)) == outcome(model)


def test_a_compiler_refuses_an_overlap_that_no_one_base_holds(fresh_compiler):
    def model(x):
        memory = x.view(torch.uint8)
        step_and_read(memory[:8].view(torch.float32), memory[4:12].view(torch.int32), torch.empty(2, dtype=torch.int32))

    with pytest.raises(Exception, match=r"(?s)FeError.*`bits` of `step_and_read` shares memory.*test_tracers\.py"):
        torch.compile(model, fullgraph=True, backend="aot_eager")(example())


@pytest.mark.parametrize("tracer", ["jit.trace", "make_fx"])
def test_a_graph_honours_an_overlap_that_tracing_did_not_see(tracer):
    def model(source, target):
        mirror(source, target)
        return target + 0

    examples = example(), example()
    traced = torch.jit.trace(model, examples) if tracer == "jit.trace" else make_fx(model)(*examples)
    assert outcome(lambda x: traced(x, x)) == outcome(lambda x: model(x, x))


def test_a_traced_size_can_be_a_constant():
    def model(x):
        return scaled(x.view(2, 2), x.shape[0])

    with pytest.warns(torch.jit.TracerWarning):
        assert outcome(TRACERS["jit.trace"](model)) == outcome(model)
    assert outcome(TRACERS["make_fx, symbolic"](model)) == outcome(model)


@pytest.mark.parametrize("model", [tripled, returning])
def test_a_jit_trace_serves_other_sizes_and_can_be_saved(model):
    torch.jit.save(TRACERS["jit.trace"](model), file := io.BytesIO())
    assert outcome(torch.jit.load(io.BytesIO(file.getvalue())), 2) == outcome(model, 2)


@pytest.mark.parametrize("model", [tripled, in_place, returning, wrapped])
@pytest.mark.parametrize("axis", [0, 1])
def test_vmap_maps_any_axis(model, axis):
    x = torch.arange(16.0).view(4, 4)
    results, arguments = zip(
        *((model(sample := each.contiguous()), sample) for each in x.clone().unbind(axis)), strict=True
    )
    assert torch.equal(torch.vmap(model, in_dims=axis)(x), torch.stack(results))
    assert torch.equal(x, torch.stack(arguments, axis))


def test_nested_vmaps_may_map_different_arguments():
    x, y = torch.arange(8.0).view(2, 4), torch.arange(12.0).view(4, 3) * 10
    mapped = torch.vmap(torch.vmap(added, in_dims=(None, 1)), in_dims=(0, None))
    assert torch.equal(mapped(x, y), x[:, None] + y.T)


def test_vmap_needs_no_mapped_argument_and_no_sample():
    assert torch.vmap(lambda x: x + tripled(torch.ones(4)))(torch.ones(2, 4)).unique().item() == 4
    assert torch.vmap(tripled)(torch.ones(0, 4)).shape == (0, 4)


def test_vmap_refuses_one_output_for_all_samples():
    for out, axis in [(example(), None), (example().expand(2, 4), 0)]:
        with pytest.raises(FeError, match=r"(?s)`out` of `triple` is written under vmap.*test_tracers\.py"):
            torch.vmap(lambda x, out: triple(x, out) or x, in_dims=(0, axis))(torch.ones(2, 4), out)


def test_functionalize_refuses_an_overlap_that_it_has_lost():
    without_views = {"remove": "mutations_and_views"}
    assert outcome(functionalize(into_a_view, **without_views)) == outcome(into_a_view)
    with pytest.raises(FeError, match="shares memory"):
        functionalize(overlapping, **without_views)(example())


def test_calls_that_join_no_graph_leave_nothing_behind():
    class Settings:
        factor = 5.0

    @pypto.jit
    def times(x: Tensor, settings) -> Tensor:
        traces.append(None)
        return x * settings.factor

    traces, settings, known = [], Settings(), len(sites._sites)
    for _ in range(2):
        assert torch.vmap(lambda x: times(x, settings))(torch.ones(2, 1)).tolist() == [[5], [5]]
        with FlopCounterMode(display=False):
            assert times(torch.ones(1), settings).item() == 5
    assert (len(traces), len(sites._sites)) == (1, known)


def scaling(factor):
    @pypto.jit
    def times(x: Tensor) -> Tensor:
        return x * factor

    return times


def test_the_oldest_graphs_let_go_of_their_kernels_and_still_run(monkeypatch):
    monkeypatch.setattr(sites, "MAX_NAMES", 2)
    monkeypatch.setattr(sites, "_names", {})
    kernels = [scaling(float(factor)) for factor in range(4)]
    graphs = [make_fx(lambda x: kernel(x))(torch.ones(1)) for kernel in kernels]  # noqa: B023
    kernels = [weakref.ref(kernel) for kernel in kernels]
    gc.collect()
    assert [kernel() is not None for kernel in kernels] == [False, False, True, True]
    assert [graph(torch.ones(1)).item() for graph in graphs] == [0, 1, 2, 3]


def test_torch_compile_keeps_no_kernel_alive(fresh_compiler):
    compiled = torch.compile(lambda kernel, x: kernel(x), fullgraph=True, backend="aot_eager")
    for factor in (2.0, 3.0):
        kernel = scaling(factor)
        for _ in range(2):
            assert compiled(kernel, torch.ones(1)).item() == factor
            gc.collect()
        kernel = weakref.ref(kernel)
    torch.compiler.reset()
    gc.collect()
    assert kernel() is None


@pytest.mark.parametrize("tracer", ["jit.trace", "make_fx", "functionalize", "vmap"])
def test_the_builder_is_refused(tracer):
    with pytest.raises(FeError, match=r"Write it with pypto\.frontend\.jit"):
        TRACERS[tracer](lambda x: by_builder(x, x) or x)(example())


def test_a_compiled_call_honours_an_overlap_that_comes_later(fresh_compiler):
    compiled = torch.compile(lambda a, b: mirror(a, b), fullgraph=True, backend="aot_eager")
    for start in (4, 2, 1, 4):
        ours, expected = torch.arange(8.0), torch.arange(8.0)
        compiled(ours[:4], ours[start : start + 4])
        mirror(expected[:4], expected[start : start + 4])
        assert torch.equal(ours, expected)
    with pytest.raises(Exception, match=r"FeError.*overlap and are no views of one tensor"):
        compiled(torch.from_numpy(ours.numpy()[:4]), ours[3:7])
