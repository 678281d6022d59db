import operator

import numpy as np
import pytest
import torch

import pypto
from pypto import SymbolicScalar as S
from pypto.error import FeError
from tests.language.support import FP32, INT32, Rows, blank, ints, kernel, ramp, run, same

# Each with its value at (-7, 2) and at (0, 3).
BINARY = [
    (operator.add, -5, 3),
    (operator.sub, -9, -3),
    (operator.mul, -14, 0),
    (operator.floordiv, -3, 0),
    (operator.truediv, -3, 0),
    (operator.mod, -1, 0),
    (operator.eq, 0, 0),
    (operator.ne, 1, 1),
    (operator.lt, 1, 1),
    (operator.le, 1, 1),
    (operator.gt, 0, 0),
    (operator.ge, 0, 0),
    (operator.and_, 1, 0),
    (operator.or_, 1, 1),
    (pypto.min, -7, 0),
    (pypto.max, 2, 3),
    (pypto.ceildiv, -3, 0),
    (lambda a, b: S.tenary(a, b, -a + 9), 2, 9),
    (lambda a, b: ~S(a) - -S(b), 2, 4),
]


@pytest.mark.parametrize(("operation", "expected", "at_zero"), BINARY)
def test_concrete_operands_fold(operation, expected, at_zero):
    assert operation(S(0), S(3)).concrete() == at_zero
    for a, b in [(S(-7), S(2)), (S(-7), 2), (-7, S(2)), (np.int64(-7), S(2))]:
        result = operation(a, b)
        assert isinstance(result, S) and result.is_concrete() and result.concrete() == expected


def test_run_time_operands_give_the_same(backend):
    @kernel
    def k(pair, out):
        for row, (operation, *_) in enumerate(BINARY):
            out[row] = operation(pair[0], pair[1])

    for a, b in [(0, 1), (1, 1)]:  # on which Python agrees
        same(run(k, ints(a, b), ints(*[0] * len(BINARY))), [int(row[0](S(a), S(b))) for row in BINARY])


def test_kinds_and_text():
    scalars = [S(5), S("n"), S("n", 5), S("n") + 1]
    kinds = [(s.is_immediate(), s.is_symbol(), s.is_expression(), s.is_concrete()) for s in scalars]
    assert kinds == [(1, 0, 0, 1), (0, 1, 0, 0), (0, 1, 0, 1), (0, 0, 1, 0)]
    assert [str(S(5)), repr(S("n")), f"{S(5):03d}", f"{S('n'):>4}"] == ["5", "n", "005", "n"]
    assert (S("n", 5) + 1).concrete() == 6
    assert (S("n") + 3 - S("n")).simplify().concrete() == 3
    assert S("n").as_variable() is None
    assert isinstance(pypto.min(1, 2), S) and S(1).max(2).concrete() == 2 and S(1).min(2).concrete() == 1
    assert list(range(S(2))) == [0, 1] and not S(0)


def test_check():
    verdicts = [S.check(conds) for conds in ([S(1), S(2) > 1], [S("n") > 0, S(0)], [S("n") > 0])]
    assert verdicts == [pypto.SatStatus.SAT, pypto.SatStatus.UNSAT, pypto.SatStatus.UNKNOWN]


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda n: n + 0.5, TypeError),
        (lambda n: 0.5 * n, TypeError),
        (lambda n: n**2, TypeError),
        (lambda n: n // 0, ValueError),
        (lambda n: n % 0, ValueError),
        (bool, ValueError),
        (int, ValueError),
        (S.concrete, RuntimeError),
        (lambda n: pypto.min(n, 0.5), FeError),
    ],
)
def test_refusals(use, error):
    with pytest.raises(error):
        use(S("n"))


def test_static_extents_are_ints_and_concrete_scalars_serve_as_them(backend):
    @kernel
    def k(x: Rows, out):
        assert isinstance(x.shape[0], S) and x.shape[1] / 2 == 1.5
        width = pypto.min(x.shape[1], 2)
        pypto.set_vec_tile_shapes(width, width)
        for row in range(width):
            out[row:] = pypto.view(x, [1, width], [row, 0]) + pypto.cast(pypto.full([1, 1], x.shape[0], INT32), FP32)

    same(run(k, ramp(4, 3), blank(2, 2)), [[5, 6], [8, 9]])


def test_element():
    assert (pypto.Element(FP32, 2).value, pypto.element(INT32, True).value) == (2.0, 1)
    assert type(pypto.Element(FP32, 2).value) is float and pypto.Element(INT32, 2).dtype is INT32
    with pytest.raises(FeError, match="int or a float"):
        pypto.Element(FP32, torch.ones(1))
    with pytest.raises(AttributeError):
        pypto.Element(FP32, 2).value = 3


def test_a_known_scalar_in_a_kernel_mixes_with_floats(backend):
    @pypto.frontend.jit
    def kernel(out: pypto.Tensor):
        width = pypto.min(out.shape[0], 16)
        out[:] = pypto.ones(4) * (1.0 / width) + width**-0.5 + width * 2.0

    out = torch.zeros(4)
    kernel(out)
    assert out.eq(8.75).all()
