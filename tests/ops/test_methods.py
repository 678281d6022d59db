import inspect
import itertools
import operator

import numpy as np
import pytest
import torch
from ops.checking import check, noise, run, sample

import pypto
from pypto.error import FeError
from pypto.language import ops
from pypto.language.methods.own import OWN_METHODS
from pypto.language.methods.table import METHODS

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
IN_PLACE = [operator.iadd, operator.isub, operator.imul, operator.itruediv]

# These differ from their functions, or have none.
IRREGULAR = {"argmax", "argmin", "topk", "var", "permute", "pad", "fill_", "triu_", "tril_", "where"}
IRREGULAR |= {"view", "assemble", "reshape", "item", "tolist"}
REGULAR = [name for name in OWN_METHODS if not name.startswith("_") and name not in IRREGULAR]


def test_operators_on_two_tensors(backend):
    cases = {f.__name__: (f, f) for f in [*ARITHMETIC, *COMPARISONS, operator.mod]}
    cases |= {f.__name__: (f, plain) for f, plain in zip(IN_PLACE, ARITHMETIC, strict=True)}
    cases["floordiv"] = (operator.floordiv, lambda a, b: (a / b).floor())
    cases["pow"] = (operator.pow, lambda a, b: (a.double() ** b.double()).float(), 2)
    cases["neg"] = (lambda a, b: -a, lambda a, b: -a)
    cases["pos"] = (lambda a, b: +a, lambda a, b: a)
    check(cases, noise((3, 9)), noise((9,), seed=1))


@pytest.mark.parametrize(
    "scalar", [2, 2.0, np.float32(2), np.int64(2), pypto.SymbolicScalar(2), pypto.Element(pypto.DT_FP32, 2)], ids=repr
)
def test_a_scalar_on_either_side(backend, scalar):
    cases = {}
    for f in [*ARITHMETIC, operator.lt, operator.eq]:
        cases[f"t {f.__name__} s"] = (lambda t, f=f: f(t, scalar), lambda t, f=f: f(t, 2))
        cases[f"s {f.__name__} t"] = (lambda t, f=f: f(scalar, t), lambda t, f=f: f(torch.tensor(2.0), t))
    cases["s sub t"] = (lambda t: scalar - t, lambda t: -(t - 2))
    check(cases, torch.arange(-4.0, 5))


def test_division_of_integers_gives_floats(backend):
    cases = {
        "floor": (lambda t: t // 4, lambda t: (t / 4).floor()),
        "reflected": (lambda t: 3 / t, lambda t: torch.tensor(3.0) / t),
    }
    check(cases, sample((17,), torch.int32))


@pytest.mark.parametrize(
    ("dtype", "result"), [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.int8, torch.int32)], ids=str
)
def test_matrix_products(backend, dtype, result):
    def reference(a, b):
        return (a.double() @ b.double()).to(result)

    cases = {
        "@": (operator.matmul, reference),
        "method": (lambda a, b: a.matmul(b.transpose(0, 1), (a @ b).dtype, b_trans=True), reference),
    }
    check(cases, sample((3, 9), dtype), sample((9, 5), dtype, 1))


def changed(method):
    def compute(x):
        target = x.clone()
        assert method(target) is target
        return target

    return compute


def assembled(x):
    target = pypto.zeros(5, 9)
    target.assemble(x, [1, 0])
    return target


def test_irregular_methods(backend):
    cases = {
        "argmax": (lambda x: x.argmax(0, keepdim=True), lambda x: x.argmax(0, keepdim=True).int()),
        "argmin": (lambda x: x.argmin(dim=1), lambda x: x.argmin(1).int()),
        "topk": (lambda x: x.topk(2, 0, largest=False)[0], lambda x: x.topk(2, 0, largest=False)[0]),
        "var": (lambda x: x.var(0, correction=0, keepdim=True), lambda x: x.var(0, correction=0, keepdim=True)),
        "permute": (lambda x: x.permute(perm=[1, 0]), lambda x: x.T),
        "pad": (lambda x: x.pad(pad=[0, 2], value=1), lambda x: torch.nn.functional.pad(x, [0, 2], value=1)),
        "where": (lambda x: x.where(x > 0, 7.0), lambda x: x.where(x > 0, 7.0)),
        "fill_": (changed(lambda x: x.fill_(3)), lambda x: torch.full_like(x, 3)),
        "triu_": (changed(lambda x: x.triu_(1)), lambda x: x.triu(1)),
        "tril_": (changed(lambda x: x.tril_()), torch.tril),
        "view": (lambda x: x.view([2, 4], [1, 3], valid_shape=[2, 4]), lambda x: x[1:3, 3:7]),
        "assemble": (assembled, lambda x: torch.cat([torch.zeros(1, 9), x])),
        "reshape": (lambda x: x.reshape([-1, 6]), lambda x: x.reshape(-1, 6)),
        "reshape in place": (lambda x: x.reshape([36], valid_shape=[5], inplace=True), torch.flatten),
    }
    check(cases, sample((4, 9)))


@pytest.mark.parametrize("name", REGULAR)
def test_a_method_is_its_function(name):
    function, method = inspect.signature(getattr(pypto, name)), inspect.signature(getattr(pypto.Tensor, name))
    _, *rest = function.parameters.values()
    assert [(p.name, p.kind, p.default) for p in list(method.parameters.values())[1:]] == [
        (p.name, p.kind, p.default) for p in rest
    ]
    assert inspect.unwrap(OWN_METHODS[name].operation) is inspect.unwrap(getattr(ops, name))
    assert getattr(pypto.Tensor, name).__doc__ == getattr(pypto, name).__doc__


def test_every_method_has_a_docstring():
    assert [name for name in METHODS if not getattr(pypto.Tensor, name).__doc__] == []


def test_a_method_is_pyptos_for_just_the_dtypes_that_its_operation_takes():
    def is_taken(operation, *arguments):
        try:
            operation(*arguments)
        except FeError:
            return False
        return True

    dtypes = [pypto.DT_FP32, pypto.DT_BF16, pypto.DT_INT32, pypto.DT_INT8, pypto.DT_BOOL, pypto.DT_FP8E4M3]
    tensors = [pypto.zeros(2, 2, dtype=each) for each in dtypes]
    second = {(): [()], ("dim",): [(0,)], ("other",): [(each,) for each in tensors]}
    for name, (operation, accepts, *_) in OWN_METHODS.items():
        _, *rest = inspect.signature(operation).parameters.values()
        if METHODS[name].spelling and name not in ("var", "fill_", "__neg__", "__matmul__"):
            cases = second.get(tuple(each.name for each in rest if each.default is each.empty), [])
            for x, more in itertools.product(tensors, cases):
                assert accepts(x, *more) == is_taken(operation, x, *more), (name, x, more)


def test_an_error_inside_an_operation_is_not_a_reason_to_try_torchs_form(monkeypatch):
    def fail(*_):
        raise TypeError("from inside")

    monkeypatch.setattr(ops.reduction, "_countable", fail)
    monkeypatch.setattr(METHODS["cumsum"], "spelling", METHODS["cumsum"].spelling.computed_by(lambda input, dim: input))
    with pytest.raises(FeError, match="from inside"):
        run(lambda x: x.cumsum(0), torch.ones(2))


def test_a_tensor_is_hashable_and_unequal_to_other_things():
    a, b = pypto.Tensor(), pypto.Tensor()
    assert {a: 1, b: 2}[b] == 2
    assert a not in (None, "a")
    assert operator.ne(a, None) is True
