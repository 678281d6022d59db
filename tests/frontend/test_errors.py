import math
import pickle

import pytest

import pypto
from pypto.error import FeError, PyptoGeneralError
from pypto.language import recording
from tests.language.support import blank, ints, kernel, ramp, run, same


@pytest.fixture(autouse=True)
def usable_afterwards(monkeypatch):
    """A failed compilation leaves no open loop, option or program behind."""
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    before = pypto.get_options_tree()
    yield

    @kernel
    def k(x, out):
        for i in pypto.loop(2):
            out[i:] = x

    same(run(k, ramp(1), blank(2)), [1, 1])
    assert pypto.get_options_tree() == before and pypto.get_current_function() is None


def mismatched(x):
    return x + pypto.zeros([3])


def test_an_error_shows_the_users_lines_through_helpers():
    @kernel
    def k(x):
        for i in pypto.loop(2):
            pypto.set_vec_tile_shapes(8)
            if i > 0:
                x[:] = mismatched(x)

    with pytest.raises(FeError, match="do not broadcast") as caught:
        k(ramp(2))
    assert str(caught.value).splitlines()[1:] == [
        f'  File "{__file__}", line {k.__wrapped__.__code__.co_firstlineno + 5}, in k',
        "    x[:] = mismatched(x)",
        f'  File "{__file__}", line {mismatched.__code__.co_firstlineno + 1}, in mismatched',
        "    return x + pypto.zeros([3])",
    ]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def raises(n):
    raise KeyError("mine")


def asserts(n):
    assert n.dim == 2, "mine"


def unknown_name(n):
    print(nowhere)  # noqa: F821


def symbolic_float(n):
    math.lgamma(n[0] * 0.5)


def symbolic_range(n):
    range(n[0])


def symbolic_list_index(n):
    print([1, 2][n[0]])


def tensor_as_condition(n):
    if pypto.concat([n, n]):
        pass


def endless_recursion(n):
    endless_recursion(n)


def deep_nesting(n):
    for _ in pypto.loop(2):
        deep_nesting(n)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (raises, "ErrCode: F00006, KeyError: 'mine'"),
        (asserts, "AssertionError: mine"),
        (unknown_name, "F00004, NameError: name 'nowhere'"),
        (symbolic_float, "known only at run time"),
        (symbolic_range, "an int is needed"),
        (symbolic_list_index, "an int is needed"),
        (tensor_as_condition, "not a condition"),
        (endless_recursion, "RecursionError"),
        (deep_nesting, "nested more than 64 deep"),
    ],
)
def test_what_the_body_raises_leaves_as_fe_error(body, message):
    with pytest.raises(FeError, match=message) as caught:
        kernel(body)(ints(1))
    assert f"in {body.__name__}\n" in str(caught.value)
    assert len(str(caught.value).splitlines()) < 100


def breaks_from_a_finally(n):
    for _ in pypto.loop(2):
        try:
            n[0] = 0
        finally:
            break  # noqa: B012


def test_leaving_a_finally_is_unsupported():
    with pytest.raises(PyptoGeneralError, match=r"SyntaxError.*cannot") as caught:
        kernel(breaks_from_a_finally)(ints(1))
    assert __file__ in str(caught.value)


def test_a_runaway_trace_is_stopped(monkeypatch):
    monkeypatch.setattr(recording, "MAX_NODES", 500)

    @kernel
    def k(x):
        while True:
            x = x + 1.0

    with pytest.raises(FeError, match="grown past 500 operations"):
        k(ramp(1))


def test_values_of_another_kernel_are_refused():
    leaked = []

    @kernel
    def leaks(n):
        leaked.extend([n + 1, n[0]])

    @kernel
    def uses(n, which=0):
        n[0] = (leaked[0][0] if which == 0 else leaked[1]) + 1

    leaks(ints(1))
    for which, message in enumerate(["outside this kernel", "another kernel"]):
        with pytest.raises(FeError, match=message):
            uses(ints(1), which)


def test_an_interrupt_passes_through():
    @kernel
    def k(x):
        for _ in pypto.loop(2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        k(ramp(1))
