"""Torch's random operators. Their numbers have torch's distributions, and are other numbers than torch's.

Each call draws one seed from torch's generator. An element's 64 random bits are a hash (SplitMix64) of that seed, of
which draw in the kernel this is, of the counters of the loops around it, and of its position. So no state passes
between iterations or threads, and the backward pass computes the same numbers again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from pypto.error import type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BF16, BOOL, FP16, FP32, FP64, INT32, INT64, UINT64, DataType
from pypto.ir.nodes import Tile
from pypto.language import checks, hidden, ops, tiles
from pypto.language.ops.operands import FLOAT, TRUTH, DtypeSet, Operand, Scalar, require_of, scalar_operand
from pypto.language.recording import current
from pypto.language.scalars import floats
from pypto.language.scalars.integers import SymInt
from pypto.language.scalars.positions import to_int
from pypto.language.tensor.known import KnownValues
from pypto.language.tensor.tensor import Tensor, ndim, rounded, widened
from pypto.language.tiles import apply
from pypto.language.torch_spellings.arguments import listed, tensors_in
from pypto.language.torch_spellings.factories import dtype_for, extents_for, factory
from pypto.language.torch_spellings.ordering import argsort, searchsorted, topk
from pypto.language.torch_spellings.promotion import AnyDtype, converted, dtype_named, result_type, working
from pypto.language.torch_spellings.requirements import require_range
from pypto.language.torch_spellings.rules import counts_elements, like, never, no_sizes_in
from pypto.language.torch_spellings.selection import copy_into
from pypto.language.torch_spellings.table import spelling

Generator: TypeAlias = torch.Generator | None
Extents: TypeAlias = tuple[ir.Shape, ir.Index]  # a tile's shape, and how far it is valid

_STEP = 0x9E3779B97F4A7C15
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)
_PRECISION = {FP64: 53, FP32: 24, FP16: 11, BF16: 8}  # in bits
_SATURATION = 1.7580993408473766  # how far below zero SELU goes


class Draws:
    """One trace's state. `is_fixed` says whether the kernel itself has seeded a generator, and so fixed its numbers."""

    def __init__(self) -> None:
        self.is_fixed: Callable[[torch.Generator], bool] = lambda _: False
        self._seeds: dict[Generator, Tensor] = {}
        self._count = 0

    def next_key(self, generator: Generator) -> Tile:
        """Returns 64 random bits, which are others for each draw and each iteration."""
        if not isinstance(generator, torch.Generator | None):
            type_error(f"generator must be a torch.Generator, not {type(generator).__name__}")
        recorder = current()
        recorder.state(KnownValues).unrepeatable += 1
        if self.is_fixed(generator or torch.default_generator):
            return tiles.fill(int(_draw_seed(generator, torch.device("cpu"))), UINT64, (1,))
        if generator not in self._seeds:
            self._seeds[generator] = hidden.fresh(functools.partial(_draw_seed, generator), torch.int64, (1,))
        self._count += 1
        key = _hashed(tiles.cast(rounded(self._seeds[generator]), UINT64), ex.as_expr(self._count), (1,))
        for counter in recorder.scalars.open_counters():
            key = _hashed(key, counter.expr, (1,))
        return key


def _draw_seed(generator: Generator, device: torch.device) -> torch.Tensor:
    if generator is None:
        return torch.randint(1 << 62, (1,), device=device)
    return torch.randint(1 << 62, (1,), generator=generator, device=generator.device).to(device)


def _hashed(key: Tile, position: ex.Expr, shape: ir.Shape, valid: ir.Index | None = None) -> Tile:
    bits = apply("add", apply("mul", tiles.cast(tiles.position(position + 1, shape, valid), UINT64), _STEP), key)
    for shift, multiplier in _ROUNDS:
        bits = apply("mul", apply("xor", bits, apply("shr", bits, shift)), multiplier)
    return apply("xor", bits, apply("shr", bits, 31))


def _bits(extents: Extents, generator: Generator) -> Tile:
    shape, valid = extents
    bits = _hashed(current().state(Draws).next_key(generator), ir.flatten(ir.axes(shape), shape), shape, valid)
    return tiles.expand(bits, shape, valid)


def _extents_of(tensor: Tensor) -> Extents:
    return (tile := tensor.storage.read()).shape, tile.valid


def _uniform(extents: Extents, dtype: DataType, generator: Generator) -> Tile:
    """Returns numbers in `[0, 1)` that `dtype` holds exactly, in the dtype of its arithmetic."""
    count = _PRECISION[FLOAT.check(dtype, "a tensor of random floats")]
    whole = tiles.cast(apply("shr", _bits(extents, generator), 64 - count), INT64 if dtype is FP64 else INT32)
    return apply("mul", tiles.cast(whole, working(dtype)), 2.0**-count)


def _exponential(extents: Extents, dtype: DataType, generator: Generator) -> Tile:
    """Returns numbers of mean 1. None is zero, since programs divide by them and take their logarithm."""
    dtype = working(FLOAT.check(dtype, "a tensor of random floats"))
    uniform = apply("max", _uniform(extents, dtype, generator), 2.0 ** -(_PRECISION[dtype] + 1))
    return apply("neg", apply("log", uniform))


def _normal(extents: Extents, dtype: DataType, generator: Generator) -> Tile:
    """Returns numbers of mean 0 and variance 1, by the Box-Muller transform."""
    radius = apply("sqrt", apply("mul", _exponential(extents, dtype, generator), 2))
    return apply("mul", radius, apply("cos", apply("mul", _uniform(extents, radius.dtype, generator), math.tau)))


def _integers(extents: Extents, low: Any, high: Any, dtype: DataType, generator: Generator) -> Tensor:
    first, last = (tiles.fill(scalar_operand(x), INT64, (1,)) for x in (low, high - 1))
    require_of(high - low, lambda count: count > 0, "as in torch, `low` must be below `high`", RuntimeError)
    span = tiles.bitcast(apply("sub", last, first), UINT64)  # one less than the count, which may be 2^64
    bits, count = _bits(extents, generator), apply("add", span, 1)
    offsets = apply("where", apply("eq", count, 0), bits, apply("remainder", bits, count))
    numbers = tiles.expand(apply("add", tiles.bitcast(offsets, INT64), first), *extents)
    return converted(Tensor.of(numbers), TRUTH.check(dtype, "the result"))


def _are_below(extents: Extents, p: Operand, generator: Generator) -> Tile:
    """Returns truth values, each of which holds with probability `p`."""
    if not isinstance(p, Tensor):
        require_range("a probability", p, 0, 1)
        return apply("lt", _uniform(extents, FP32, generator), scalar_operand(p))
    chance = tiles.detach(widened(p))
    is_valid = apply("and", apply("ge", chance, 0), apply("le", chance, 1))
    checks.require(is_valid, RuntimeError, "as in torch, each probability must be between 0 and 1")
    return apply("lt", _uniform(extents, chance.dtype, generator), chance)


def _result(tile: Tile, dtype: AnyDtype) -> Tensor:
    return converted(Tensor.of(tile), dtype)


def _scaled(tile: Tile, scale: Operand, shift: Operand) -> Tile:
    factor, term = (
        tiles.detach(rounded(converted(x, tile.dtype))) if isinstance(x, Tensor) else scalar_operand(x)
        for x in (scale, shift)
    )
    return apply("add", apply("mul", tile, factor), term)


# New tensors

_alike = functools.partial(spelling, zero_dim=like("input"))


def _of_size(draw: Callable[..., Tile]) -> Callable[..., Tensor]:
    def make(*extents: Any, size: Any = (), generator: Generator = None, dtype: AnyDtype | None = None) -> Tensor:
        return _result(draw(extents_for(listed(*extents or [size])), kind := dtype_for(dtype), generator), kind)

    return make


def _like_a_tensor(draw: Callable[..., Tile]) -> Callable[..., Tensor]:
    def make(input: Tensor, *, generator: Generator = None, dtype: AnyDtype | None = None) -> Tensor:
        return _result(draw(_extents_of(input), kind := dtype_named(dtype or input.dtype), generator), kind)

    return make


factory("rand", zero_dim=no_sizes_in("extents", "size"))(_of_size(_uniform))
factory("randn", zero_dim=no_sizes_in("extents", "size"))(_of_size(_normal))
_alike("rand_like")(_like_a_tensor(_uniform))
_alike("randn_like")(_like_a_tensor(_normal))


def _size_for_randint(given: Any) -> Any:
    return given["bounds"][-1] if given["size"] is None else given["size"]


def _bounds(bounds: Sequence[Any], low: Any, high: Any) -> Sequence[Any]:
    """Returns `low` and `high`, of which the first may be left out and either may have come by keyword."""
    given = [*([] if low is None else [low]), *bounds, *([] if high is None else [high])]
    if len(given) not in (1, 2):
        type_error("random integers need `high`, or `low` and `high`")
    return [each.item() if isinstance(each, Tensor) else each for each in (0, *given)[-2:]]


@factory("randint", zero_dim=lambda given: not len(_size_for_randint(given)))
def randint(
    *bounds: Any,
    low: SymInt | None = None,
    high: SymInt | None = None,
    size: Sequence[SymInt] | None = None,
    generator: Generator = None,
    dtype: AnyDtype | None = None,
) -> Tensor:
    if size is None and not (bounds and isinstance(bounds[-1], list | tuple)):
        type_error("`randint` needs a size, as a list or a tuple")
    bounds, size = (bounds[:-1], bounds[-1]) if size is None else (bounds, size)
    first, end = _bounds(bounds, low, high)
    return _integers(extents_for(size), first, end, dtype_named(dtype or INT64), generator)


@_alike("randint_like")
def randint_like(
    input: Tensor,
    *bounds: Any,
    low: SymInt | None = None,
    high: SymInt | None = None,
    generator: Generator = None,
    dtype: AnyDtype | None = None,
) -> Tensor:
    first, end = _bounds(bounds, low, high)
    return _integers(_extents_of(input), first, end, dtype_named(dtype or input.dtype), generator)


@factory("randperm")
def randperm(n: SymInt, *, generator: Generator = None, dtype: AnyDtype | None = None) -> Tensor:
    return converted(argsort(Tensor.of(_uniform(extents_for([n]), FP64, generator))), dtype or INT64)


def _normal_has_no_axes(given: Any) -> bool:
    return not (given["size"] or any(map(ndim, tensors_in([given["mean"], given["std"]]))))


@factory("normal", zero_dim=_normal_has_no_axes, empty=None)
def normal(
    mean: Operand,
    std: Operand = 1.0,
    size: Sequence[SymInt] | None = None,
    *,
    generator: Generator = None,
    dtype: AnyDtype | None = None,
) -> Tensor:
    given = tensors_in([mean, std])
    if bool(given) == (size is not None):
        type_error("`normal` takes either a size, or a tensor as `mean` or `std`")
    extents = tiles.common_extents([*map(rounded, given)]) if size is None else extents_for(size)
    if isinstance(std, Tensor):
        checks.require(apply("ge", widened(std), 0), RuntimeError, "as in torch, no `std` may be negative")
    else:
        require_range("std", std, 0)
    kind = result_type(*given) if given else dtype_for(dtype)
    return _result(_scaled(_normal(extents, kind, generator), std, mean), kind)


@_alike("bernoulli")
def bernoulli(input: Tensor, p: Operand | None = None, *, generator: Generator = None) -> Tensor:
    chance = input if p is None else p
    if isinstance(chance, Tensor):
        FLOAT.of(chance, "the probabilities")
    return _result(_are_below(_extents_of(input), chance, generator), input.dtype)


@spelling(
    "multinomial",
    ranks={"input": [1, 2]},
    dtypes={"input": FLOAT, "out": DtypeSet("the type INT64", frozenset({INT64}))},
    trim=counts_elements,
    zero_dim=never,
)
def multinomial(input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator = None) -> Tensor:
    weights, count = tiles.detach(widened(input)), to_int(num_samples, "num_samples")
    if count < 1:
        value_error(f"num_samples must be positive, not {count}")
    total = tiles.reduce("add", weights, -1)
    message = "as in torch, the weights must be finite, none may be negative, and each row's sum must be positive"
    checks.require(apply("ge", weights, 0), RuntimeError, message)
    checks.require(apply("and", apply("gt", total, 0), apply("lt", total, math.inf)), RuntimeError, message)
    if count > 1 and replacement:
        sums = tiles.scan("add", tiles.cast(weights, FP64))
        extents = (*sums.shape[:-1], count), (*sums.valid[:-1], ex.as_expr(count))
        targets = apply("mul", _uniform(extents, FP64, generator), tiles.reduce("max", sums, -1))
        return searchsorted(Tensor.of(sums), Tensor.of(targets), right=True)
    # Each class has a clock that rings at the rate of its weight, and the first to ring are chosen.
    speeds = Tensor.of(apply("div", weights, _exponential((weights.shape, weights.valid), weights.dtype, generator)))
    return topk(speeds, count)[1] if count > 1 else converted(ops.argmax(speeds, -1, True), INT64)


# In place


@spelling("bernoulli_")
def fill_bernoulli(input: Tensor, p: Operand = 0.5, *, generator: Generator = None) -> Tensor:
    return copy_into(input, bernoulli(input, p, generator=generator))


@spelling("uniform_")
def fill_uniform(input: Tensor, low: Scalar = 0.0, to: Scalar = 1.0, *, generator: Generator = None) -> Tensor:
    require_range("the length of the interval", length := scalar_operand(to) - scalar_operand(low), 0)  # type: ignore[operator]
    return copy_into(input, Tensor.of(_scaled(_uniform(_extents_of(input), input.dtype, generator), length, low)))


@spelling("normal_")
def fill_normal(input: Tensor, mean: Scalar = 0.0, std: Scalar = 1.0, *, generator: Generator = None) -> Tensor:
    require_range("std", std, 0)
    return copy_into(input, Tensor.of(_scaled(_normal(_extents_of(input), input.dtype, generator), std, mean)))


@spelling("exponential_")
def fill_exponential(input: Tensor, lambd: Scalar = 1.0, *, generator: Generator = None) -> Tensor:
    require_of(lambd, lambda rate: rate > 0, "as in torch, lambd must be positive")
    numbers = _exponential(_extents_of(input), input.dtype, generator)
    return copy_into(input, Tensor.of(apply("div", numbers, scalar_operand(lambd))))


@spelling("random_")
def fill_integers(input: Tensor, *bounds: Any, to: SymInt | None = None, generator: Generator = None) -> Tensor:
    dtype = input.dtype
    most = 1 if dtype is BOOL else dtype.int_range[1] if dtype.is_int else 1 << _PRECISION[FLOAT.check(dtype)]
    first, end = _bounds([most + 1 if x is None else x for x in bounds or [None] * (to is None)], None, to)
    return copy_into(input, _integers(_extents_of(input), first, end, dtype, generator))


# Dropout


def _kept(input: Tensor, p: Scalar, shared_from: int | None) -> Tile:
    """Returns which elements stay. The axes from `shared_from` on stay or go together."""
    shape, valid = _extents_of(input)
    count = len(shape) if shared_from is None else shared_from
    extents = (*shape[:count], *(1 for _ in shape[count:])), (*valid[:count], *(ex.ONE for _ in shape[count:]))
    return tiles.expand(apply("ge", _uniform(extents, FP32, None), scalar_operand(p)), shape, valid)


def _is_idle(p: Scalar, training: bool | None) -> bool:
    require_range("p", p, 0, 1)
    return training == 0 or floats.holds(p, lambda x: x == 0) is True


def _dropped(input: Tensor, p: Scalar, is_kept: Tile) -> Tensor:
    FLOAT.of(input, "as in torch, the input of dropout")
    x = widened(input)
    scale = apply("div", 1.0, apply("sub", 1.0, tiles.fill(scalar_operand(p), FP64, (1,))))
    return _result(apply("mul", x, apply("where", is_kept, tiles.cast(scale, x.dtype), 0.0)), input.dtype)


@spelling("dropout", is_view=True, empty="any")
def dropout(input: Tensor, p: Scalar = 0.5, training: bool = True) -> Tensor:
    return input if _is_idle(p, training) else _dropped(input, p, _kept(input, p, None))


@spelling("native_dropout")
def native_dropout(input: Tensor, p: Scalar, train: bool | None) -> tuple[Tensor, Tensor]:
    p = 0.0 if _is_idle(p, train) else p
    return _dropped(input, p, is_kept := _kept(input, p, None)), Tensor.of(is_kept)


def _channel_dropout(first_shared: Callable[[int], int]) -> Callable[..., Tensor]:
    def drop(input: Tensor, p: Scalar = 0.5, training: bool = True) -> Tensor:
        return input if _is_idle(p, training) else _dropped(input, p, _kept(input, p, first_shared(input.dim)))

    return drop


def _alpha_dropout(shared_from: int | None) -> Callable[..., Tensor]:
    """Returns a dropout to SELU's lowest value, after which the mean and the variance are restored."""

    def drop(input: Tensor, p: Scalar = 0.5, training: bool = False) -> Tensor:
        if _is_idle(p, training):
            return input
        FLOAT.of(input, "as in torch, the input of dropout")
        x, chance = widened(input), tiles.fill(scalar_operand(p), FP64, (1,))
        variance = apply("mul", _scaled(chance, _SATURATION**2, 1.0), apply("sub", 1.0, chance))
        scale = apply("where", apply("gt", variance, 0.0), apply("div", 1.0, apply("sqrt", variance)), 0.0)
        chosen = apply("where", _kept(input, p, shared_from), x, -_SATURATION)
        shifted = apply("add", chosen, tiles.cast(apply("mul", chance, _SATURATION), x.dtype))
        return _result(apply("mul", shifted, tiles.cast(scale, x.dtype)), input.dtype)

    return drop


_dropout = functools.partial(spelling, is_view=True, empty="any")
_WITH_CHANNELS = {"input": range(2, ir.MAX_RANK + 1)}
_dropout("dropout1d", ranks={"input": [2, 3]})(_channel_dropout(lambda rank: rank - 1))
_dropout("dropout2d feature_dropout", ranks=_WITH_CHANNELS)(_channel_dropout(lambda rank: 2))
_dropout("dropout3d")(_channel_dropout(lambda rank: 2 if rank == 5 else 1))
_dropout("alpha_dropout")(_alpha_dropout(None))
_dropout("feature_alpha_dropout")(_alpha_dropout(2))
