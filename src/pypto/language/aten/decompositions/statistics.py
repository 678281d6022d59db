"""Order statistics, histograms, distances and covariances."""

from __future__ import annotations

import torch
from torch import Tensor

from pypto.error import value_error
from pypto.language.aten.decompositions.common import computed_in, require, widened, with_gradient_of
from pypto.language.aten.table import decomposition


def _picked(x: Tensor, dim: int, places: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    values = x.gather(dim, places)
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


@decomposition("nanmedian.dim")
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    middle = ((x == x).sum(dim, keepdim=True) - 1).clamp(min=0) // 2  # NaN sorts last
    return _picked(x, dim, x.argsort(dim=dim, stable=True).gather(dim, middle), keepdim)


@decomposition("nanmedian.default")
def nanmedian_of_all(x: Tensor) -> Tensor:
    middle = nanmedian(x.detach().flatten(), 0)[0]
    is_middle = (x == middle) | middle.isnan()
    return with_gradient_of(lambda: x.where(is_middle, 0).sum() / is_middle.sum(), middle)


@decomposition("mode")
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the least of the commonest values, and its last position."""
    values, order = torch.atleast_1d(x).sort(dim=dim, stable=True)
    ranks = torch.ones_like(order).cumsum(dim)
    run = ranks - ranks.masked_fill((values == values.roll(1, dim)) & (ranks > 1), 0).cummax(dim).values
    places = order.gather(dim, run.argmax(dim, keepdim=True))
    return _picked(x, dim, places if x.dim() else places[0], keepdim)


def _quantiles(
    x: Tensor, q: Tensor | float, dim: int | None, keepdim: bool, interpolation: str, skips_nan: bool
) -> Tensor:
    q = torch.scalar_tensor(q, dtype=x.dtype) if not isinstance(q, Tensor) else q if q.dim() else q.to(x.dtype)
    if x.dtype not in (torch.float32, torch.float64) or q.dtype is not x.dtype or q.dim() > 1 or not x.numel():
        value_error("a quantile takes FP32 or FP64 that is not empty, and as q a number or a vector of that dtype")
    if interpolation not in ("linear", "lower", "higher", "midpoint", "nearest"):
        value_error(f"interpolation is 'linear', 'lower', 'higher', 'midpoint' or 'nearest', not {interpolation!r}")
    require((q >= 0) & (q <= 1), "each q of a quantile must be from 0 to 1")
    values = (x.flatten() if dim is None else torch.atleast_1d(x).movedim(dim, -1)).sort(stable=True).values
    last = (values == values if skips_nan else torch.ones_like(values, dtype=torch.bool)).sum(-1, keepdim=True) - 1
    ranks = (q.flatten() * last).clamp(min=0)
    ranks = ranks if skips_nan else torch.where(values.isnan().any(-1, keepdim=True), last, ranks)
    whole = {"higher": torch.ceil, "nearest": torch.round}.get(interpolation, torch.floor)(ranks)
    found = values.gather(-1, whole.long())
    if interpolation in ("linear", "midpoint"):
        found = found.lerp(values.gather(-1, ranks.ceil().long()), ranks - whole if interpolation == "linear" else 0.5)
    for axis in (range(x.dim()) if dim is None else [dim % x.dim()]) if keepdim and x.dim() else ():
        found = found.unsqueeze(axis)
    return found.movedim(-1, 0) if q.dim() else found.squeeze(-1)


@decomposition("quantile")
def quantile(
    x: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    return _quantiles(x, q, dim, keepdim, interpolation, skips_nan=False)


@decomposition("nanquantile")
def nanquantile(
    x: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    return _quantiles(x, q, dim, keepdim, interpolation, skips_nan=True)


@decomposition("histc")
def histc(x: Tensor, bins: int = 100, least: float = 0, most: float = 0) -> Tensor:
    flat = x.detach().flatten()
    low, high = (flat.min(), flat.max()) if least == most else (flat.new_full([], each) for each in (least, most))
    require(low.isfinite() & high.isfinite() & (low <= high), "the range of histc must be finite, and in order")
    low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
    is_inside = (flat >= low) & (flat <= high)
    places = ((flat - low) * bins / (high - low)).where(is_inside, 0).long().clamp(max=bins - 1)
    return places.new_zeros(bins).index_add(0, places, is_inside.long()).to(x.dtype)


@decomposition("_cdist_forward")
@computed_in(torch.float32)
def cdist(a: Tensor, b: Tensor, p: float, _: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@decomposition("_euclidean_dist")
@computed_in(torch.float32)
def euclidean_distances(a: Tensor, b: Tensor) -> Tensor:
    squares = (a * a).sum(-1).unsqueeze(-1) + (b * b).sum(-1).unsqueeze(-2) - 2 * (a @ b.mT)
    return torch.where(squares <= 0, 0, squares.sqrt())


@decomposition("_pdist_forward")
def pdist(x: Tensor, p: float = 2) -> Tensor:
    rows, columns = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return torch.linalg.vector_norm(x[rows] - x[columns], p, -1)


@decomposition("cov")
def cov(x: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None) -> Tensor:
    if x.dim() > 2 or x.dtype is torch.bool:
        value_error(f"cov takes numbers with at most 2 axes, got {x.dtype} of shape {list(x.shape)}")
    dtype = x.dtype if x.is_floating_point() else torch.float32
    dtype = dtype if aweights is None else torch.promote_types(dtype, aweights.dtype)
    rows = widened(torch.atleast_2d(x).to(dtype))
    weights = rows.new_ones(rows.shape[1])
    for given, is_float in ((fweights, False), (aweights, True)):
        if given is not None:
            if given.dim() > 1 or given.numel() != rows.shape[1] or given.is_floating_point() is not is_float:
                value_error("fweights must be integers and aweights floats, each with one for each observation")
            require(given >= 0, "the weights of cov cannot be negative")
            weights = weights * given.to(rows.dtype)
    total = weights.sum()
    if fweights is not None or aweights is not None:
        require(total != 0, "the weights of cov add up to zero")
    freedom = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    return ((centred * weights) @ centred.T / freedom.clamp(min=0)).squeeze().to(dtype)
