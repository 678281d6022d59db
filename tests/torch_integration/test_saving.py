"""Kernels in what users save: exported programs, TorchScript files, and pickles."""

import copy
import io
import json
import math
import pickle
import random
from pathlib import Path

import pytest
import torch

import pypto
from pypto import DT_FP32, Tensor
from pypto.error import FeError, PyptoRtError
from pypto.ir import nodes as ir
from pypto.ir import serialisation
from pypto.ir.expr import ONE
from pypto.ir.saved_names import VERSION
from pypto.torch_bridge import saved, sites
from tests.fuzz import programs
from tests.fuzz.generator import Generator
from tests.torch_integration import edits
from tests.torch_integration.edits import with_checksum
from tests.torch_integration.kernels import add_to_first, added, mirror, scaled, triple, tripled

FILES = Path(__file__).parent / "saved"


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, x, **options):
    return torch.export.export(Model(function), (x,), **options)


def text_in(program):
    (text,) = (node.args[-1] for node in program.graph.nodes if node.target is torch.ops.openpto.launch.default)
    return text


@pytest.fixture
def elsewhere(monkeypatch):
    """Gives an exported program as another process finds it."""

    def reloaded(program):
        torch.export.save(program, file := io.BytesIO())
        monkeypatch.setattr(sites, "_sites", {})
        monkeypatch.setattr(sites, "_names", {})
        return torch.export.load(io.BytesIO(file.getvalue())).module()

    return reloaded


def test_a_process_that_has_only_imported_pypto_runs_what_was_saved(run_python, tmp_path):
    def model(x):
        return added(scaled(x, 5.0), x)

    torch.export.save(exported(model, torch.ones(2, 2)), tmp_path / "model.pt2")
    with pytest.warns(DeprecationWarning):
        torch.jit.trace(model, torch.ones(2, 2)).save(str(tmp_path / "model.pt"))
    output = run_python("""
        import torch, pypto

        x = torch.arange(4.0).view(2, 2)
        print(torch.jit.load("model.pt")(x).tolist(), torch.export.load("model.pt2").module()(x).tolist())
    """)
    assert output == "[[0.0, 6.0], [12.0, 18.0]] [[0.0, 6.0], [12.0, 18.0]]"


def test_a_program_saved_in_version_1_still_runs(backend):
    """The file holds `attention` of `saved/models.py`, and is never made again."""
    model = torch.export.load(FILES / "version_1.pt2").module()
    x = torch.linspace(-2, 3, 28).view(7, 4)
    weights = torch.softmax(x, -1)
    torch.testing.assert_close(
        model(x, torch.tensor([3], dtype=torch.int32)), (weights, (weights[:3] @ x[:4]).sum(0, True))
    )


def test_a_node_of_a_compiled_graph_is_refused_without_its_kernel():
    with pytest.raises(PyptoRtError, match=r"torch.compile made this graph.*torch.export"):
        torch.ops.openpto.launch(7, [torch.ones(2)], [torch.ones(2)], [False, True], "")


@pytest.mark.parametrize("form", ["plain", "strict", "decomposed"])
def test_a_saved_kernel_serves_any_size_of_a_dynamic_axis(elsewhere, form):
    def model(x):
        add_to_first(scaled(x), torch.tensor([2], dtype=torch.int32), x)
        return x + 1

    rows = [{0: torch.export.Dim("rows")}]
    program = exported(model, torch.ones(5, 2), dynamic_shapes=rows, strict=form == "strict")
    loaded = elsewhere(program.run_decompositions() if form == "decomposed" else program)
    assert loaded(torch.ones(3, 2)).tolist() == [[4, 4], [4, 4], [2, 2]]


def test_a_saved_kernel_refuses_other_static_sizes_and_dtypes(elsewhere):
    kernel = pypto.jit(plain)

    def model(x):
        for _ in range(2):
            kernel(x, out := torch.empty_like(x))
        return out

    with pytest.warns(pypto.error.PyptoWarning, match="axis 0 of `x`.*DYNAMIC") as told:
        program = exported(model, torch.ones(5), dynamic_shapes=[{0: torch.export.Dim("size")}])
    assert [each.filename for each in told if each.category is pypto.error.PyptoWarning] == [__file__]
    assert program.module()(torch.ones(2)).tolist() == [3, 3]  # this process can still compile it
    loaded = elsewhere(program)
    with pytest.raises(FeError, match=r"saved for `x` of torch.float32 \[5\], and got the shape \[2\]"):
        loaded(torch.ones(2))
    with pytest.raises(FeError, match=r"and got torch\.int32"):
        loaded(torch.ones(5, dtype=torch.int32))


def test_an_exported_program_keeps_the_constants_that_it_was_given():
    factor = 2.0

    @pypto.jit
    def times(x: Tensor) -> Tensor:
        return x * factor

    first = exported(times, torch.ones(1))
    factor = 3.0
    second = exported(times, torch.ones(1))
    assert [each.module()(torch.ones(1)).item() for each in (first, second)] == [2, 3]


def test_a_loaded_program_can_be_compiled_and_mapped(elsewhere, fresh_compiler):
    def model(x):
        mirror(y := x + 1, y)
        return y

    loaded, x = elsewhere(exported(model, torch.ones(4))), torch.arange(4.0)
    assert torch.compile(loaded, fullgraph=True, backend="aot_eager")(x).tolist() == [4, 3, 3, 4]
    assert torch.vmap(loaded)(x[None]).tolist() == [[4, 3, 3, 4]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", ["exported", "traced", "traced elsewhere"])
def test_a_saved_result_can_be_mapped_and_differentiated(elsewhere, monkeypatch, form):
    def model(x):
        return kernel(torch.ones(2), x) * x

    kernel, x = pypto.differentiable(added), torch.arange(4.0).view(2, 2)
    loaded = elsewhere(exported(model, x[0])) if form == "exported" else torch.jit.trace(model, x[0])
    if form == "traced elsewhere":
        monkeypatch.setattr(sites, "_sites", {})
    assert torch.vmap(torch.func.grad(lambda row: loaded(row).sum()))(x).tolist() == [[1, 3], [5, 7]]


@pytest.mark.filterwarnings("ignore::pypto.error.PyptoWarning")
@pytest.mark.parametrize("seed", range(12))
def test_a_random_kernel_means_the_same_when_loaded(monkeypatch, seed):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    generator = Generator(random.Random(seed))
    expected, actual = (programs.arguments(generator.parameters, seed) for _ in range(2))
    programs.kernel_of(generator, seed)(*expected)
    saved.load(saved.text_of(pypto.get_last_function().kernel.program, [x.dtype for x in actual])).call(actual)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


DAMAGE = {
    "later": (
        lambda text: text.replace(f"openpto {VERSION}", "openpto 99"),
        f"version 99, and this release reads 1 to {VERSION}",
    ),
    "foreign": (lambda text: "kernel", "does not begin with a format version"),
    "cut short": (lambda text: text[:-10], "checksum"),
    "changed": (lambda text: text.replace('"mul"', '"add"'), "checksum"),
    "no JSON": (lambda text: with_checksum("{"), "no program that this release can read"),
    "unknown node": (lambda text: with_checksum(text.split(" ", 3)[3].replace("Fill", "Flood")), "Flood"),
    "invalid": (lambda text: with_checksum(text.split(" ", 3)[3].replace('"mul"', '"exp"')), "invalid IR"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_text_that_cannot_be_trusted_is_refused(kind):
    damage, cause = DAMAGE[kind]
    text = damage(text_in(exported(tripled, torch.ones(2))))
    with pytest.raises(PyptoRtError, match=cause):
        torch.ops.openpto.launch(0, [torch.ones(2)], [torch.ones(2)], [False, True], text)


@pytest.fixture(scope="module")
def mixture():
    return edits.original()


def first(content, kind):
    return next(entry for entry in content["entries"] if entry["is"] == kind)


def wrapped(content, count, entry_around):
    """Puts `count` entries before the program, each made from a mention of the one before. Gives the last."""
    entries, inner = content["entries"], None
    for _ in range(count):
        entries.insert(-1, entry_around(inner))
        inner = {"entry": len(entries) - 2}
    return inner


def branches(content, count, is_shared):
    def around(inner):
        block = {"list": [inner] if inner else []}
        return {"is": "If", "condition": {"const": 1}, "then": block, "otherwise": block if is_shared else {"list": []}}

    content["entries"][-1]["body"]["list"].append(wrapped(content, count, around))


def doubling_expression(content):
    size = {"entry": content["entries"].index(first(content, "Sum"))}
    wrapped(content, 60, lambda inner: {"is": "Op", "kind": "div", "args": [inner or size] * 2})


def endless_loop(content):
    var = wrapped(content, 1, lambda _: {"is": "Var", "name": "i", "least": {"const": 0}, "most": {"const": 2**62}})
    loop = {"is": "Loop", "var": var, "trips": {"const": 2**62}, "body": {"list": []}}
    content["entries"][-1]["body"]["list"].append(wrapped(content, 1, lambda _: loop))


def narrow_counter(content):
    content["entries"][first(content, "Loop")["var"]["entry"]]["most"] = {"const": 0}


EDITS = {
    "stands in one place": lambda content: branches(content, 60, is_shared=True),
    "are nested": lambda content: branches(content, 5000, is_shared=False),
    "expression is too large": doubling_expression,
    "a loop can end": endless_loop,
    "a counter has the range": narrow_counter,
    "may have any size": lambda content: first(content, "Var").update(most={"const": 2}),
    "`shape` of a Fill has the wrong type": lambda content: first(content, "Fill").update(shape=["2", 4]),
    "`body` of a Loop has the wrong type": lambda content: first(content, "Loop").update(body={"list": [1]}),
    "no field or kind 'Tile'": lambda content: first(content, "Fill").update({"is": "Tile"}),
    "no entry -1": lambda content: first(content, "Load").update(ref={"entry": -1}),
    "no entry 0": lambda content: content["entries"][0].update(least={"entry": 0}),
    "a size that memory can have": lambda content: first(content, "Fill").update(shape=[2**40, 4]),
    "lie within the shape": lambda content: first(content, "Fill").update(valid=[{"const": 3}, {"const": 4}]),
    "it has the axis": lambda content: first(content, "Reduce").update(axis=-1),
    "is FP32, and its argument torch.uint8": lambda content: content["arguments"].__setitem__(0, "torch.uint8"),
    "an axis that no argument has": lambda content: content.update(named_axes={"n": [[0, 2]]}),
}


@pytest.mark.parametrize("fault", EDITS)
def test_edited_text_is_refused(mixture, fault):
    EDITS[fault](content := copy.deepcopy(mixture))
    with pytest.raises(PyptoRtError, match=fault):
        saved.load(with_checksum(json.dumps(content)))


def test_random_edits_run_or_are_refused(mixture, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    outcomes = [edits.outcome(edits.edited(mixture, seed)) for seed in range(120)]
    assert sum(isinstance(each, PyptoRtError) for each in outcomes) > 60 and None in outcomes
    assert not [each for each in outcomes if "cannot be" in str(each)], "what passes validation can be run"


def test_a_loaded_program_checks_its_named_axes(elsewhere):
    n = pypto.frontend.dynamic("n")

    @pypto.jit
    def first_of(a: Tensor([n]), b: Tensor([n])) -> Tensor([n], DT_FP32):
        return a

    with pytest.warns(DeprecationWarning):
        traced = torch.jit.trace(lambda a, b: first_of(a, b), (torch.ones(2), torch.ones(2)))
    elsewhere(exported(tripled, torch.ones(2)))  # which forgets the kernels of this process
    assert traced(torch.ones(3), torch.zeros(3)).tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match=r"SizeError.*`n` must have one size, and have \[3, 5\]"):
        traced(torch.ones(3), torch.ones(5))


def test_a_result_that_an_earlier_release_left_partly_unwritten_has_zeros(backend):
    result = ir.Buffer("result", DT_FP32, (ONE * 3,), is_external=True)
    one = ir.Fill(DT_FP32, (1,), (ONE,), 1.0)
    text = saved.text_of(ir.Program("part", [result], [one, ir.Store(result.ref, (ONE,), one)]), [])
    assert saved.load(text).call([torch.full([3], 7.0)]).tolist() == [0, 1, 0]


@pytest.mark.parametrize("value", [-0.0, math.inf, -math.nan, 5e-324, 2**64 - 1, True])
def test_a_number_keeps_its_bits(value):
    program = ir.Program("fill", [], [ir.Fill(DT_FP32, (1,), (ONE,), value)])
    (fill,) = serialisation.decode(json.loads(json.dumps(serialisation.encode(program), allow_nan=False))).body
    assert pickle.dumps(fill.value) == pickle.dumps(value)


def plain(x: Tensor, out: Tensor):
    out[:] = x * 3.0


under_another_name = pypto.jit(plain)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda kernel: pickle.loads(pickle.dumps(kernel))])
def test_a_kernel_is_copied_as_a_function_is(clone):
    tripled(torch.ones(2))
    assert clone(triple) is triple
    clone(under_another_name)(torch.ones(2), out := torch.ones(2))
    assert out.tolist() == [3, 3]


def test_pickles_name_the_classes_that_they_named_in_the_first_release():
    assert b"pypto.frontend.decorators\nJitKernel" in pickle.dumps(under_another_name, 0)
    assert b"pypto.frontend.differentiable\nDifferentiableKernel" in pickle.dumps(
        pypto.differentiable(under_another_name), 0
    )


def test_a_module_that_holds_a_kernel_is_saved_and_copied():
    @pypto.jit
    def local(x: Tensor) -> Tensor:
        return -x

    assert copy.deepcopy(Model(local)).function is local
    with pytest.raises((AttributeError, pickle.PicklingError), match="local"):
        pickle.dumps(local)
    torch.save(Model(triple), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False).function is triple
