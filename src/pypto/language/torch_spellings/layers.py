"""The normalisations, the attention and the losses of `torch.nn.functional`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pypto.error import value_error
from pypto.ir.dtype import BOOL
from pypto.language import ops
from pypto.language.ops.operands import Scalar
from pypto.language.tensor import Tensor
from pypto.language.torch_spellings.activations import dropout, log_sigmoid
from pypto.language.torch_spellings.arithmetic import add, sub, x_log_y
from pypto.language.torch_spellings.creation import full_like
from pypto.language.torch_spellings.products import accumulated, matmul
from pypto.language.torch_spellings.promotion import aligned, converted, real
from pypto.language.torch_spellings.rearranging import repeat_interleave
from pypto.language.torch_spellings.reductions import log_softmax, mean, norm, total
from pypto.language.torch_spellings.selection import masked_fill, where
from pypto.language.torch_spellings.shapes import Dims, listed, movedim, reshape, squeeze
from pypto.language.torch_spellings.table import spelling
from pypto.runtime.dtypes import to_torch


def _trailing_axes(input: Tensor, normalized_shape: Sequence[int]) -> list[int]:
    shape = listed(normalized_shape)
    if input.shape[-len(shape) :] != shape:
        value_error(f"the shape {input.shape} does not end in normalized_shape, {shape}")
    return list(range(-len(shape), 0))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _standardised(x: Tensor, axes: Dims, eps: Scalar) -> Tensor:
    return x * ops.rsqrt(mean(x * x, axes, keepdim=True) + eps)


@spelling("rms_norm")
@real
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: Scalar | None = None
) -> Tensor:
    eps = torch.finfo(to_torch(input.dtype)).eps if eps is None else eps
    return _affine(_standardised(input, _trailing_axes(input, normalized_shape), eps), weight)


@spelling("layer_norm")
@real
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Scalar = 1e-5,
) -> Tensor:
    axes = _trailing_axes(input, normalized_shape)
    return _affine(_standardised(input - mean(input, axes, keepdim=True), axes, eps), weight, bias)


@spelling("group_norm")
@real
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: Scalar = 1e-5
) -> Tensor:
    groups = reshape(input, input.shape[0], num_groups, -1)
    normal = reshape(layer_norm(groups, groups.shape[2:], eps=eps), input.shape)
    return movedim(_affine(movedim(normal, 1, -1), weight, bias), -1, 1)


@spelling("batch_norm")
@real
def batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: Scalar = 1e-5,
) -> Tensor:
    if training:
        value_error("batch_norm works with training=False. For a batch's own statistics use `x.mean` and `x.var`")
    normal = (movedim(input, 1, -1) - running_mean) * ops.rsqrt(converted(running_var, input.dtype) + eps)
    return movedim(_affine(normal, weight, bias), -1, 1)


@spelling("normalize")
@real
def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: Scalar = 1e-12) -> Tensor:
    return input / ops.maximum(norm(input, p, dim, keepdim=True), eps)


@spelling("cosine_similarity")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: Scalar = 1e-8) -> Tensor:
    a, b = (normalize(each, 2, dim, eps) for each in aligned(x1, x2))
    return total(a * b, dim)


@spelling("scaled_dot_product_attention")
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
        key, value = (repeat_interleave(each, query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = accumulated(query, ops.transpose(key, -2, -1))
    scores *= ops.rsqrt(converted(query.valid_shape[-1], scores.dtype)) if scale is None else scale
    if is_causal:
        scores = where(ops.tril(full_like(scores, True, dtype=BOOL)), scores, -math.inf)
    if attn_mask is not None:
        scores = where(attn_mask, scores, -math.inf) if attn_mask.dtype is BOOL else add(scores, attn_mask)
    sees_nothing = ops.amax(scores, -1, keepdim=True) == -math.inf
    weights = dropout(masked_fill(ops.softmax(scores, -1), sees_nothing, 0), dropout_p)
    return matmul(converted(weights, value.dtype), value)


def _summary(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        value_error(f"reduction must be 'none', 'sum' or 'mean', got {reduction!r}")
    if reduction == "mean":
        return mean(losses) if weights is None else total(losses) / total(weights)
    return total(losses) if reduction == "sum" else losses


def _loss(names: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Torch passes on every parameter of a loss. Those that the function lacks must have been left at None."""

    def enter(compute: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(input: Tensor, target: Tensor, **options: Any) -> Tensor:
            return compute(input, target, **{name: each for name, each in options.items() if each is not None})

        return spelling(names)(real(call))

    return enter


@_loss("mse_loss")
def mse_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return _summary(ops.pow(sub(input, target), 2), reduction)


@_loss("l1_loss")
def l1_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return _summary(ops.abs(sub(input, target)), reduction)


@_loss("smooth_l1_loss")
def smooth_l1_loss(input: Tensor, target: Tensor, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    error = ops.abs(sub(input, target))
    return _summary(ops.where(error < beta, error * error * 0.5 / beta, error - 0.5 * beta), reduction)


@_loss("huber_loss")
def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    return smooth_l1_loss(input, target, reduction=reduction, beta=delta) * delta


@_loss("binary_cross_entropy")
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    x, y = aligned(input, converted(target, input.dtype))
    for_zero, for_one = (ops.maximum(each, -100) for each in (ops.log1p(-x), ops.log(x)))  # torch's bound
    return _summary(_affine((y - 1) * for_zero - y * for_one, weight), reduction)


@_loss("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    x, y = aligned(input, converted(target, input.dtype))
    emphasis = 1 if pos_weight is None else y * (converted(pos_weight, x.dtype) - 1) + 1
    return _summary(_affine((1 - y) * x - log_sigmoid(x) * emphasis, weight), reduction)


@_loss("kl_div")
def kl_div(input: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False) -> Tensor:
    x, y = aligned(input, converted(target, input.dtype))
    losses = ops.exp(y) * (y - x) if log_target else x_log_y(y, y) - y * x
    return (
        total(losses) / converted(x.valid_shape[0], x.dtype)
        if reduction == "batchmean"
        else _summary(losses, reduction)
    )


def _likelihood_loss(
    log_odds: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float = 0
) -> Tensor:
    """The classes are on the last axis."""
    is_ignored = target == ignore_index
    classes = masked_fill(target, is_ignored, 0)
    weighted = _affine(log_odds, weight)
    rows = weighted if weighted.dim > 1 else ops.unsqueeze(weighted, 0)
    _, classes = aligned(ops.amax(rows, -1), classes)
    losses = -squeeze(ops.gather(rows, -1, ops.unsqueeze(classes, -1)), -1)
    if smoothing:
        losses = losses * (1 - smoothing) - mean(rows, -1) * smoothing
    weights = full_like(losses, 1) if weight is None else ops.index_select(weight, 0, classes)
    return _summary(masked_fill(losses, is_ignored, 0), reduction, masked_fill(weights, is_ignored, 0))


@_loss("nll_loss")
def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    return _likelihood_loss(movedim(input, min(1, input.dim - 1), -1), target, weight, ignore_index, reduction)


@_loss("cross_entropy")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    axis = min(1, input.dim - 1)
    log_odds = log_softmax(movedim(input, axis, -1), -1)
    if not target.dtype.is_float:
        return _likelihood_loss(log_odds, target, weight, ignore_index, reduction, label_smoothing)
    weighted, odds = aligned(_affine(log_odds, weight), movedim(target, axis, -1))
    return _summary(
        -total(weighted * odds, -1) * (1 - label_smoothing) - mean(weighted, -1) * label_smoothing, reduction
    )
