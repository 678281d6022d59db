"""The largest error of each compiled FP32 maths function against NumPy's FP64, as a Markdown table.

`python tools/measure_accuracy.py [stride]` takes every `stride`-th bit pattern. A stride of 1 is every FP32 value.
"""

import sys

import numpy as np
import torch

import pypto

CHUNK = 1 << 20
_BY_TORCH = {name: getattr(torch.special, name) for name in ("erf", "erfc")} | {"sigmoid": torch.sigmoid}
_OTHER_NAMES = {"rsqrt": lambda x: 1 / np.sqrt(x)}
UNARY = """exp exp2 expm1 sigmoid log log2 log10 log1p sqrt rsqrt cbrt sin cos tan asin acos atan
    sinh cosh tanh asinh acosh atanh erf erfc"""
BINARY = {"pow": np.power, "atan2": np.arctan2, "hypot": np.hypot}


def reference(name):
    if name in _BY_TORCH:
        return lambda x: _BY_TORCH[name](torch.from_numpy(x)).numpy()
    numpy_name = f"arc{name[1:]}" if name.startswith("a") else name
    return BINARY.get(name) or _OTHER_NAMES.get(name) or getattr(np, numpy_name)


def error_in_ulp(ours, exact):
    """Infinite where one is NaN or infinite and the other, rounded, is not the same."""
    rounded = exact.astype(np.float32)
    agree = (ours == rounded) | (np.isnan(ours) & np.isnan(rounded))
    ulp = np.exp2(np.clip(np.frexp(exact)[1] - 24, -149, 104))
    errors = np.abs(ours.astype(np.float64) - exact) / ulp
    return np.where(np.isfinite(rounded), np.nan_to_num(errors, nan=np.inf), np.where(agree, 0, np.inf)).max()


def worst_error(name, stride):
    operation, random = getattr(pypto, name), np.random.default_rng(0)

    @pypto.frontend.jit
    def kernel(x: pypto.Tensor, y: pypto.Tensor, out: pypto.Tensor):
        out[:] = operation(x, y) if name in BINARY else operation(x)

    worst, out = 0.0, torch.empty(CHUNK)
    for start in range(0, 1 << 32, CHUNK * stride):
        x = (start + stride * np.arange(CHUNK)).astype(np.uint32).view(np.float32)
        y = (
            (random.standard_normal(CHUNK) * np.exp2(random.integers(-8, 8, CHUNK))).astype("f")
            if name in BINARY
            else x
        )
        kernel(torch.from_numpy(x), torch.from_numpy(y), out)
        with np.errstate(all="ignore"):
            exact = reference(name)(*(each.astype(np.float64) for each in ((x, y) if name in BINARY else (x,))))
            worst = max(worst, error_in_ulp(out.numpy(), exact))
    return worst


if __name__ == "__main__":
    print("| Function | Largest error, ulp |\n|---|--:|")
    for name in [*UNARY.split(), *BINARY]:
        print(f"| `{name}` | {worst_error(name, int(sys.argv[1]) if sys.argv[1:] else 127):.2f} |", flush=True)
