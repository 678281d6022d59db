"""Small dense systems, by elimination in run-time loops. Each step is one update of the whole matrix."""

from __future__ import annotations

import torch
from torch import Tensor

from pypto.error import value_error
from pypto.language.aten.decompositions.common import computed_in, repeated, require, with_gradient_of
from pypto.language.aten.table import decomposition


@decomposition("addbmm")
def addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _row(x: Tensor, i: Tensor) -> Tensor:
    return x.index_select(-2, i)


def _column(x: Tensor, i: Tensor) -> Tensor:
    return x.index_select(-1, i)


def _row_numbers(x: Tensor) -> Tensor:
    return torch.arange(x.shape[-2]).unsqueeze(-1)


def _broadcast(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)


def _require_square(a: Tensor) -> None:
    if a.dim() < 2 or a.shape[-1] != a.shape[-2] or a.dtype not in (torch.float32, torch.float64):
        value_error(f"as in torch, expected square matrices of FP32 or FP64, got {a.dtype} of shape {list(a.shape)}")


@decomposition("linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """Solves by substitution, a row at a time. The other triangle of `a` is not read."""
    _require_square(a)
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    b, numbers = _broadcast(a, b.to(a.dtype))[1], _row_numbers(a)

    def step(turn: Tensor, x: Tensor) -> list[Tensor]:
        i = a.shape[-1] - 1 - turn if upper else turn
        factors = _column(a, i)
        solved = _row(x, i) if unitriangular else _row(x, i) / _row(factors, i)
        is_open = numbers < i if upper else numbers > i
        return [torch.where(is_open, x - factors * solved, torch.where(numbers == i, solved, x))]

    return repeated(a.shape[-1], step, b)[0]


@decomposition("triangular_solve")
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    found = solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return found, _broadcast(a, b)[0].clone()


def _first_true(mask: Tensor) -> Tensor:
    """Returns LAPACK's `info`: the position of the first true element of each row counted from 1, or 0."""
    return torch.where(mask.any(-1), mask.int().argmax(-1) + 1, 0).int()


@decomposition("linalg_cholesky_ex")
def cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    _require_square(a)
    rows, given = _row_numbers(a), a.mT if upper else a

    def step(i: Tensor, x: Tensor) -> list[Tensor]:
        column = torch.where(rows >= i, _column(x, i) / _row(_column(x, i), i).sqrt(), 0)
        return [torch.where(i == rows.T, column, torch.where(i < rows.T, x - column * column.mT, x))]

    # Only one triangle is read, and yet torch's gradient is symmetric.
    (lower,) = repeated(a.shape[-1], step, with_gradient_of(lambda: (a + a.mT) / 2, given.clone()))
    info = _first_true(~(lower.diagonal(0, -2, -1) > 0))
    if check_errors:
        require_solved(info, "linalg.cholesky_ex")
    return lower.mT if upper else lower, info


@decomposition("cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


@decomposition("_linalg_check_errors")
def require_solved(info: Tensor, name: str, *, is_matrix: bool = True) -> None:
    require(info == 0, f"{name}: a matrix is {'not positive-definite' if 'cholesky' in name else 'singular'}")


def _eliminated(a: Tensor, b: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns `[a | b]` with `a` made upper triangular by partial pivoting, and the sign of the rows' permutation."""
    _require_square(a)
    rows = _row_numbers(a)

    def step(i: Tensor, x: Tensor, sign: Tensor) -> list[Tensor]:
        best = torch.where(rows >= i, _column(x, i).abs(), -1).argmax(-2, keepdim=True)
        pivot_row = x.take_along_dim(best, -2)
        x = torch.where(rows == i, pivot_row, torch.where(rows == best, _row(x, i), x))
        pivot = _column(pivot_row, i)
        factors = _column(x, i) / pivot.masked_fill(pivot == 0, 1)
        return [torch.where(rows > i, x - factors * pivot_row, x), torch.where(best[..., 0, 0] == i, sign, -sign)]

    x, sign = repeated(a.shape[-1], step, a if b is None else torch.cat(_broadcast(a, b), -1), _signs(a, b))
    return x, sign


def _signs(a: Tensor, b: Tensor | None) -> Tensor:
    return a.new_ones((a if b is None else _broadcast(a, b)[0]).shape[:-2])


@decomposition("linalg_det")
def det(a: Tensor) -> Tensor:
    x, sign = _eliminated(a)
    return x.diagonal(0, -2, -1).prod(-1) * sign + 0.0


@decomposition("linalg_slogdet")
def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    x, sign = _eliminated(a)
    pivots = x.diagonal(0, -2, -1)
    return pivots.sign().prod(-1) * sign + 0.0, pivots.abs().log().sum(-1)


@decomposition("linalg_solve_ex")
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    if b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1]):
        if not left:
            value_error("as in torch, `left=False` takes a matrix on the right-hand side, not a vector")
        found, info = solve(a, b.unsqueeze(-1), check_errors=check_errors)
        return found.squeeze(-1), info
    if a.dtype is not b.dtype:
        value_error(f"as in torch, the operands of a solve must have one dtype, not {a.dtype} and {b.dtype}")
    x, size = _eliminated(*((a, b) if left else (a.mT, b.mT)))[0], a.shape[-1]
    info = _first_true(x.diagonal(0, -2, -1) == 0)
    info = info[(0,) * (info.dim() - a.dim() + 2)][tuple(slice(0, count) for count in a.shape[:-2])]
    if check_errors:
        require_solved(info, "linalg.solve_ex")
    found = solve_triangular(x[..., :size], x[..., size:], upper=True)
    return found if left else found.mT, info


@decomposition("linalg_inv_ex")
def inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    _require_square(a)
    rows = _row_numbers(a)
    return solve(a, (rows == rows.T).to(a.dtype).expand(a.shape), check_errors=check_errors)


@decomposition("linalg_matrix_exp")
@computed_in(torch.float64)
def matrix_exp(a: Tensor) -> Tensor:
    """Halves each matrix until its norm is below 1/2, sums Taylor's series, and squares that as often."""
    _require_square(a)
    norm = a.detach().abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = (norm.log2().ceil() + 1).nan_to_num(0, 0, 0).clamp(min=0)
    small, rows = a * torch.exp2(-halvings), _row_numbers(a)
    one = (rows == rows.T).to(a.dtype).expand(a.shape)
    (series,) = repeated(16, lambda i, x: [one + small @ x / (16 - i)], one)
    return repeated(halvings.max().long(), lambda i, x: [torch.where(i < halvings, x @ x, x)], series)[0]
