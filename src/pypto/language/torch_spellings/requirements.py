"""What torch requires of a spelling's operands: their classes, ranks, dtypes, shapes and ranges."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pypto.error import type_error, value_error
from pypto.ir.nodes import MAX_RANK
from pypto.language.ops.operands import FLOAT, INT, NUMBER, DtypeSet, Scalar, is_number, require_of
from pypto.language.ops.zero_dim import ndim, zero_dim_of
from pypto.language.scalars.integers import SymInt, is_symbolic
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.tensor import Tensor, require_tensor
from pypto.language.torch_spellings.empties import sizes_of
from pypto.language.torch_spellings.table import by_name, tensors_in


def _from(least: int) -> range:
    return range(least, MAX_RANK + 1)


# The ranks that torch takes, by parameter.
_RANKS: dict[str, dict[str, Sequence[int]]] = by_name(
    {
        "cat concat concatenate": {"tensors": _from(1)},
        "narrow": {"input": _from(1), "start": [0]},
        "select split split_with_sizes chunk tensor_split hsplit unbind unflatten": {"input": _from(1)},
        "flipud diag_embed glu layer_norm rms_norm nll_loss cross_entropy": {"input": _from(1)},
        "vsplit group_norm batch_norm": {"input": _from(2)},
        "diff": dict.fromkeys(["input", "prepend", "append"], _from(1)),
        "diag": {"input": [1, 2]},
        "trace": {"input": [2]},
        "meshgrid": {"tensors": [0, 1]},
        "masked_fill fill": {"value": [0]},
        "prelu": {"weight": [0, 1]},
        "bucketize": {"boundaries": [1]},
        "searchsorted": {"sorted_sequence": _from(1)},
        "embedding": {"weight": [2]},
        "index_select index_add index_copy": {"index": [0, 1]},
        "index_fill": {"index": [0, 1], "value": [0]},
        "index_put": {"input": _from(1)},
        "matmul": {"input": _from(1), "other": _from(1)},
        "linear": {"input": _from(1), "weight": [1, 2]},
        "dot vdot": {"input": [1], "tensor": [1]},
        "outer ger": {"input": [1], "vec2": [1]},
        "addr": {"vec1": [1], "vec2": [1]},
        "mv": {"input": [2], "vec": [1]},
        "mm": {"input": [2], "mat2": [2]},
        "bmm": {"input": [3], "mat2": [3]},
        "addmv": {"mat1": [2], "mat2": [1]},
        "addmm": {"mat1": [2], "mat2": [2]},
        "baddbmm": {"mat1": [3], "mat2": [3]},
        **{f"conv{n}d": {"input": [n + 1, n + 2], "weight": [n + 2], "bias": [1]} for n in (1, 2, 3)},
        **{f"max_pool{n}d avg_pool{n}d": {"input": [n + 1, n + 2]} for n in (1, 2, 3)},
    }
)

# The parameters that torch does not promote to one dtype.
_OF_ONE_DTYPE = by_name(
    {
        "dot vdot": "input tensor",
        "cross linalg_cross heaviside isclose allclose": "input other",
        "gather index_select take amax amin aminmax matmul mv": "input out",
        "lerp": "input end",
        "meshgrid": "tensors",
        "tensordot": "a b",
        "prelu": "input weight",
        "linear": "input bias",
        "addmm addmv baddbmm": "input mat1",
        "index_put": "input values",
        "binary_cross_entropy": "input target",
    }
)

# Torch does not convert the input of these to a float, as it does that of `exp`.
_FOR_FLOATS = """
    var std var_mean std_mean nanmean quantile logcumsumexp frac lerp normalize layer_norm rms_norm group_norm
    batch_norm gelu silu mish softplus logsigmoid elu selu celu leaky_relu prelu glu hardsigmoid hardswish hardshrink
    softshrink huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div nll_loss cross_entropy
"""
_DTYPES: dict[str, dict[str, DtypeSet]] = by_name(
    {
        _FOR_FLOATS: {"input": FLOAT},
        "argmax argmin positive trace softsign tanhshrink": {"input": NUMBER},
        "isin": {"elements": NUMBER, "test_elements": NUMBER},
        "narrow": {"start": INT},
        "select": {"index": INT},
    }
)


def _is_int(value: object) -> bool:
    return isinstance(value, Tensor) or (is_number(value) and not isinstance(value, float))


def _are_ints(value: object) -> bool:
    return isinstance(value, Sequence) and all(map(_is_int, value))


# What the annotations of the spellings admit, and in words. As in torch, a tensor may stand for a number.
_CLASSES: dict[str, tuple[Callable[[object], bool], str]] = by_name(
    {
        "Tensor": (lambda value: isinstance(value, Tensor), "a tensor"),
        "None": (lambda value: value is None, "None"),
        "str": (lambda value: isinstance(value, str), "a string"),
        "bool": (_is_int, "a bool"),
        "int SymInt": (_is_int, "an int"),
        "float Scalar Operand": (
            lambda value: is_number(value) or isinstance(value, Tensor),
            "an int, a float or a pypto.Element, or a tensor",
        ),
        "Sequence[int] Sequence[SymInt]": (_are_ints, "a list of ints"),
        "Sizes": (lambda value: _is_int(value) or _are_ints(value), "an int or a list of ints"),
        "Dims": (lambda value: value is None or _is_int(value) or _are_ints(value), "an int, a list of ints or None"),
    }
)


def require_classes(what: str, bound: inspect.BoundArguments) -> None:
    """Refuses an argument that its parameter's annotation does not admit."""
    for name, value in bound.arguments.items():
        parameter = bound.signature.parameters[name]
        kinds = str(parameter.annotation).split(" | ")
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or not set(kinds) <= set(_CLASSES):
            continue
        tests, words = zip(*(_CLASSES[kind] for kind in kinds), strict=True)
        if not any(admits(value) for admits in tests):
            type_error(f"`{name}` of {what} must be {' or '.join(dict.fromkeys(words))}, not {value!r}")


def require_operands(name: str, what: str, given: Mapping[str, Any]) -> None:
    """Refuses the ranks and dtypes that torch refuses for the spelling `name`. `given` is by parameter."""
    name = name.removesuffix("_")
    for parameter, allowed in _RANKS.get(name, {}).items():
        for each in tensors_in([given.get(parameter)]):
            if ndim(each) not in allowed and not (zero_dim_of(each) is ZeroDim.IN_SPELLINGS and 1 in allowed):
                counts = f"at least {allowed[0]}" if MAX_RANK in allowed else " or ".join(map(str, allowed))
                value_error(
                    f"as in torch, the number of axes of `{parameter}` must be {counts} for {what}, and it is "
                    f"{ndim(each)}. Change it with `unsqueeze`, `squeeze` or `reshape`"
                )
    alike = tensors_in(map(given.get, _OF_ONE_DTYPE.get(name, "").split()))
    if len(labels := dict.fromkeys(each.dtype.label for each in alike)) > 1:
        type_error(f"as in torch, {what} takes operands of one dtype, not {' and '.join(labels)}. Convert with `to`")
    for parameter, kind in _DTYPES.get(name, {}).items():
        for each in tensors_in([given.get(parameter)]):
            kind.of(each, f"as in torch, `{parameter}` of {what}")


def require_shape(shape: Sequence[SymInt], **operands: Tensor | None) -> None:
    """Refuses each operand that is given and has another shape. Dynamic extents are left to the checks of lengths."""
    for name, operand in operands.items():
        if operand is None:
            continue
        sizes = sizes_of(require_tensor(operand, name))
        if zero_dim_of(operand) is ZeroDim.IN_METHODS_TOO or (zero_dim_of(operand) and not shape):
            sizes = []
        differ = (a != b for a, b in zip(sizes, shape, strict=False) if not is_symbolic(a) and not is_symbolic(b))
        if len(sizes) != len(shape) or any(differ):
            value_error(f"as in torch, `{name}` must have shape {list(shape)}, and it has {list(sizes)}. Reshape it")


def require_broadcast_to(target: Tensor, **operands: Tensor | None) -> None:
    """Refuses each operand that is given and would make `target` grow, were they broadcast."""
    shape = sizes_of(target)
    for name, operand in operands.items():
        sizes = [] if operand is None else torch_shape(require_tensor(operand, name))
        if len(sizes) > len(shape) or any(a not in (1, b) for a, b in zip(sizes[::-1], shape[::-1], strict=False)):
            value_error(f"as in torch, `{name}` must broadcast to {shape}, and its shape is {sizes}. Reshape it")


def require_range(name: str, value: Scalar, low: float = -math.inf, high: float = math.inf) -> None:
    """Refuses a number outside `[low, high]`, at run time if it is known only then."""
    limits = [f"{words} {bound}" for words, bound in (("at least", low), ("at most", high)) if math.isfinite(bound)]
    require_of(value, lambda x: (x >= low) & (x <= high), f"as in torch, {name} must be {' and '.join(limits)}")


def torch_shape(tensor: Tensor) -> list[SymInt]:
    """Returns the shape that torch would give, which may have no axes or an empty one."""
    return sizes_of(tensor)[: ndim(tensor)]
