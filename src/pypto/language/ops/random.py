"""Random tensors from the counter-based generator Philox4x32-10."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from pypto.error import not_static, value_error
from pypto.ir import nodes as ir
from pypto.ir.dtype import BF16, FP16, FP32, FP64, INT32, UINT64, DataType
from pypto.ir.expr import as_exprs
from pypto.ir.nodes import Shape, Tile
from pypto.language import tiles
from pypto.language.ops.operands import is_number, operation, scalar_operand
from pypto.language.scalars.integers import SymbolicScalar, SymInt, is_scalar, is_symbolic
from pypto.language.scalars.kinds import NumberProxy
from pypto.language.tensor.tensor import Tensor

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_WORD = 0xFFFFFFFF

_RANDOM_BITS = {FP64: 23, FP32: 23, FP16: 10, BF16: 7}
_LEAST_UNIFORM = 1e-7  # keeps the logarithm finite


@operation
def uniform(
    shape: Sequence[SymInt], key: Sequence[int], counter: Sequence[int], alg: Sequence[int], dtype: DataType
) -> Tensor:
    """Numbers in `[0, 1)`, fixed by `key[0]` and `counter[1]`: equal arguments always give equal numbers.

    `counter[0]` is not used, and `alg` is `[1]` or `[3]`, which mean the same.
    """
    extents, words = _generate(shape, key, counter, alg, dtype)
    return _interleaved([_fraction(word, _RANDOM_BITS[dtype]) for word in words], extents, dtype)


@operation
def normal(
    shape: Sequence[SymInt], key: Sequence[int], counter: Sequence[int], alg: Sequence[int], dtype: DataType
) -> Tensor:
    """Numbers of mean 0 and variance 1: the Box-Muller transform of the FP32 `uniform` with the same arguments."""
    extents, words = _generate(shape, key, counter, alg, dtype)
    uniforms = [_fraction(word, _RANDOM_BITS[FP32]) for word in words]
    lanes = []
    for first, second in uniforms[:2], uniforms[2:]:
        logarithm = tiles.apply("log", tiles.apply("max", first, _LEAST_UNIFORM))
        radius, angle = tiles.apply("sqrt", tiles.apply("mul", logarithm, -2)), tiles.apply("mul", second, math.tau)
        lanes += [tiles.apply("mul", radius, tiles.apply(wave, angle)) for wave in ("sin", "cos")]
    return _interleaved(lanes, extents, dtype)


def _generate(shape: object, key: object, counter: object, alg: object, dtype: object) -> tuple[Shape, list[Tile]]:
    extents = tuple(_integers(shape, "shape", range(1, 5)))
    if min(extents) < 1 or math.prod(extents) > ir.MAX_EXTENT:
        value_error(f"shape must have positive extents that fit in memory, got {list(extents)}")
    if _integers(alg, "alg", [1]) not in ([1], [3]):
        value_error(f"alg must be [1] or [3], got {alg}")
    if not isinstance(dtype, DataType) or not dtype.is_float:
        value_error(f"dtype must be DT_FP32, DT_FP16, DT_BF16 or DT_DOUBLE, got {dtype}")
    (seed,), (_, stream) = _words(key, "key", 1), _words(counter, "counter", 2)
    return extents, _philox(-(-math.prod(extents) // 4), seed, stream)


def _integers(values: Any, what: str, lengths: Sequence[int]) -> list[int]:
    if not isinstance(values, list | tuple) or len(values) not in lengths:
        value_error(f"{what} must be a list of length {' or '.join(map(str, lengths))}, got {values!r}")
    if not all(is_scalar(x) and not is_symbolic(x) and 0 <= operator.index(x) < 1 << 64 for x in values):
        refuse = not_static if any(map(is_symbolic, values)) else value_error
        refuse(f"{what} must hold unsigned 64-bit ints that are known while compiling, got {values!r}")
    return list(map(operator.index, values))


def _words(values: Any, what: str, length: int) -> list[Any]:
    """Returns a list of unsigned 64-bit integers, which may be run-time ones."""
    if not isinstance(values, list | tuple):
        return _integers(values, what, [length])
    values = [x.as_constant() if isinstance(x, NumberProxy) and x.passes(lambda n: n < 0) else x for x in values]
    given = [scalar_operand(x) if is_number(x) else x for x in values]
    known = _integers([0 if isinstance(x, SymbolicScalar) else x for x in given], what, [length])
    return [x if isinstance(x, SymbolicScalar) else word for x, word in zip(given, known, strict=True)]


def _round_keys(key: SymInt, turn: int) -> list[Tile | int]:
    steps = [turn * step for step in _KEY_STEPS]
    if isinstance(key, int):
        return [(half + step) & _WORD for half, step in zip((key, key >> 32), steps, strict=True)]
    halves = _halves(tiles.fill(key, UINT64, (1,)))
    return [tiles.apply("and", tiles.apply("add", x, step), _WORD) for x, step in zip(halves, steps, strict=True)]


def _philox(blocks: int, key: SymInt, stream: SymInt) -> list[Tile]:
    """Returns the four words of each block, as `[1, blocks]` tiles that are wide enough for their products."""
    shape = (1, blocks)
    c0, c1 = _halves(tiles.cast(tiles.position(ir.axes(shape)[1], shape), UINT64))
    c2, c3 = _halves(tiles.fill(stream, UINT64, shape))
    for turn in range(_ROUNDS):
        k0, k1 = _round_keys(key, turn)
        p_low, p_high = _halves(tiles.apply("mul", c0, _MULTIPLIERS[0]))
        q_low, q_high = _halves(tiles.apply("mul", c2, _MULTIPLIERS[1]))
        c0, c1, c2, c3 = _xor(q_high, c1, k0), q_low, _xor(p_high, c3, k1), p_low
    return [c0, c1, c2, c3]


def _halves(tile: Tile) -> tuple[Tile, Tile]:
    return tiles.apply("and", tile, _WORD), tiles.apply("shr", tile, 32)


def _xor(a: Tile, b: Tile, key: Tile | int) -> Tile:
    return tiles.apply("xor", tiles.apply("xor", a, b), key)


def _fraction(word: Tile, bits: int) -> Tile:
    numerator = tiles.cast(tiles.apply("and", word, (1 << bits) - 1), INT32)
    return tiles.apply("mul", tiles.cast(numerator, FP32), 2.0**-bits)


def _interleaved(lanes: Sequence[Tile], shape: Shape, dtype: DataType) -> Tensor:
    """Takes an element from each lane in turn, until `shape` is full."""
    stacked, place = tiles.cast(tiles.concat(lanes, 0), dtype), ir.flatten(ir.axes(shape), shape)
    return Tensor.of(tiles.remap(stacked, shape, as_exprs(shape), (place % len(lanes), place // len(lanes))))
