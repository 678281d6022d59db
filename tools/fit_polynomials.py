"""Fit the polynomials of the maths functions and write them to `pypto/backends/maths/coefficients.py`.

Run `python tools/fit_polynomials.py` after changing a fit, then the tests in `tests/maths`.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp  # type: ignore[import-untyped]
import numpy as np
from numpy.typing import NDArray

OUTPUT = Path(__file__).parents[1] / "src/pypto/backends/maths/coefficients.py"
POINTS, ITERATIONS = 600, 300

Vector = NDArray[np.float64]
Function = Callable[[Any], Any]


class Fit(NamedTuple):
    """Find the `p` of `terms` coefficients that minimises the worst `|p(x) - target(x)| * weight(x)`.

    The weight turns an error of `p` into one of the finished function: in FP32 ulp for an FP32 polynomial, and
    relative for one whose name starts with WIDE, which is evaluated in FP64.
    """

    name: str
    meaning: str
    terms: int
    low: float
    high: float
    target: Function
    weight: Function


def ulp(x: Any) -> Any:
    return mp.ldexp(1, mp.frexp(x)[1] - 24)


def worst_ulp(x: Any) -> Any:
    """The ulp of a result proportional to `x` that may lie anywhere in its binade."""
    return abs(x) * 2**-24


def odd(name: str, meaning: str, terms: int, high: float, function: Function, slope: int = 1) -> Fit:
    """Fit `function(x) = x * (slope + z * p(z))`, where `z = x * x`."""

    def ratio(z: Any) -> Any:
        return function(mp.sqrt(z)) / mp.sqrt(z)

    unit = 1 if name.startswith("WIDE") else 2**-24
    return Fit(name, meaning, terms, 0, high**2, lambda z: (ratio(z) - slope) / z, lambda z: z / ratio(z) / unit)


def scaled_erfc(t: Any) -> Any:
    x = 2 / t - 2
    return mp.erfc(x) * mp.exp(x * x)


# The reductions round, so their results stray a little past the exact bounds.
R = 0.5 * float(mp.ln2) * 1.0005

FITS = [
    Fit("EXP", "exp(r) = 1 + r p(r)", 5, -R, R, lambda r: mp.expm1(r) / r, lambda r: abs(r) / ulp(mp.exp(r))),
    Fit("EXP2", "2**r = 1 + r p(r)", 6, -0.5, 0.5, lambda r: (2**r - 1) / r, lambda r: abs(r) / ulp(2**r)),
    Fit(
        "SIGMOID",
        "exp(-r) = 1 + r p(r)",
        6,
        -R,
        R,
        lambda r: mp.expm1(-r) / r,
        lambda r: abs(r) / worst_ulp(mp.exp(-r)),
    ),
    odd("TANH", "tanh(r) = r + r**3 p(r**2)", 3, R / 2 + 0.15, mp.tanh),
    Fit(
        "LOG",
        "log(1 + f) = f + f**2 p(f)",
        8,
        0.5**0.5 - 1,
        2**0.5 - 1,
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / worst_ulp(mp.log1p(f)),
    ),
    Fit(
        "ERF_NEAR",
        "erf(x) = x + x p(x**2) up to 1",
        6,
        0,
        1,
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / worst_ulp(mp.erf(mp.sqrt(z))),
    ),
    Fit(
        "ERF_FAR",
        "erf(1 + u) = 1 - p(u)**4",
        8,
        0,
        3,
        lambda u: mp.erfc(1 + u) ** 0.25,
        lambda u: 4 * (mp.erfc(1 + u) + 2**-24) ** 0.75 * 2**24,
    ),
    Fit(
        "WIDE_EXPM1",
        "expm1(r) = r + r**2 p(r)",
        6,
        -R,
        R,
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
    ),
    odd("WIDE_LOG", "log((1 + s) / (1 - s)) = 2 s + s**3 p(s**2)", 4, 3 - 8**0.5, lambda s: 2 * mp.atanh(s), slope=2),
    odd("WIDE_SIN", "sin(r) = r + r**3 p(r**2)", 4, float(mp.pi) / 2, mp.sin),
    odd("WIDE_ATAN", "atan(s) = s + s**3 p(s**2)", 8, 1, mp.atan),
    Fit("WIDE_ERFC", "erfc(x) = exp(-x**2) p(2 / (2 + x))", 11, 2 / 12.5, 1, scaled_erfc, lambda t: 1 / scaled_erfc(t)),
]


def minimax(basis: Vector, target: Vector) -> Vector:
    """Lawson's method: repeat a least-squares fit, each time with more emphasis where the last one erred."""
    emphasis = np.ones(len(target))
    for _ in range(ITERATIONS):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], target * root)[0].astype(np.float64)
        emphasis *= np.abs(basis @ solution - target)
        emphasis = emphasis / emphasis.sum() + 1e-12
    return solution


def solve(fit: Fit) -> tuple[list[Any], float]:
    """The coefficients, constant term first, and their worst weighted error."""
    nodes = fit.low + (fit.high - fit.low) * (1 - np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)) / 2
    weight, target = (np.array([float(f(mp.mpf(x))) for x in nodes]) for f in (fit.weight, fit.target))
    basis, residual = np.vander(nodes, fit.terms, increasing=True) * weight[:, None], target * weight
    stored = np.float64 if fit.name.startswith("WIDE") else np.float32
    coefficients = []
    for term in range(fit.terms):  # Round one at a time, so that the later ones make up for it.
        coefficients.append(stored(minimax(basis[:, term:], residual)[0]))
        residual -= basis[:, term] * coefficients[-1]
    return coefficients, float(np.abs(residual).max())


def main() -> None:
    mp.mp.dps = 50
    lines = ['"""Polynomial coefficients, the constant term first. Generated by `tools/fit_polynomials.py`."""']
    for fit in FITS:
        coefficients, error = solve(fit)
        bound = f"a relative {error:.1e}" if fit.name.startswith("WIDE") else f"{error:.2f} ulp"
        numbers = tuple(float(str(coefficient)) for coefficient in coefficients)
        lines += ["", f"# {fit.meaning}, to {bound}", f"{fit.name} = {numbers}"]
    OUTPUT.write_text("\n".join(lines) + "\n")
    subprocess.run([sys.executable, "-m", "ruff", "format", OUTPUT], check=True)


if __name__ == "__main__":
    main()
