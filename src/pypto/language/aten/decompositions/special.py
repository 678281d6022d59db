"""Special functions, by series and recurrences in FP64. Their gradients are the derivatives of those."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pypto.error import value_error
from pypto.language.aten.decompositions.common import computed_in, with_gradient_of
from pypto.language.aten.table import decomposition

_in_doubles = computed_in(torch.float64)

_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510  # B(2), B(4) and so on
_SHIFT = 10  # from here on, the asymptotic series of the gamma function's family are exact in FP64
_ROOT_PI = math.sqrt(math.pi)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Returns `coefficients[0] + coefficients[1] * x + ...`, of at least the first degree."""
    *lower, next_highest, highest = coefficients
    return functools.reduce(lambda total, each: total * x + each, reversed(lower), x * highest + next_highest)


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == x.floor())


def _with_poles(found: Tensor, x: Tensor, value: Tensor | float, slope: Tensor | float) -> Tensor:
    """Returns `found`, with this value and this derivative wherever `x` is a pole of the gamma function."""
    return torch.where(_is_pole(x), with_gradient_of(lambda: x * slope, torch.zeros_like(x) + value), found)


def _trigamma_at_pole(x: Tensor) -> Tensor:
    """Returns what torch does: infinity at 0, and below that a huge number, since `pi * x` is rounded."""
    return (math.pi / (math.pi * x.detach()).sin()).square()


def _angle_past_whole(x: Tensor) -> Tensor:
    return math.pi * (x - x.round())


@decomposition("lgamma")
@_in_doubles
def lgamma(x: Tensor) -> Tensor:
    """Stirling's series, reached by the recurrence, and by the reflection formula from below zero."""
    z = torch.where(x < 0, 1 - x, x)
    is_small = z < _SHIFT
    rising, far = functools.reduce(torch.mul, (z + k for k in range(_SHIFT))), torch.where(is_small, z + _SHIFT, z)
    terms = [each / (2 * k * (2 * k - 1)) for k, each in enumerate(_BERNOULLI, 1)]
    found = (far - 0.5) * far.log() - far + math.log(2 * math.pi) / 2 + _polynomial(far**-2, terms) / far
    found = found - rising.where(is_small, 1).log()
    found = torch.where(x < 0, (math.pi / _angle_past_whole(x).sin().abs()).log() - found, found)
    exact = found.masked_fill((x == 1) | (x == 2), 0).masked_fill(x.isinf(), math.inf)
    return _with_poles(
        with_gradient_of(lambda: found, exact), x, math.inf, torch.where(x == 0, -1 / x.detach(), math.nan)
    )


@decomposition("digamma")
@_in_doubles
def digamma(x: Tensor) -> Tensor:
    z = torch.where(x < 0, 1 - x, x)
    far, terms = z + _SHIFT, [0, *(each / (2 * k) for k, each in enumerate(_BERNOULLI, 1))]
    found = far.log() - 0.5 / far - _polynomial(far**-2, terms) - sum(1 / (z + k) for k in range(_SHIFT))
    found = torch.where(x < 0, found - math.pi / _angle_past_whole(x).tan(), found)
    return _with_poles(found, x, torch.where(x == 0, -1 / x, math.nan), _trigamma_at_pole(x))


def _hurwitz(s: Tensor | int, q: Tensor) -> Tensor:
    """Returns the sum of `(q + k) ** -s` over all natural `k`, for positive `q`, by Euler and Maclaurin's formula."""
    far = q + _SHIFT
    total, term = far / (s - 1) + 0.5, s / far / 2
    for k, each in enumerate(_BERNOULLI, 1):
        total = total + term * each
        term = term * ((s + 2 * k - 1) * (s + 2 * k) / ((2 * k + 1) * (2 * k + 2))) / (far * far)
    power = far**-s
    return sum((q + k) ** -s for k in range(_SHIFT)) + torch.where(power == 0, 0, total * power)


def _zeta(s: Tensor | int, q: Tensor) -> Tensor:
    """Extends `_hurwitz` to negative `q`, for whole `s`: the terms below zero are a difference of two such sums."""
    part = q - q.floor()
    below = (_hurwitz(s, 1 - part) - _hurwitz(s, 1 - q)) * (1 - 2 * (s % 2))
    return _hurwitz(s, q.where(q > 0, part)) + below.where(q < 0, 0)


@decomposition("special_zeta.default")
@_in_doubles
def zeta(s: Tensor, q: Tensor) -> Tensor:
    found = _with_poles(_zeta(s, q).masked_fill((q <= 0) & (s != s.floor()), math.nan), q, math.inf, -math.inf)
    return found.masked_fill(s < 1, math.nan).masked_fill(s == 1, math.inf)


@decomposition("polygamma")
@_in_doubles
def polygamma(n: int, x: Tensor) -> Tensor:
    if n < 0:
        value_error(f"the order of polygamma cannot be negative, got {n}")
    if not n:
        return x.digamma()
    at_poles = _trigamma_at_pole(x) if n == 1 else math.inf
    return _with_poles(_zeta(n + 1, x), x, at_poles, -math.inf) * float((-1) ** (n + 1) * math.factorial(n))


@decomposition("special_erfcx")
@_in_doubles
def erfcx(x: Tensor) -> Tensor:
    terms = [(-0.5) ** k * math.prod(range(1, 2 * k, 2)) for k in range(9)]
    return torch.where(x > 20, _polynomial(x**-2, terms) / (x * _ROOT_PI), (x * x).exp() * x.erfc())


def _inverse_of_erf(y: Tensor, tail: Tensor) -> Tensor:
    """Returns `t` with `erf(t) = y` and `erfc(t) = tail`, for `y` that is not negative. The smaller is the exact one.

    Winitzki's formula gives three digits, and each of Halley's steps triples them. The gradient takes only the last.
    """
    log = torch.where(y < 0.5, torch.log1p(-y * y), (tail * (1 + y)).log()).detach()
    middle = 2 / (math.pi * 0.147) + log / 2
    t = (-log / 0.147 / ((middle * middle - log / 0.147).sqrt() + middle)).where(middle > 0, 0)
    t = torch.where(middle > 0, t, (middle * middle - log / 0.147).sqrt() - middle).sqrt()
    for _ in range(3):
        t = t.detach()
        step = torch.where(y < 0.5, t.erf() - y, tail - t.erfc()) * (t * t / 2).exp() * (t * t / 2).exp() * _ROOT_PI / 2
        t = t - step / (1 + t * step)
    return torch.where(tail == 0, y * math.inf, t)


@decomposition("erfinv")
@_in_doubles
def erfinv(y: Tensor) -> Tensor:
    sign = torch.ones_like(y).copysign(y.detach())
    return _inverse_of_erf(y * sign, 1 - y * sign) * sign


@decomposition("special_ndtri")
@_in_doubles
def ndtri(p: Tensor) -> Tensor:
    sign = torch.ones_like(p).masked_fill(p < 0.5, -1)
    return _inverse_of_erf((2 * p - 1) * sign, 2 * torch.where(p < 0.5, p, 1 - p)) * sign * math.sqrt(2)


def _hankel_terms(order: int, count: int) -> list[float]:
    """Returns the coefficients of the Bessel functions' series in `1 / x`."""
    factors = [(4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, count)]
    return [math.prod(factors[:k]) for k in range(count)]


def _bessel_series(order: int, x: Tensor, sign: int) -> Tensor:
    terms = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    return _polynomial(x * x * (sign / 4), terms) * (x / 2 if order else 1)


def _modified_bessel(order: int, is_scaled: bool, x: Tensor) -> Tensor:
    size = x.abs()
    far = _polynomial(-1 / size, _hankel_terms(order, 18)) / (2 * math.pi * size).sqrt() * (x.sign() if order else 1)
    near = _bessel_series(order, x, 1)
    return torch.where(size < 18, near * (-size).exp() if is_scaled else near, far if is_scaled else far * size.exp())


def _bessel(order: int, x: Tensor) -> Tensor:
    size, terms = x.abs(), _hankel_terms(order, 24)
    phase, square = size - (order / 2 + 0.25) * math.pi, -(size**-2)
    far = _polynomial(square, terms[::2]) * phase.cos() - _polynomial(square, terms[1::2]) / size * phase.sin()
    far = far * (2 / math.pi / size).sqrt() * (x.sign() if order else 1)
    return torch.where(size < 13, _bessel_series(order, x, -1), far)


decomposition("i0 special_modified_bessel_i0")(_in_doubles(functools.partial(_modified_bessel, 0, False)))
decomposition("special_i1 special_modified_bessel_i1")(_in_doubles(functools.partial(_modified_bessel, 1, False)))
decomposition("special_i0e")(_in_doubles(functools.partial(_modified_bessel, 0, True)))
decomposition("special_i1e")(_in_doubles(functools.partial(_modified_bessel, 1, True)))
decomposition("special_bessel_j0")(_in_doubles(functools.partial(_bessel, 0)))
decomposition("special_bessel_j1")(_in_doubles(functools.partial(_bessel, 1)))
decomposition("special_spherical_bessel_j0")(_in_doubles(lambda x: torch.sinc(x / math.pi).masked_fill(x.isinf(), 0)))


@decomposition("special_entr")
@computed_in(torch.float32)
def entr(x: Tensor) -> Tensor:
    outside = torch.zeros_like(x).masked_fill(x < 0, -math.inf)
    return torch.where(x <= 0, with_gradient_of(lambda: x * -x.detach().log(), outside), -x * x.log())


@decomposition("angle")
@computed_in(torch.float32)
def angle(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x.detach(), (x < 0).to(x.dtype) * math.pi)


_SAME_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@decomposition("nextafter")
def nextafter(x: Tensor, toward: Tensor) -> Tensor:
    dtype = torch.result_type(x, toward)
    x, toward = torch.broadcast_tensors(x.to(dtype), toward.to(dtype))
    start = torch.where(x == 0, x.copysign(toward), x).detach().view(_SAME_SIZE[dtype.itemsize])
    moved = torch.where((x == 0) | ((x < toward) == (x > 0)), start + 1, start - 1).view(dtype)
    found = torch.where(x == toward, toward, moved).masked_fill(x.isnan() | toward.isnan(), math.nan)
    return with_gradient_of(lambda: x.where(x != toward, 0), found)


@decomposition("frexp")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.detach().double()
    is_tiny = wide.abs() < 2.0**-1000  # a subnormal is scaled up, so that its bits have an exponent
    bits = torch.where(is_tiny, wide * 2.0**100, wide).view(torch.int64)
    exponent = torch.where(wide.isfinite() & (wide != 0), (bits >> 52 & 2047) - 1022 - 100 * is_tiny, 0).int()
    return torch.ldexp(x.double(), -exponent).to(x.dtype), exponent
