"""The normalisations, the attention and the losses of `torch.nn.functional`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from pypto.error import value_error
from pypto.ir.dtype import BOOL, INT64, DataType
from pypto.language import checks, grad_modes, ops
from pypto.language.ops.operands import FLOAT, INT, Operand, Scalar, require_of
from pypto.language.tensor.tensor import Tensor, ndim, require_tensor, rounded
from pypto.language.torch_spellings.activations import log_sigmoid
from pypto.language.torch_spellings.arguments import Arguments, Dims, listed, signature_of
from pypto.language.torch_spellings.arithmetic import add, div, sub, x_log_y
from pypto.language.torch_spellings.creation import full_like
from pypto.language.torch_spellings.empties import has_empty_axis, refuse_empty, sizes_of
from pypto.language.torch_spellings.linear_algebra import accumulated
from pypto.language.torch_spellings.lookups import in_range
from pypto.language.torch_spellings.promotion import aligned, converted, real, result_type, working
from pypto.language.torch_spellings.random import dropout
from pypto.language.torch_spellings.rearranging import repeat_interleave
from pypto.language.torch_spellings.reductions import log_softmax, mean, norm, total, var
from pypto.language.torch_spellings.requirements import (
    require_broadcast_to,
    require_range,
    require_shape,
    same_shape,
    torch_shape,
)
from pypto.language.torch_spellings.rules import (
    all_are_zero_dim,
    at_least,
    counts_elements,
    moves_elements,
    reduces_every_axis,
)
from pypto.language.torch_spellings.selection import masked_fill, where
from pypto.language.torch_spellings.shapes import movedim, reshape, squeeze, with_rank
from pypto.language.torch_spellings.sharing import written
from pypto.language.torch_spellings.surrogates import constant, with_gradient_of, with_slopes
from pypto.language.torch_spellings.table import spelling
from pypto.runtime.dtypes import to_torch

_normalisation = functools.partial(spelling, dtypes={"input": FLOAT}, trim=counts_elements)


def _trailing_axes(input: Tensor, normalized_shape: Sequence[int], **parameters: Tensor | None) -> list[int]:
    shape = listed(normalized_shape)
    require_shape(shape, **parameters)
    if not same_shape(sizes_of(input)[-len(shape) :], shape):
        value_error(f"the shape {input.shape} does not end in normalized_shape, {shape}")
    return list(range(-len(shape), 0))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    for parameter in (each for each in (weight, bias) if each is not None):
        aligned(x, parameter)  # for its check of their lengths
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _standardised(x: Tensor, axes: Dims, eps: Scalar) -> Tensor:
    return x * ops.rsqrt(mean(x * x, axes, keepdim=True) + eps)


@_normalisation("rms_norm", ranks={"input": at_least(1)})
@real
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: Scalar | None = None
) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight` over the last axes."""
    eps = torch.finfo(to_torch(input.dtype)).eps if eps is None else eps
    return _affine(_standardised(input, _trailing_axes(input, normalized_shape, weight=weight), eps), weight)


@_normalisation("layer_norm", ranks={"input": at_least(1)})
@real
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Scalar = 1e-5,
) -> Tensor:
    axes = _trailing_axes(input, normalized_shape, weight=weight, bias=bias)
    return _affine(_standardised(input - mean(input, axes, keepdim=True), axes, eps), weight, bias)


@_normalisation("group_norm", ranks={"input": at_least(2)})
@real
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: Scalar = 1e-5
) -> Tensor:
    batch, channels, *rest = shape = sizes_of(input)
    if num_groups < 1 or channels % num_groups:
        value_error(f"the {channels} channels on axis 1 do not split into {num_groups} groups")
    require_shape([channels], weight=weight, bias=bias)
    groups = reshape(input, batch, num_groups, size := channels // num_groups * math.prod(rest))
    normal = reshape(layer_norm(groups, [size], eps=eps), shape)
    return movedim(_affine(movedim(normal, 1, -1), weight, bias), -1, 1)


@_normalisation("batch_norm", ranks={"input": at_least(2)}, functions=[functional.batch_norm], is_aten=False)
@real
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: Scalar = 1e-5,
) -> Tensor:
    """Normalises each channel. In training that is by the batch's statistics, which then update the running ones."""
    require_shape(sizes_of(input)[1:2], running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    if training:
        axes = [0, *range(2, input.dim)]
        count = math.prod(input.valid_shape[axis] for axis in axes)
        require_of(count, lambda n: n != 1, "as in torch, batch_norm needs more than 1 value per channel to train")
        centre, spread = mean(input, axes), var(input, axes, correction=0)
        unbiased = spread * (converted(count, input.dtype) / converted(count - 1, input.dtype))
        for running, latest in ((running_mean, centre), (running_var, unbiased)):
            if running is not None:
                running.contents.sharing.share()
                before = converted(running, input.dtype)
                after = latest * momentum + before * (1 - momentum)
                written(constant(where(full_like(before, count) > 0, after, before)), running)  # a batch may be empty
    elif running_mean is None or running_var is None:
        value_error("outside training, batch_norm needs running_mean and running_var")
    else:
        centre, spread = (converted(each, input.dtype) for each in (running_mean, running_var))
    normal = (movedim(input, 1, -1) - centre) * ops.rsqrt(spread + eps)
    return movedim(_affine(normal, weight, bias), -1, 1)


@spelling("normalize", dtypes={"input": FLOAT})
@real
def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: Scalar = 1e-12) -> Tensor:
    return input / ops.maximum(norm(input, p, dim, keepdim=True), eps)


@spelling("cosine_similarity", zero_dim=reduces_every_axis, empty="all")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: Scalar = 1e-8) -> Tensor:
    require_range("eps", eps, 0)
    dtype = FLOAT.check(result_type(x1, x2), "the operands of cosine_similarity")
    a, b = (normalize(converted(each, dtype), 2, dim, eps) for each in aligned(x1, x2))
    return total(a * b, dim)


@spelling("scaled_dot_product_attention", trim=moves_elements)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Scalar | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        if min(query.dim, key.dim, value.dim) < 3 or any(query.shape[-3] % each.shape[-3] for each in (key, value)):
            value_error(f"the heads on axis -3 of {key.shape} and {value.shape} must divide those of {query.shape}")
        key, value = (repeat_interleave(each, query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = accumulated(query, ops.transpose(key, -2, -1))
    if scale is None and (depth := rounded(query).valid[-1]).is_const and depth.const:
        scale = depth.const**-0.5
    scores *= ops.rsqrt(converted(query.valid_shape[-1], scores.dtype)) if scale is None else scale
    if is_causal:
        scores = where(ops.tril(full_like(scores, True, dtype=BOOL)), scores, -math.inf)
    require_broadcast_to(scores, attn_mask=attn_mask)
    if attn_mask is not None:
        scores = where(attn_mask, scores, -math.inf) if attn_mask.dtype is BOOL else add(scores, attn_mask)
    # Dividing the result is less work than dividing the weights. Their sum is 1 or more, unless the row sees nothing.
    top = ops.maximum(ops.amax(scores, -1, keepdim=True), torch.finfo(to_torch(scores.dtype)).min)
    weights = ops.exp(scores - constant(top))
    sums = accumulated(converted(dropout(weights, dropout_p), value.dtype), value)
    return converted(sums / ops.maximum(ops.sum(weights, -1, keepdim=True), 0.5), value.dtype)


def _summary(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        value_error(f"reduction must be 'none', 'sum' or 'mean', got {reduction!r}")
    if reduction == "mean":
        return mean(losses) if weights is None else total(losses) / total(weights)
    return total(losses) if reduction == "sum" else losses


Loss = Callable[..., Tensor]


def _promoted(input: Tensor, target: Tensor) -> DataType:
    return result_type(*aligned(input, target))


def _is_one_loss(given: Arguments) -> bool:
    return given["options"].get("reduction") != "none" or all_are_zero_dim(given)


def _loss(
    name: str, dtype_of: Callable[[Tensor, Tensor], DataType] = _promoted, zero_dim: object = _is_one_loss, **rules: Any
) -> Callable[[Loss], Loss]:
    """Returns a decorator that enters a loss, computed in FP32 or FP64 and rounded to `dtype_of(input, target)`.

    Torch passes on every parameter of a loss. The function is for the calls that leave those that it lacks at None.
    """

    def enter(compute: Loss) -> Loss:
        parameters = signature_of(compute).parameters

        def call(input: Tensor, target: Tensor, *more: Operand, **options: Any) -> Tensor:
            given = {key: each for key, each in options.items() if each is not None}
            dtype = FLOAT.check(dtype_of(input, require_tensor(target, "the target")), f"the operands of {name}")
            return converted(compute(input, target, working(dtype), *more, **given), dtype)

        def applies(given: Arguments) -> bool:
            """ATen gives the options by position, and `reduction` as a number."""
            named = {key for key, each in given["options"].items() if each is not None}
            is_by_name = len(given["more"]) == ("var" in parameters) and given["options"].get("reduction") not in range(
                3
            )
            return is_by_name and named <= parameters.keys()

        spelling(name, zero_dim=zero_dim, empty="all", trim=counts_elements, applies=applies, **rules)(call)
        return compute

    return enter


def _error(input: Tensor, target: Tensor, dtype: DataType) -> Tensor:
    return sub(converted(input, dtype), converted(target, dtype))


@_loss("mse_loss")
def mse_loss(input: Tensor, target: Tensor, dtype: DataType, reduction: str = "mean") -> Tensor:
    return _summary(ops.pow(_error(input, target, dtype), 2), reduction)


@_loss("l1_loss")
def l1_loss(input: Tensor, target: Tensor, dtype: DataType, reduction: str = "mean") -> Tensor:
    return _summary(ops.abs(_error(input, target, dtype)), reduction)


@_loss("smooth_l1_loss")
def smooth_l1_loss(
    input: Tensor, target: Tensor, dtype: DataType, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    require_range("beta", beta, 0)
    error = ops.abs(_error(input, target, dtype))
    return _summary(ops.where(error < beta, error * error * 0.5 / beta, error - 0.5 * beta), reduction)


@_loss("huber_loss", lambda input, _: input.dtype, dtypes={"input": FLOAT})
def huber_loss(input: Tensor, target: Tensor, dtype: DataType, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    require_of(delta, lambda x: x > 0, "as in torch, delta must be positive")
    return smooth_l1_loss(input, target, dtype, reduction, delta) * delta


def _paired(input: Tensor, target: Tensor, dtype: DataType, **weights: Tensor | None) -> list[Tensor]:
    """Returns the operands of a binary loss, which torch does not broadcast."""
    require_shape(torch_shape(input), target=target)
    require_broadcast_to(input, **weights)
    return aligned(converted(input, dtype), converted(target, dtype))


@_loss("binary_cross_entropy", dtypes={"input": FLOAT}, one_dtype="input target")
def binary_cross_entropy(
    input: Tensor, target: Tensor, dtype: DataType, weight: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    x, y = _paired(input, target, dtype, weight=weight)
    is_probability = ops.logical_and(ops.minimum(x, y) >= 0, ops.maximum(x, y) <= 1)
    message = "the input and the target of binary_cross_entropy must be from 0 to 1. For logits, use its `_with_logits`"
    checks.require(rounded(is_probability), RuntimeError, message)
    for_zero, for_one = (ops.maximum(each, -100) for each in (ops.log1p(-x), ops.log(x)))  # torch's bound
    losses = (y - 1) * for_zero - y * for_one
    if grad_modes.is_followed.get():  # torch's slope by `x` has a bound of its own, and that by `y` has none
        losses = with_slopes(losses, (x, (x - y) / ops.maximum((1 - x) * x, 1e-12)), (y, ops.log1p(-x) - ops.log(x)))
    return _summary(_affine(losses, weight), reduction)


@_loss("binary_cross_entropy_with_logits", lambda _, target: target.dtype, dtypes={"input": FLOAT})
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    dtype: DataType,
    weight: Tensor | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    x, y = _paired(input, target, dtype, weight=weight, pos_weight=pos_weight)
    emphasis = 1 if pos_weight is None else y * (converted(pos_weight, x.dtype) - 1) + 1
    return _summary(_affine((1 - y) * x - log_sigmoid(x) * emphasis, weight), reduction)


@_loss("kl_div", result_type, dtypes={"input": FLOAT}, functions=[functional.kl_div])
def kl_div(input: Tensor, target: Tensor, dtype: DataType, reduction: str = "mean", log_target: bool = False) -> Tensor:
    FLOAT.of(target, "the target of kl_div")
    x, y = aligned(converted(input, dtype), converted(target, dtype))
    losses = ops.exp(y) * (y - x) if log_target else x_log_y(y, y) - y * x
    if reduction != "batchmean":
        return _summary(losses, reduction)
    return total(losses) / converted(input.valid_shape[0], dtype)


@_loss("gaussian_nll_loss", dtypes={"input": FLOAT})
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    dtype: DataType,
    var: Operand,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    spread = converted(var, dtype)
    if isinstance(var, Tensor) and torch_shape(var) == torch_shape(input)[:-1] and ndim(var):
        spread = ops.unsqueeze(spread, -1)
    elif isinstance(var, Tensor) and ndim(var) not in (0, ndim(input)):
        value_error(f"as in torch, `var` must have the input's rank, or its shape less the last axis: got {var.shape}")
    require_broadcast_to(input, var=spread if isinstance(var, Tensor) and ndim(var) else None)
    checks.require(rounded(ops.logical_not(spread < 0)), ValueError, "`var` of gaussian_nll_loss cannot be negative")
    spread, error = with_gradient_of(spread, ops.maximum(spread, eps)), _error(input, target, dtype)
    losses = add(div(error * error, spread), ops.log(spread)) * 0.5
    return _summary(losses + math.log(2 * math.pi) / 2 if full else losses, reduction)


_class_loss = functools.partial(
    _loss,
    ranks={"input": at_least(1)},
    dtypes={"input": FLOAT},
    zero_dim=lambda given: given["options"].get("reduction") != "none" or ndim(given["input"]) == 1,
)


def _classes_last(input: Tensor, dtype: DataType, weight: Tensor | None) -> Tensor:
    axis = min(1, input.dim - 1)
    require_shape([sizes_of(input)[axis]], weight=weight)
    if has_empty_axis([sizes_of(input)[axis]]):
        refuse_empty("a loss over classes", input)
    return movedim(converted(input, dtype), axis, -1)


def _likelihood_loss(
    scores: Tensor,
    log_odds_of: Callable[[Tensor], Tensor],
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0,
) -> Tensor:
    """Returns the loss over the classes on the last axis. The target is checked first, so that the rest can fuse."""
    INT.of(target, "the classes")
    if scores.dim > 1 or target.shape != [1]:
        require_shape(sizes_of(scores)[:-1], target=target)
    scores = with_rank(scores, 2)
    _, labels = aligned(ops.amax(scores, -1), converted(target, INT64))
    is_ignored = labels == ignore_index
    classes = in_range(masked_fill(labels, is_ignored, 0), scores, -1, "a target that is not `ignore_index`")
    rows = _affine(log_odds_of(scores), weight)
    losses = -squeeze(ops.gather(rows, -1, ops.unsqueeze(classes, -1)), -1)
    if smoothing:
        losses = losses * (1 - smoothing) - mean(rows, -1) * smoothing
    weights = full_like(losses, 1) if weight is None else ops.index_select(weight, 0, classes)
    return _summary(masked_fill(losses, is_ignored, 0), reduction, masked_fill(weights, is_ignored, 0))


@_class_loss("nll_loss", lambda input, _: input.dtype)
def nll_loss(
    input: Tensor,
    target: Tensor,
    dtype: DataType,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    return _likelihood_loss(_classes_last(input, dtype, weight), lambda x: x, target, weight, ignore_index, reduction)


@_class_loss("cross_entropy", result_type)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    dtype: DataType,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    require_range("label_smoothing", label_smoothing, high=1)
    scores, smoothing = _classes_last(input, dtype, weight), max(label_smoothing, 0)
    if not target.dtype.is_float:
        return _likelihood_loss(
            scores, lambda x: log_softmax(x, -1), target, weight, ignore_index, reduction, smoothing
        )
    require_shape(sizes_of(input), target=target)
    require_range("ignore_index beside probabilities", ignore_index, high=-1)
    weighted, odds = aligned(_affine(log_softmax(scores, -1), weight), _classes_last(target, dtype, None))
    return _summary(-total(weighted * odds, -1) * (1 - smoothing) - mean(weighted, -1) * smoothing, reduction)
