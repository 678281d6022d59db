"""Layers of `torch.nn.functional`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pypto.error import value_error
from pypto.language import tiles
from pypto.language.aten import internals
from pypto.language.aten.decompositions.common import computed_in, repeated, require, widened, with_gradient_of
from pypto.language.aten.table import decomposition
from pypto.language.aten.wrappers import for_kernel, for_torch
from pypto.language.torch_spellings.table import SPELLINGS

aten = torch.ops.aten


@decomposition("bilinear")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() != 3 or a.shape[:-1] != b.shape[:-1] or (a.shape[-1], b.shape[-1]) != weight.shape[1:]:
        value_error(f"the shapes {list(a.shape)} and {list(b.shape)} do not fit a weight of {list(weight.shape)}")
    partial = functional.linear(widened(b), widened(weight).flatten(0, 1)).unflatten(-1, weight.shape[:2])
    sums = (partial * a.unsqueeze(-2)).sum(-1)
    return (sums if bias is None else sums + bias).to(a.dtype)


@decomposition("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the norm, and the statistics that only a backward graph reads."""
    variance, mean = torch.var_mean(widened(x.detach()), list(range(-len(shape), 0)), correction=0, keepdim=True)
    dtype = next((each.dtype for each in (weight, bias) if each is not None), x.dtype)
    return torch.layer_norm(x, shape, weight, bias, eps), mean.to(dtype), (variance + eps).rsqrt().to(dtype)


@decomposition("native_group_norm")
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the norm, and the statistics. Unlike those of torch's other norms, they have a gradient."""
    rows = widened(x).reshape(batch, groups, channels // groups * area)
    variance, mean = torch.var_mean(rows, 2, correction=0)
    dtype = next((each.dtype for each in (weight, bias) if each is not None), x.dtype)
    result = for_torch(SPELLINGS["group_norm"].call("group_norm", for_kernel([x, groups, weight, bias, eps]), {}))
    return result, mean.to(dtype), (variance + eps).rsqrt().to(dtype)


@decomposition("native_batch_norm _native_batch_norm_legit.default")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the norm, and in training the statistics that only a backward graph reads."""
    given = for_kernel([x, running_mean, running_var, weight, bias, training, momentum, eps])
    result = for_torch(SPELLINGS["batch_norm"].call("batch_norm", given, {}))
    dtype = next((each.dtype for each in (weight, bias, running_mean) if each is not None), x.dtype)
    if not training:
        return result, torch.empty(0, dtype=dtype), torch.empty(0, dtype=dtype)
    variance, mean = torch.var_mean(widened(x.detach()), [0, *range(2, x.dim())], correction=0)
    return result, mean.to(dtype), (variance + eps).rsqrt().to(dtype)


@decomposition("_batch_norm_with_update")
def batch_norm_with_update(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    """Returns what `batch_norm` does in training, and the workspace that only cuDNN has."""
    return *batch_norm(x, weight, bias, mean, var, True, momentum, eps), torch.empty(0, dtype=torch.uint8)


@decomposition("_native_batch_norm_legit.no_stats")
def batch_norm_without_stats(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps)


def _spelled_loss(name: str, names: str, x: Tensor, target: Tensor, *options: Any, **keywords: Any) -> Tensor:
    """Calls the spelling of a loss, which takes by name what ATen gives by position, and `reduction` as a word."""
    given = {"reduction": 1} | dict(zip(names.split(), options, strict=False)) | keywords
    given["reduction"] = ("none", "mean", "sum")[given["reduction"]]
    return for_torch(SPELLINGS[name].call(name, for_kernel([x, target]), for_kernel(given)))


for operators, options in {
    "mse_loss": "reduction",
    "l1_loss": "reduction",
    "kl_div": "reduction",
    "smooth_l1_loss": "reduction beta",
    "huber_loss": "reduction delta",
    "binary_cross_entropy": "weight reduction",
    "binary_cross_entropy_with_logits": "weight pos_weight reduction",
    "nll_loss nll_loss_nd": "weight reduction ignore_index",
    "cross_entropy cross_entropy_loss": "weight reduction ignore_index label_smoothing",
}.items():
    decomposition(operators)(functools.partial(_spelled_loss, operators.split()[0], options))


@decomposition("max_unpool2d max_unpool3d")
def max_unpool(x: Tensor, indices: Tensor, size: Sequence[int], *_: Sequence[int]) -> Tensor:
    """Puts each value at its position. In torch one that another overwrites gets the gradient too."""
    values, places = x.flatten(-len(size)), indices.flatten(-len(size))
    zeros = x.new_zeros(*values.shape[:-1], math.prod(size))
    found = with_gradient_of(lambda: zeros.scatter_add(-1, places, values), zeros.scatter(-1, places, values))
    return found.unflatten(-1, size)


@decomposition("rrelu")
def rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Tensor:
    if lower > upper:
        value_error(f"the lower bound of rrelu cannot exceed the upper, got {lower} and {upper}")
    slope = torch.rand_like(x) * (upper - lower) + lower if training else (lower + upper) / 2
    return torch.where(x > 0, x, x * slope)


@decomposition("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the attention, and the log of each row's denominator, which only a backward graph reads."""
    result = aten.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True
    )
    keys = widened(key).repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scores = widened(query) @ keys.mT * (scale or query.shape[-1] ** -0.5)
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf) if is_causal else scores
    logs = (scores if attn_mask is None else scores + attn_mask).logsumexp(-1)
    return result, logs.masked_fill(logs == -math.inf, 0)


@decomposition("embedding_bag")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, None, None, None]:
    """Returns the sum, mean or maximum of each bag. Torch's other results serve only its own backward operator."""
    if indices.dim() != 1 or offsets.dim() != 1:
        value_error(f"indices and offsets must be vectors, got {list(indices.shape)} and {list(offsets.shape)}")
    count, offsets = offsets.shape[0] - include_last_offset, offsets.long()
    require((offsets[0] == 0) & (offsets[-1] <= indices.shape[0]), "offsets must start at 0, and end within the input")
    require((indices >= 0) & (indices < weight.shape[0]), "an index of embedding_bag is out of range")
    rows = widened(aten.embedding(weight, indices, -1, scale_grad_by_freq))
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(-1)
    marks = offsets.new_zeros(indices.shape[0] + 1).index_add(0, offsets, torch.ones_like(offsets))
    bags = marks[:-1].cumsum(0) - 1  # a further bag takes what belongs to none
    bags = bags if padding_idx is None else bags.masked_fill(indices == padding_idx % weight.shape[0], count)
    places, results = bags.unsqueeze(-1).expand(rows.shape), rows.new_zeros(count + 1, rows.shape[1])
    if mode == 2:  # the first of equal elements takes all the gradient
        largest = results.scatter_reduce(0, places, rows.detach(), "amax", include_self=False)
        order = torch.arange(last := rows.shape[0]).unsqueeze(-1).masked_fill(rows < largest[bags], last)
        firsts = torch.full_like(results, last, dtype=torch.int64).scatter_reduce(0, places, order, "amin")
        results = with_gradient_of(lambda: functional.pad(rows, (0, 0, 0, 1)).gather(0, firsts), largest)
    else:
        results = results.scatter_reduce(0, places, rows, "mean" if mode else "sum", include_self=False)
    return results[:count].to(weight.dtype), None, None, None


@decomposition("_embedding_bag _embedding_bag_forward_only")
def embedding_bag_of_graphs(*args: Any) -> tuple[Tensor, None, None, None]:
    """Takes a `padding_idx`, the ninth argument, that is -1 for none."""
    return embedding_bag(*args[:8], *(index for index in args[8:] if index >= 0))


def _flat_at_bounds(op: internals.Operator, *args: Any) -> Any:
    """Runs torch's decomposition, with no gradient where a clamped value equals its bound, as in its kernel."""
    decompose = internals.decomposition_of(op)
    assert decompose
    with tiles.ties_to("second"):
        return decompose(*args)


decomposition("grid_sampler_2d")(functools.partial(_flat_at_bounds, aten.grid_sampler_2d.default))
decomposition("multi_margin_loss")(functools.partial(_flat_at_bounds, aten.multi_margin_loss.default))


@decomposition("multilabel_margin_loss_forward")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    require(
        (target >= -1) & (target < torch.atleast_1d(x).shape[-1]), "a class of multilabel_margin_loss is out of range"
    )
    loss, is_target = _flat_at_bounds(aten.multilabel_margin_loss_forward.default, x, target, reduction)
    return loss, is_target


@decomposition("upsample_linear1d.vec")
def upsample_linear1d(
    x: Tensor, size: Sequence[int] | None, align_corners: bool, scales: Sequence[float] | None
) -> Tensor:
    """Takes the place of torch's composite, which unlike those of the other ranks has no version for dynamic sizes."""
    scale: Any = scales[0] if scales else None
    return aten.upsample_linear1d.default(x, size or [torch.sym_int(x.shape[-1] * scale)], align_corners, scale)


def _triangle(x: Tensor) -> Tensor:
    return (1 - x).clamp(min=0)


def _cubic(x: Tensor) -> Tensor:
    """Returns Keys's cubic filter with a = -1/2, at distances that are not negative."""
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2).masked_fill(x >= 2, 0)


def _antialiased(
    window: Callable[[Tensor], Tensor],
    x: Tensor,
    size: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    """Resizes each axis by a matmul with the filter's weights. The filter widens as the image shrinks."""
    result = x if x.dtype is torch.float64 else x.float()
    for count, factor in zip(size[::-1], (scales_w, scales_h), strict=True):
        length = torch.scalar_tensor(extent := result.shape[-1], dtype=result.dtype)
        if align_corners:
            scale = (length - 1) / (count - 1) if count > 1 else length * 0
        else:
            scale = torch.full_like(length, 1 / factor) if factor else length / count
        centres = (torch.arange(count, dtype=result.dtype) + 0.5) * scale
        weights = window(((torch.arange(extent).unsqueeze(-1) + 0.5 - centres) / scale.clamp(min=1)).abs())
        sums = weights.sum(0)
        resized = result @ (weights / sums.masked_fill(sums == 0, 1))
        result = (resized if x.is_floating_point() else (resized + 0.5).floor().clamp(0, 255)).mT
    return result.to(x.dtype)


decomposition("_upsample_bilinear2d_aa.default")(functools.partial(_antialiased, _triangle))
decomposition("_upsample_bicubic2d_aa.default")(functools.partial(_antialiased, _cubic))


def _sampled_place(at: Tensor, extent: int, padding_mode: int, align_corners: bool) -> Tensor:
    """Returns coordinates from -1 to 1 as positions. Mode 1 clamps them to the axis, and mode 2 reflects them."""
    at = (at + 1) / 2 * (extent - 1) if align_corners else ((at + 1) * extent - 1) / 2
    if padding_mode == 2:
        start, span = (0.0, extent - 1) if align_corners else (-0.5, extent)
        period = torch.scalar_tensor(2 * span, dtype=at.dtype).clamp(min=1)
        at = span - ((at - start).abs().fmod(period) - span).abs() + start
    return torch.where(at <= 0, 0, torch.where(at >= extent - 1, extent - 1, at)) if padding_mode else at


@decomposition("grid_sampler_3d")
@computed_in(torch.float32)
def grid_sampler_3d(x: Tensor, grid: Tensor, mode: int, padding_mode: int, align_corners: bool) -> Tensor:
    choices: list[list[tuple[Tensor, Any]]] = []  # for each axis, the neighbours and their weights
    for extent, coordinate in zip(x.shape[2:], grid.unbind(-1)[::-1], strict=True):
        at = _sampled_place(coordinate, extent, padding_mode, align_corners)
        low = at.floor()
        pairs: list[tuple[Tensor, Any]] = [(at.round(), 1.0)] if mode else [(low, low + 1 - at), (low + 1, at - low)]
        inside = [(place >= 0) & (place < extent) for place, _ in pairs]
        choices.append(
            [(p.where(m, 0).long(), torch.where(m, w, 0.0)) for (p, w), m in zip(pairs, inside, strict=True)]
        )
    batch, channels_last = torch.arange(x.shape[0]).view(-1, 1, 1, 1), x.movedim(1, -1)
    terms = (
        channels_last[batch, d, h, w] * (a * b * c).unsqueeze(-1)
        for (d, a), (h, b), (w, c) in itertools.product(*choices)
    )
    return functools.reduce(torch.add, terms).movedim(-1, 1)


@decomposition("ctc_loss")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    """Runs the forward recurrence over the frames. State `2k + 1` is label `k`, and the even states are blanks."""
    scores = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    (frames, batch, classes), longest = scores.shape, targets.shape[-1]
    ends, counts = (torch.as_tensor(each).long().reshape(-1, 1) for each in (input_lengths, target_lengths))
    if not (ends.shape[0] == counts.shape[0] == batch and 0 <= blank < classes and targets.dim() in (1, 2)):
        value_error(f"ctc_loss takes two lengths for each of its {batch} sequences, and a blank among its classes")
    is_joined = targets.dim() == 1
    fits = (ends >= 0) & (ends <= frames) & (counts >= 0) & ((counts.sum() if is_joined else counts) <= longest)
    require(fits, "a length of ctc_loss is negative, or exceeds its tensor")
    states = torch.arange(2 * (longest if isinstance(target_lengths, Tensor) else max(target_lengths)) + 1)
    starts = counts.cumsum(0) - counts if is_joined else torch.arange(batch).unsqueeze(-1) * longest
    is_label = (states % 2 == 1) & (states < 2 * counts)
    labels = targets.flatten()[(starts + states // 2).where(is_label, 0)].long().where(is_label, blank)
    may_skip = is_label & (labels != labels.roll(2, -1))

    def step(frame: Tensor, before: Tensor) -> list[Tensor]:
        near, far = (functional.pad(before, (count, 0), value=-math.inf)[:, :-count] for count in (1, 2))
        reached = torch.stack([before, near, far.where(may_skip, -math.inf)]).logsumexp(0)
        return [torch.where(frame < ends, reached + scores.index_select(0, frame)[0].gather(-1, labels), before)]

    (last,) = repeated(frames, step, scores.new_zeros(labels.shape).where(states == 0, -math.inf))
    found = -last.where((states == 2 * counts) | (states == 2 * counts - 1), -math.inf).logsumexp(-1)
    # Torch's gradient has a term for the `log_softmax` that it expects to come before.
    is_heard = (torch.arange(frames).unsqueeze(-1) < ends.T).unsqueeze(-1)
    losses = with_gradient_of(lambda: found + scores.exp().where(is_heard, 0).sum((0, 2)), found)
    losses = losses.masked_fill(losses == math.inf, 0) if zero_infinity else losses
    if reduction == 1:
        return (losses / counts.squeeze(-1).clamp(min=1)).mean()
    return losses.sum() if reduction else losses.reshape(log_probs.shape[1:-1])
