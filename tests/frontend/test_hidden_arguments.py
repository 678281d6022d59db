"""A torch tensor that a kernel reaches is an argument of its program, and a module that it calls is followed."""

import copy
import functools
import gc
import pickle
import sys
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import pypto
from pypto import Tensor
from pypto.backends.cpu.codegen import kernels
from pypto.error import GradientError, PyptoGeneralError
from pypto.frontend import variants
from pypto.frontend.decorators import JitKernel
from pypto.language import hidden
from pypto.tracing.guards.guard import Guards
from pypto.tracing.guards.watches import FetchMemo

pytestmark = pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")

X = torch.arange(8.0).reshape(2, 4) / 4 - 1
GLOBAL = torch.arange(4.0)


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    torch.manual_seed(0)
    made, trace = [], variants.trace
    monkeypatch.setattr(variants, "trace", lambda *args: made.append(1) or trace(*args))
    with torch.no_grad():
        yield made


def jitted(function):
    @pypto.jit
    def kernel(x: Tensor) -> Tensor:
        return function(x)

    return kernel


def mlp():
    return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 3), nn.GELU(), nn.Dropout(0.5), nn.Linear(3, 4)).eval()


def test_a_weight_is_read_afresh_however_it_changes(backend, traces, monkeypatch):
    kernel = jitted(model := mlp())
    changes = [
        lambda: model[1].weight.mul_(2),
        lambda: model[1].bias.data.add_(1),
        lambda: setattr(model[4].weight, "data", torch.randn(4, 3)),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(4))),
        lambda: model.load_state_dict(mlp().state_dict(), assign=True),
    ]
    assert_close(kernel(X), model(X))
    monkeypatch.setattr(JitKernel, "_check_and_launch", None)
    for change in changes:
        change()
        assert_close(kernel(X), model(X))
    assert len(traces) == 1


def replace_global(new):
    globals()["GLOBAL"] = new


@pytest.mark.parametrize("route", ["global", "closure", "attribute", "item", "list", "values", "parameters", "default"])
def test_each_route_to_a_tensor_is_taken_again(route, traces):
    weight = torch.randn(4)
    holder, table, items = types.SimpleNamespace(weight=weight), {"a": weight}, [weight]
    parameters = nn.ParameterList([weight])
    replace_global(weight)
    routes = {
        "global": lambda x: x * GLOBAL,
        "closure": lambda x: weight * x,
        "attribute": lambda x: pypto.mul(x, holder.weight),
        "item": lambda x: torch.mul(x, table["a"].exp().log().nan_to_num(0) * 0 + table["a"]),
        "list": lambda x: sum(x * each for each in items),
        "values": lambda x: x * torch.stack([*table.values()]).sum(0),
        "parameters": lambda x: x * next(parameters.parameters()),
        "default": lambda x, scale=weight: x * scale,
    }
    kernel, first = jitted(routes[route]), weight
    assert_close(kernel(X), X * weight)
    weight += 1
    assert_close(kernel(X), X * weight)
    weight = holder.weight = table["a"] = items[0] = torch.randn(4)
    parameters[0] = nn.Parameter(weight)
    replace_global(weight)
    assert_close(kernel(X), X * (first if route == "default" else weight))
    assert len(traces) == 1


def test_a_replaced_weight_is_let_go(backend):
    kernel = jitted(model := nn.Sequential(*mlp(), nn.LayerNorm(4)).eval())
    for _ in range(3):
        kernel(X)
    old, model[1].weight = weakref.ref(model[1].weight), nn.Parameter(torch.randn(3, 4))
    gc.collect()
    assert old() is None


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: setattr(model[1], "bias", None),
        lambda model: setattr(model[0], "eps", 0.5),
        lambda model: model.__setitem__(2, nn.Tanh()),
        lambda model: model.append(nn.Linear(4, 2)),
        lambda model: setattr(model[2], "forward", torch.sigmoid),
        lambda model: setattr(model[1], "weight", nn.Parameter(torch.randn(4, 3).t())),
        lambda model: setattr(model[3], "p", 1.0) or model.train(),
        lambda model: model[1].register_forward_hook(lambda module, args, result: result * module.bias),
        lambda model: model[1].register_forward_pre_hook(lambda _, args: args[0] + 1),
        lambda model: model[1].register_forward_pre_hook(
            lambda _, args, __: ((), {"input": -args[0]}), with_kwargs=True
        ),
        lambda model: parametrizations.weight_norm(model[1]).parametrizations.weight.original0.mul_(3),
        lambda model: parametrize.register_parametrization(model[4], "weight", nn.Softplus()),
        lambda model: parametrizations.spectral_norm(model[1]).eval(),
        lambda model: prune.l1_unstructured(model[1], "weight", 0.5),
    ],
)
def test_a_change_to_a_model_is_seen(change):
    kernel = jitted(model := mlp())
    kernel(X)
    change(model)
    x = X.to(model[0].weight.dtype)
    for _ in range(2):
        assert_close(kernel(x), model(x))
        next(model[1].parameters()).mul_(2)


def test_a_hook_for_all_modules_comes_and_goes():
    kernel, plain = jitted(model := mlp()), model(X)
    kernel(X)
    with nn.modules.module.register_module_forward_hook(lambda _, __, result: result + 1):
        assert_close(kernel(X), model(X))
    assert_close(kernel(X), plain)


def test_a_hook_keeps_the_tensors_of_each_call():
    kernel, named, listed = jitted(model := mlp()), {}, []
    model[1].register_forward_hook(lambda _, args, result: named.update(hidden=result) or listed.append(args[0]))
    for x in (X, X * 2, X.exp()):
        kernel(x)
        assert_close(listed[-1], model[0](x))
        assert_close(named["hidden"], model[1].forward(listed[-1]))
    assert len(listed) == 3


def test_a_hook_with_another_effect_is_refused():
    kernel, calls = jitted(model := mlp()), []
    model[1].register_forward_hook(lambda *_: calls.append(1))
    with pytest.raises(PyptoGeneralError, match="a hook of `Linear` changes `calls`"):
        kernel(X)


def test_tied_weights_are_one_argument_while_they_are_tied():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    kernel = jitted(lambda x: model(x) + sum(each.sum() for each in model.parameters()))
    for is_tied in (True, False, True):
        model[1].weight = model[0].weight if is_tied else nn.Parameter(torch.randn(4, 4))
        assert_close(kernel(X), model(X) + sum(each.sum() for each in model.parameters()))
        assert ("model.1.weight: FP32" in kernel.explain(X)) is not is_tied


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))

    @pypto.jit
    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight.to(x.dtype)


def test_instances_share_their_code_and_a_kernel_inlines_another(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    layers = [Scale() for _ in range(3)]
    layers[0](X)
    with monkeypatch.context() as patched:
        patched.setattr(kernels, "generate", None)
        assert all(torch.equal(layer(X), X * layer.weight) for layer in layers)
    assert_close(pypto.jit(nn.Sequential(*layers))(X), functools.reduce(lambda x, layer: layer(x), layers, X))


class Memory(nn.Module):
    """Keeps state in each of the ways that torch code does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(6, 4))
        self.register_buffer("position", torch.tensor(0))
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("average", torch.zeros(4))
        self.last = None

    def forward(self, x):
        self.cache[int(self.position)] = x[0]
        self.cache[4:6] = x[1]
        self.position.add_(1)
        self.total += x.sum(0)
        self.total.data *= 0.5
        self.average = 0.5 * self.average + x.mean(0)
        result = self.cache.sum(0) + self.total + self.average + (0 if self.last is None else self.last[0])
        self.last = x.exp()
        return result


@pytest.mark.parametrize("make", [Memory, lambda: nn.BatchNorm1d(4), lambda: nn.BatchNorm1d(4, momentum=None)])
def test_a_kernel_updates_a_modules_state(make, traces):
    kernel, twin = jitted(model := make()), copy.deepcopy(model)
    for step in range(4):
        assert_close(kernel(X * step), twin(X * step))
        assert_close(model.state_dict(), twin.state_dict())
    assert len(traces) <= 2


class Recurrent(nn.Module):
    """Replaces a tuple and a list of tensors, and makes a table when it first needs it or a longer one."""

    def __init__(self):
        super().__init__()
        self.pair, self.parts, self.length = (torch.ones(4), torch.ones(4)), [torch.ones(4)], 0
        self.weight = nn.Parameter(torch.randn(4))

    @functools.cached_property
    def first_weight(self):
        return self.weight.exp()

    def forward(self, x):
        if len(x) > self.length:
            self.length = len(x)
            self.register_buffer("table", torch.arange(self.length)[:, None] * self.weight)
        self.pair, self.parts = (self.pair[1] + x[0], self.pair[0]), [each * 2 for each in self.parts]
        return x + self.table[: len(x)] + sum(self.pair) + sum(self.parts) + self.first_weight


def test_state_in_containers_and_lazy_tables(traces):
    kernel, twin = jitted(model := Recurrent()), copy.deepcopy(model)
    kernel.explain(X[:1])
    assert model.length == 0
    for x in 3 * [X[:1]] + 3 * [X]:
        assert_close(kernel(x), twin(x))
        model.weight.mul_(2), twin.weight.mul_(2)
    assert (model.length, len(traces)) == (2, 4)


def test_an_element_that_python_reads_goes_to_run_time_once_it_changes(traces):
    model = types.SimpleNamespace(scale=torch.tensor(2.0), count=torch.tensor([1]))
    kernel = jitted(lambda x: x * model.scale.item() / float(model.scale) ** 2 + int(model.count))
    for _ in range(4):
        assert_close(kernel(X), X / model.scale + model.count)
        model.scale += 1
        model.count += 1
    assert len(traces) == 2
    model.scale = torch.tensor(7.0)
    assert_close(kernel(X), X / 7 + model.count)


def test_a_kernel_of_a_module_is_copied_with_it():
    kernel = pypto.jit(model := mlp())
    copies, wanted = [copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))], model(X)
    model[1].weight.zero_()
    assert_close([each(X) for each in copies], [wanted, wanted])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modules_that_cannot_be_followed_are_refused():
    for module, words in ((nn.LazyLinear(2), "not initialised yet"), (torch.jit.script(mlp()), "TorchScript")):
        with pytest.raises(PyptoGeneralError, match=words):
            jitted(module)(X)


def test_a_kernel_without_arguments_steps_an_optimiser(traces):
    model = nn.Linear(4, 2)

    @pypto.jit
    def step():
        for parameter in model.parameters():
            parameter -= 0.5 * parameter.grad

    for _ in range(3):
        for each in model.parameters():
            each.grad = torch.randn_like(each)
        wanted = [each - 0.5 * each.grad for each in model.parameters()]
        step()
        assert_close([*model.parameters()], wanted)
    assert len(traces) == 1


def test_a_weight_starts_a_loop_and_is_chosen_at_run_time():
    first, a, b = torch.randn(3, 4).unbind()

    def scan(x):
        state = first
        for row in pypto.loop(2):
            state = state * (a if x[row, 0] < 0 else b) + x[row]
        return state

    assert_close(jitted(scan)(X), (first * a + X[0]) * b + X[1])


def test_a_kernel_without_source_calls_a_module(traces):
    names = {"model": mlp(), "Tensor": Tensor, "scale": torch.randn(4)}
    exec("def kernel(x: Tensor) -> Tensor: return model(x) * scale.exp()", names)
    kernel, model = pypto.jit(names["kernel"]), names["model"]
    for _ in range(2):
        assert_close(kernel(X), model(X) * names["scale"].exp())
        model[1].weight, names["scale"] = nn.Parameter(torch.randn(3, 4)), torch.randn(4)
    assert len(traces) == 1
    model[1].register_forward_hook(lambda _, __, result: -result)
    assert_close(kernel(X), model(X) * names["scale"].exp())
    with pytest.raises(PyptoGeneralError, match="`kernel` has no source"):
        kernel(X[:, :3])


def test_a_modules_code_has_torchs_meaning_unless_it_names_pypto():
    class Halves(nn.Module):
        def forward(self, ids):
            ids += 1
            return ids[1:100] // 2

    class Tile(nn.Module):
        def forward(self, ids):
            return pypto.sum(ids[2:10], 0) * ids[2:10].shape[0]

    ids = torch.arange(4)
    assert_close([jitted(Halves())(ids), ids], [torch.tensor([1, 1, 2]), torch.arange(1, 5)])
    assert jitted(Tile())(torch.ones(4)).item() == 16


def test_a_modules_kernel_learns_which_axes_are_dynamic(traces):
    kernel = pypto.jit(model := mlp())
    for shape in (1, 3), (2, 5), (4, 4), (1, 3), (7, 1):
        assert_close(kernel(x := torch.randn(*shape, 4)), model(x))
    assert len(traces) == 2


def test_a_module_is_an_argument():
    @pypto.jit
    def run(model: nn.Module, x: Tensor) -> Tensor:
        return model(x)

    for model in (mlp(), mlp(), nn.Linear(4, 1)):
        assert_close(run(model, X), model(X))


def test_weights_get_their_gradients():
    model = nn.Sequential(*mlp(), parametrizations.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 4)).eval()
    model[6].bias, model[0].bias.requires_grad = model[4].bias, False
    wanted = [each for each in model.parameters() if each.requires_grad]
    with torch.enable_grad():
        for kernel in 2 * [pypto.differentiable(pypto.jit(model))]:
            assert_close(*(torch.autograd.grad(each(X).square().sum(), wanted) for each in (kernel, model)))
        with pytest.raises(GradientError, match="plain kernel has no derivative"):
            jitted(model)(X).sum().backward()
        model[1].register_full_backward_hook(lambda *_: None)
        with pytest.raises(GradientError, match="`Linear` has a backward hook"):
            kernel(X)


def test_a_tensor_that_is_made_for_each_launch():
    drawn = []

    def make(device):
        drawn.append(device)
        return torch.full([4], float(len(drawn)))

    kernel = jitted(lambda x: x * hidden.fresh(make, torch.float32, [4]))
    kernel.explain(X), kernel.check(X)
    assert [kernel(X)[0, 0].item() for _ in range(3)] == [-1, -2, -3]


def test_a_check_names_the_weights():
    layer = Scale()
    assert layer.forward.check(X) == []
    assert "a torch tensor that is no argument" in str(layer.forward.check(X, target="DAV_3510"))
    assert "self.weight: FP32[4]" in layer.forward.explain(X)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        return super().__torch_function__(*args, **kwargs)


@pytest.mark.parametrize(
    ("weight", "words"),
    [
        (lambda: torch.ones(4, device="meta"), "`model.weight` has no memory"),
        (lambda: torch.ones(1, 4).to_sparse(), "`model.weight` has the layout"),
        (lambda: torch.ones(4, dtype=torch.complex64), "no dtype for torch.complex64"),
        (lambda: torch.ones(4).as_subclass(Doubling), "changes what torch's functions do"),
        (nn.UninitializedParameter, "not initialised yet"),
    ],
)
def test_a_tensor_that_cannot_be_an_argument_is_refused(weight, words):
    model = types.SimpleNamespace(weight=weight())
    with pytest.raises(PyptoGeneralError, match=rf"(?s){words}.*test_hidden_arguments\.py"):
        jitted(lambda x: x * model.weight)(X)


def test_a_model_still_works_after_a_refusal():
    model = Memory()
    with pytest.raises(PyptoGeneralError):
        jitted(lambda x: model(x) @ x[0, :3])(X)
    assert_close(model(X), Memory()(X))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.weight, "data", torch.randn(4, 4)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(4, 4))),
        lambda layer: layer.weight.t_(),
        lambda layer: layer.bias.set_(layer.weight.untyped_storage(), 3, [4]),
        lambda layer: layer.weight.share_memory_().mul_(2),
        lambda layer: layer.weight.untyped_storage().resize_(1 << 20) and layer.weight.mul_(2),
        lambda layer: torch.utils.swap_tensors(layer.bias, nn.Parameter(torch.randn(4))),
    ],
)
def test_weights_are_not_read_again_until_one_changes(change, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    kernel, remembered, remember = (
        jitted(model := nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))),
        [],
        FetchMemo.remember,
    )
    monkeypatch.setattr(FetchMemo, "remember", lambda *args: remembered.append(remember(*args)))
    for _ in range(4):
        assert_close(kernel(X), model(X))
    assert len(remembered) == 1 or sys.version_info >= (3, 14)
    change(model[2])
    for _ in range(3):
        assert_close(kernel(X), model(X))
    model[0].weight.untyped_storage().resize_(0)
    with pytest.raises(PyptoGeneralError, match="freed or shrunk"):
        kernel(X)


def test_a_watch_tests_each_guard_only_after_a_change(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    model = nn.Sequential(*(mlp() for _ in range(3)))
    kernel, tested, hold = jitted(model), [], Guards.hold
    monkeypatch.setattr(Guards, "hold", lambda self: tested.append(len([*self])) or hold(self))
    for step in range(7):
        model[0].unrelated = step  # whose guards are soon tested one by one
        tested.clear()
        assert_close(kernel(X), model(X))
    assert max(tested) < 10 or sys.version_info >= (3, 14)
    changes = [
        lambda: setattr(model[0][0], "eps", 0.5),
        lambda: model[0].__setitem__(2, nn.Tanh()),
        lambda: setattr(model[1][2], "__class__", nn.Sigmoid),
        lambda: model[2][1].register_forward_hook(lambda _, __, result: result + 1),
        lambda: monkeypatch.setattr(nn.GELU, "forward", lambda self, x: -x),
        lambda: monkeypatch.setattr(nn.Dropout.forward, "__code__", nn.ReLU.forward.__code__),
    ]
    for change in changes:
        change()
        for _ in range(2):
            assert_close(kernel(X), model(X))
