"""Lists, tuples, dictionaries and objects of tensors as arguments and results, and `return` anywhere."""

import collections
import dataclasses
from typing import Any, NamedTuple

import pytest
import torch
from torch.testing import assert_close

import pypto
from pypto import DT_FP32, DYNAMIC, Tensor
from pypto.error import PyptoGeneralError
from pypto.frontend.decorators import JitKernel

pytestmark = pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")

X = torch.arange(4.0)


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    power: int = 1


@dataclasses.dataclass(frozen=True)
class State:
    value: torch.Tensor
    more: Any = None


@pypto.jit
def network(layers: list[Layer], x: Tensor, extras: dict, state: State | None = None) -> dict[str, Any]:
    steps = []
    for layer in layers:
        steps.append(x := (x * layer.weight) ** layer.power + (0 if layer.bias is None else layer.bias))
    x = x + extras["shifts"][1] + (state.value if state else 0)
    return {"steps": steps, "state": State(x, (x.max(0), "text", None)), "layer": Layer(x, None, len(layers))}


def calls():
    yield [Layer(X, X + 1), Layer(-X, None, 2)], X, {"shifts": (3, X * 2)}, State(X)
    yield [Layer(X, X + 1), Layer(-X, None, 3)], X, {"shifts": (3, X * 2)}, State(X)
    yield [Layer(X, X + 1), Layer(-X, X, 2)], X, {"shifts": (3, X * 2)}, State(X)
    yield [Layer(X, X + 1)], X, collections.UserDict(shifts=[X, X * 5], other=X), None
    yield [], X, collections.OrderedDict(shifts=(X, 7)), State(-X, [X])


def test_trees_go_in_and_come_out(monkeypatch):
    for _ in range(2):
        for layers, x, extras, state in calls():
            got, wanted = network(layers, x, extras, state=state), network.__wrapped__(layers, x, extras, state)
            assert [*got] == [*wanted]
            assert_close([got["steps"], got["state"].value], [wanted["steps"], wanted["state"].value])
            assert (got["layer"][1:], got["state"].more[1:]) == (wanted["layer"][1:], ("text", None))
            assert got["state"].more[0].indices == wanted["state"].more[0].indices
            assert got["layer"].weight is got["state"].value
        monkeypatch.setattr(JitKernel, "_check_and_launch", None)


def test_an_annotation_holds_for_each_item():
    @pypto.jit
    def count(parts: dict[str, list[Tensor[[DYNAMIC], DT_FP32]]], out: list[Tensor]):
        out[0][0] = sum(each.shape[0] for each in parts["a"])

    out = torch.zeros(1, dtype=torch.int32)
    for length in (2, 3):
        count({"a": [X, X[:length]]}, [out])
        assert out.item() == 4 + length
    assert sum(len(each._cache) for each in count._variants.values()) == 1
    with pytest.raises(PyptoGeneralError, match=r"dtype DT_FP32 of `parts\.a\.1`"):
        count({"a": [X, X.long()]}, [out])
    assert "a list, a tuple or a dictionary" in str(count.check({"a": [X]}, [out], target="DAV_3510"))


def test_any_number_of_tensors():
    @pypto.jit
    def scaled(*parts: Tensor, **factors: Tensor) -> list[Tensor]:
        return [each * factors["by"] for each in parts]

    for parts in ([], [X], [X, -X]) * 2:
        assert_close(scaled(*parts, by=X), [each * X for each in parts])


def test_one_tensor_or_several():
    @pypto.jit
    def total(x: Tensor | list[Tensor]) -> Tensor:
        return sum(x) if isinstance(x, list) else x * 1

    assert_close([total(X), total([X, X])], [X, X * 2])


def test_gradients_reach_a_list_and_leave_by_a_dictionary():
    @pypto.differentiable
    @pypto.jit
    def products(factors: list[Tensor]) -> dict[str, Tensor]:
        return {"all": factors[0] * factors[1], "first": factors[0] * 3}

    for _ in range(2):
        a, b = X.clone().requires_grad_(), (X + 1).requires_grad_()
        sum(products([a, b]).values()).sum().backward()
        assert_close([a.grad, b.grad], [X + 4, X])


def test_a_change_to_a_container_is_refused():
    @pypto.jit
    def double(cache: dict[str, Tensor]):
        cache["a"] = cache["a"] * 2

    with pytest.raises(PyptoGeneralError, match=r"changes `cache\['a'\]`.*return the new ones"):
        double({"a": X})


def first_above(x: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
    if limit[0] < 0:
        return x * 0, limit
    for i in pypto.loop(4):
        for j in pypto.loop(2):
            if x[i] + j > limit[0]:
                return x + i, limit + j
    return -x, limit * 2


def named(x: Tensor, limit: Tensor) -> Tensor([4], DT_FP32):
    y[:] = x + 1  # noqa: F821
    if limit[0] > 2:
        return x * 5
    y[0:1] = limit  # noqa: F821
    return y  # noqa: F821


def in_both_arms(x: Tensor, limit: Tensor) -> dict[str, Tensor]:
    if limit[0] > 2:
        return {"y": x * 2}
    return {"y": x}


@pytest.mark.parametrize("limit", [-1.0, 1.5, 9.0])
def test_return_anywhere(limit, backend):
    given = torch.tensor([limit])
    wanted = {-1.0: (X * 0, given), 1.5: (X + 1, given + 1), 9.0: (-X, given * 2)}[limit]
    assert_close(pypto.jit(first_above)(X, given), wanted)
    assert_close(pypto.jit(named)(X, given), X * 5 if limit > 2 else torch.cat([given, X[1:] + 1]))
    assert_close(pypto.jit(in_both_arms)(X, given), {"y": X * 2 if limit > 2 else X})


def test_a_bare_return_skips_the_rest():
    @pypto.jit
    def fill(count: Tensor, out: Tensor):
        if count[0] == 0:
            return
        for i in pypto.loop(4):
            if i == count[0]:
                return
            out[i] = 1.0
        out[0] = 5.0

    for count, wanted in ((0, [0, 0, 0, 0]), (2, [1, 1, 0, 0]), (7, [5, 1, 1, 1])):
        fill(torch.tensor([count]), out := torch.zeros(4))
        assert out.tolist() == wanted
    assert "`return` before" in str(fill.check(torch.tensor([1]), out, target="DAV_3510"))


def test_paths_must_return_alike():
    @pypto.jit
    def sometimes(x: Tensor) -> Tensor | None:
        if x[0] > 0:
            return x
        return None

    @pypto.jit
    def ragged(x: Tensor) -> Tensor:
        if x[0] > 0:
            return x[:2]
        return x * 2

    assert_close(sometimes(X + 1), X + 1)
    with pytest.raises(PyptoGeneralError, match="None"):
        sometimes(X)
    with pytest.raises(PyptoGeneralError, match="depending on the path taken"):
        ragged(X)
