"""What the operators share: dtype markers, rounding, and the refusal of arguments that are not served."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch

from pypto.npu.stand_in import hif8

DType: TypeAlias = torch.dtype | int  # a marker, or below 256 torch's own number for a dtype

MARKERS = {
    "float32": 256,
    "float16": 257,
    "int8": 258,
    "int32": 259,
    "uint8": 260,
    "int16": 262,
    "uint16": 263,
    "uint32": 264,
    "int64": 265,
    "uint64": 266,
    "float64": 267,
    "bool": 268,
    "complex64": 272,
    "complex128": 273,
    "bfloat16": 283,
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}
HIF8 = MARKERS["hifloat8"]  # which torch lacks, so that it stays a marker
TORCH_NUMBERS = {
    "uint8": 0,
    "int8": 1,
    "int16": 2,
    "int32": 3,
    "int64": 4,
    "float16": 5,
    "float32": 6,
    "float64": 7,
    "complex64": 9,
    "complex128": 10,
    "bool": 11,
    "qint8": 12,
    "quint8": 13,
    "qint32": 14,
    "bfloat16": 15,
    "float8_e5m2": 23,
    "float8_e4m3fn": 24,
    "uint16": 27,
    "uint32": 28,
    "uint64": 29,
    "float8_e8m0fnu": 44,
}

_SERVED: dict[DType, DType] = {HIF8: HIF8} | {
    given: getattr(torch, name.removeprefix("q"))
    for name, number in TORCH_NUMBERS.items()
    for given in (getattr(torch, name), number, MARKERS.get(name, number))
}


def unserved(what: str) -> NotImplementedError:
    return NotImplementedError(f"OpenPTO's stand-in for torch_npu does not serve {what}")


def refuse(**arguments: Any) -> None:
    """Raises for each argument that is given: any but None, 0, False, or an empty list."""
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) or value:
            raise unserved(f"`{name}`. Leave it at its default")


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def dtype_of(given: DType) -> DType:
    """Returns torch's plain dtype for an argument, or `HIF8`."""
    if given not in _SERVED:
        name = next((name for name, marker in MARKERS.items() if marker == given), given)
        raise unserved(f"the dtype {name}")
    return _SERVED[given]


def read_as(x: torch.Tensor, given: DType | None) -> torch.Tensor:
    """Returns `x`, with its bytes read as a dtype if one is given. HiFloat8 becomes FP32."""
    if given is None or (dtype := dtype_of(given)) == x.dtype:
        return x
    size = dtype.itemsize if isinstance(dtype, torch.dtype) else 1
    require(size == x.element_size(), f"a tensor of {x.dtype} cannot be read as {given}, which has another size")
    return x.view(dtype) if isinstance(dtype, torch.dtype) else hif8.decode(x)


def rounded(x: torch.Tensor, dtype: DType) -> torch.Tensor:
    """Converts to a result of `dtype_of`. Integers are rounded to nearest even, and saturate."""
    if not isinstance(dtype, torch.dtype):
        return hif8.encode(x)
    if dtype.is_floating_point:
        return x.to(dtype)
    limits = torch.iinfo(dtype)
    return x.double().nan_to_num().round().clamp(limits.min, limits.max).to(dtype)


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiplies in FP32, even under autocast. Integers go through FP64, which is exact for them and fast."""
    if not a.is_floating_point():
        return a.double() @ b.double()
    if a.is_meta:  # which has no autocast
        return a.float() @ b.float()
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()


def integers(values: Any) -> list[int] | None:
    """Returns a list of lengths, which callers also pass as a tensor. An empty one is None."""
    return None if values is None or not len(values) else values.tolist() if hasattr(values, "tolist") else [*values]
