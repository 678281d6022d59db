"""Which results of the spellings are zero-dimensional in torch.

A kernel's tensor has at least one axis. A spelling computes on a zero-dimensional operand as on one of shape `[1]`,
and the rules here then say whether a result of that shape is zero-dimensional.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from pypto.ir.dtype import DataType
from pypto.language.ops.zero_dim import ndim, zero_dim_of
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.sizes import NoSizes
from pypto.language.torch_spellings.empties import sizes_of
from pypto.language.torch_spellings.products import einsum_terms, paired_axes
from pypto.language.torch_spellings.shapes import listed
from pypto.language.torch_spellings.table import SPELLINGS, by_name, tensors_in

Arguments: TypeAlias = dict[str, Any]  # by the names of the spelling's parameters

signature_of = functools.cache(inspect.signature)


def _pointwise(given: Arguments) -> bool:
    return not any(map(ndim, tensors_in(given.values())))


def _reduction(given: Arguments) -> bool:
    dim, rank = given["dim"], max(map(ndim, tensors_in(given.values())))
    if not rank or given.get("keepdim") or tensors_in([dim, given.get("other")]):
        return not rank
    return dim is None or isinstance(dim, bool) or len(listed(dim)) in (0, rank)


def _squeeze(given: Arguments) -> bool:
    named = given["dims"] or ([] if given["dim"] is None else [given["dim"]])
    return not named or len(listed(*named)) >= ndim(given["input"])


def _has_no_sizes(given: Arguments) -> bool:
    sizes = [given.get(name, ()) for name in ("extents", "counts", "size", "shape", "repeats", "dims")]
    is_borrowed = any(isinstance(x, NoSizes) for each in sizes for x in (each, *listed(each)))
    return is_borrowed or not any(listed(*listed(each)) for each in sizes)


def _view(given: Arguments) -> bool:
    is_cast = given["dtype"] or any(isinstance(each, DataType | torch.dtype) for each in given["extents"])
    return _pointwise(given) if is_cast else _has_no_sizes(given)


def _like(parameter: str) -> Callable[[Arguments], bool]:
    return lambda given: not any(map(ndim, tensors_in([given[parameter]])))


def _is_summarised(given: Arguments) -> bool:
    return bool(given["options"].get("reduction") != "none")


# Whether a result of shape [1] is zero-dimensional. The spellings that are not here are pointwise.
_RESULT_RULES: dict[str, Callable[[Arguments], bool]] = by_name(
    {
        "sum prod mean var std var_mean std_mean norm vector_norm linalg_norm logsumexp count_nonzero": _reduction,
        "nansum nanmean amax amin aminmax max min argmax argmin kthvalue median quantile": _reduction,
        "cosine_similarity": _reduction,
        "any all": lambda given: _pointwise(given) if given["dim"] in ((), []) else _reduction(given),
        "dot vdot trace dist": lambda given: True,
        "flatten ravel unsqueeze stack hstack cat concat concatenate meshgrid repeat_interleave": lambda given: False,
        "unfold one_hot": lambda given: False,
        "select unbind": lambda given: ndim(given["input"]) == 1,
        "squeeze": _squeeze,
        "reshape expand broadcast_to new_zeros new_ones new_empty new_full": _has_no_sizes,
        "repeat tile": lambda given: _pointwise(given) and _has_no_sizes(given),
        "view": _view,
        "new_tensor": lambda given: not isinstance(given["data"], list | tuple),
        "to type_as prelu searchsorted bucketize index_select index_add index_copy index_fill": _like("input"),
        "index_put scatter scatter_add scatter_reduce": _like("input"),
        "view_as reshape_as expand_as": _like("other"),
        "gather take": _like("index"),
        "isin": _like("elements"),
        "take_along_dim": lambda given: given["dim"] is not None and _pointwise(given),
        "matmul inner linear": lambda given: [*map(ndim, tensors_in(given.values()))][:2] in ([1, 1], [0, 0]),
        "einsum": lambda given: not einsum_terms(given["equation"], listed(*given["operands"]))[1],
        "tensordot": lambda given: ndim(given["a"]) + ndim(given["b"]) == 2 * len(paired_axes(given["dims"])[0]),
        "mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits": (
            lambda given: _is_summarised(given) or _pointwise(given)
        ),
        "nll_loss cross_entropy": lambda given: _is_summarised(given) or ndim(given["input"]) == 1,
    }
)


def mark_zero_dim(name: str, args: Sequence[Any], kwargs: Arguments, result: object, least: ZeroDim) -> None:
    """Marks each new tensor in `result` that would have no axes in torch, no less strongly than `least`."""
    operands = tensors_in([*args, *kwargs.values()])
    results = [x for x in tensors_in([result]) if not any(x is each for each in operands) and sizes_of(x) == [1]]
    if results:
        mark = max([least, *map(zero_dim_of, operands)]) if _is_zero_dim(name, args, kwargs) else ZeroDim.NO
        for each in results:
            each.declared.zero_dim = mark


def _is_zero_dim(name: str, args: Sequence[Any], kwargs: Arguments) -> bool:
    if name not in _RESULT_RULES:
        return _pointwise({"args": args, **kwargs})
    with contextlib.suppress(TypeError):  # these are arguments that only PyPTO's method takes
        bound = signature_of(SPELLINGS[name]).bind(*args, **kwargs)
        bound.apply_defaults()
        return _RESULT_RULES[name](bound.arguments)
    return False
