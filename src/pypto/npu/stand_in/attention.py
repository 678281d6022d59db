"""Ascend's four attention operators. Inside this module, operands are `[..., heads, positions, width]`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto.npu import internals
from pypto.npu.stand_in.arguments import integers, matmul, refuse, require, unserved

Lengths = Sequence[int] | Tensor | None

MAX = 2**31 - 1
_COMPRESSED = 2048  # the side of the causal mask that stands for any other

# Each layout's axes, with H split into N and D, in the order that gives `[B, N, S, D]`.
_ORDERS = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3), "TND": (1, 0, 2)}

_PROMPT_UNSERVED = "deq_scale1 quant_scale1 deq_scale2 quant_scale2 quant_offset2"
_INCREMENTAL_UNSERVED = """antiquant_scale antiquant_offset dequant_scale1 quant_scale1 dequant_scale2 quant_scale2
    quant_offset2 kv_padding_size"""
_INFER_UNSERVED = f"""{_INCREMENTAL_UNSERVED} key_antiquant_scale key_antiquant_offset value_antiquant_scale
    value_antiquant_offset query_padding_size key_shared_prefix value_shared_prefix actual_shared_prefix_len
    key_rope_antiquant_scale antiquant_mode key_antiquant_mode value_antiquant_mode"""


def _heads_first(x: Tensor, layout: str, heads: int) -> Tensor:
    if not x.is_floating_point() or x.element_size() == 1:
        raise unserved(f"attention on {x.dtype}")
    require(x.dim() == len(layout), f"a tensor in the layout {layout} has {len(layout)} axes, not {x.dim()}")
    if "H" in layout:
        require(heads and x.shape[-1] % heads == 0, f"{heads} heads do not divide a width of {x.shape[-1]}")
        x = torch.unflatten(x, -1, (heads, -1))
    x = x.permute(_ORDERS[layout])
    require(x.shape[-3] == heads, f"a tensor has {x.shape[-3]} heads, and the arguments say {heads}")
    return x


def _laid_out(x: Tensor, layout: str) -> Tensor:
    x = x.movedim(tuple(range(x.dim())), _ORDERS[layout]).contiguous()
    return x.flatten(-2) if "H" in layout else x


class _Window(NamedTuple):
    """A `sparse_mode`, and how many keys before and after its own a query sees."""

    mode: int
    pre: int = MAX
    next: int = MAX

    def require_served(self, mask: Tensor | None) -> None:
        if self.mode not in range(5):
            raise unserved(f"sparse_mode {self.mode}, but 0 to 4")
        if mask is None:
            return
        require(mask.dtype in (torch.bool, torch.uint8, torch.int8), "a mask is bool, uint8 or int8, and true hides")
        if self.mode >= 2 and mask.shape[-2:] != (_COMPRESSED, _COMPRESSED):
            is_causal = (mask.bool() == torch.ones_like(mask, dtype=torch.bool).triu(1)).all()
            internals.require_true(is_causal, "with sparse_mode 2 to 4, the mask is true just above its diagonal")

    def hidden(self, mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
        """Returns which keys each query does not see. Only the top left corner of `mask` counts."""
        if mask is None:
            return None
        rows, columns = q.shape[-2], k.shape[-2]
        ahead = torch.arange(columns, device=q.device) - torch.arange(rows, device=q.device).unsqueeze(1)
        if self.mode >= 3:
            ahead = ahead - (columns - rows)
        if self.mode in (2, 3):
            return ahead > 0
        outside = (ahead < -self.pre) | (ahead > self.next)
        if self.mode == 4:
            return outside
        hidden = _corner(mask, q, k, "the mask").bool()
        if self.mode == 0 and (self.pre < rows - 1 or self.next < columns - 1):
            message = "the mask shows keys outside the window, which Ascend may skip. Widen it, or pass sparse_mode=1"
            internals.require_true((hidden | ~outside).all(), message)
        return hidden


def _corner(x: Tensor, q: Tensor, k: Tensor, what: str) -> Tensor:
    """Returns the part of a mask or a bias that these queries and keys use. One row serves all queries."""
    rows, columns = q.shape[-2], k.shape[-2]
    is_enough = (x.shape[-2] == 1 or x.shape[-2] >= rows) and x.shape[-1] >= columns
    require(is_enough, f"{what} needs a row for each query, and a column for each key")
    return x[..., :rows, :columns]


class _Attended(NamedTuple):
    """The FP32 output, and for each query its greatest score and the sum of its weights."""

    out: Tensor
    peak: Tensor
    total: Tensor


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    bias: Tensor | None,
    hidden: Tensor | None,
    dropout: tuple[float, torch.Generator] | None = None,
) -> _Attended:
    """Computes `softmax(scale * q @ kᵀ + bias) @ v`. A query that sees no key gives zeros."""
    require(q.shape[-3] % k.shape[-3] == 0, "the number of key heads must divide that of query heads")
    k, v = [x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v)]
    scores = matmul(q, k.mT) * scale
    if bias is not None:
        scores = scores + bias.expand_as(scores)
    if hidden is not None:
        scores = scores.masked_fill(hidden.expand_as(scores), -torch.inf)
    peak = F.pad(scores.detach(), (0, 1), value=-torch.inf).amax(-1, keepdim=True)  # there may be no key
    weights = (scores - peak.masked_fill(peak == -torch.inf, 0)).exp()
    total = weights.sum(-1, keepdim=True)
    if dropout:
        keep_prob, generator = dropout
        weights = weights * (torch.rand(weights.shape, generator=generator, device=q.device) < keep_prob) / keep_prob
    return _Attended(matmul(weights, v) / total.masked_fill(total == 0, 1), peak, total.detach())


def _spans(totals: Lengths, x: Tensor) -> list[slice]:
    """Returns where each sequence lies in a `TND` tensor, by running totals. Zeros at their end are unused."""
    ends = integers(totals)
    require(ends, "the layout TND needs the lengths of the queries and of the keys, as running totals")
    assert ends
    used = max((number + 1 for number, end in enumerate(ends) if end), default=0)
    spans = [slice(*pair) for pair in itertools.pairwise([0, *ends[:used]])]
    is_in_order = all(each.start <= each.stop <= x.shape[-2] for each in spans)
    require(is_in_order, f"in the layout TND, lengths are running totals of at most {x.shape[-2]}, not {ends}")
    return spans + [slice(0, 0)] * (len(ends) - used)


def _padded(x: Tensor, length: int) -> Tensor:
    return F.pad(x, (0, 0, 0, length - x.shape[-2]))


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = MAX,
    next_tockens: int = MAX,
    inner_precise: int = 0,
    prefix: Lengths = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """Attention for training, on `scale * (q @ kᵀ + pse)`. Without a mask nothing is hidden, whatever `sparse_mode`.

    Returns the output, each row's greatest score and sum of weights, an empty tensor, the dropout's seed and offset,
    and the number of scores.
    """
    refuse(padding_mask=padding_mask, prefix=prefix, sink=sink, dropout_mask=dropout_mask, seed=seed, offset=offset)
    layout, window, dropout = input_layout.upper(), _Window(sparse_mode, pre_tockens, next_tockens), None
    require(layout in _ORDERS, f"the layout must be one of {', '.join(_ORDERS)}, not {input_layout!r}")
    require(0 < keep_prob <= 1, f"keep_prob must be in (0, 1], not {keep_prob}")
    require(softmax_layout == "" or softmax_layout == layout == "TND", "softmax_layout is empty, or TND in that layout")
    window.require_served(atten_mask)
    require(atten_mask is None or atten_mask.dim() in (2, 4), "the mask has 2 or 4 axes")
    q = _heads_first(query, layout, head_num)
    heads = key.shape[-1] // q.shape[-1] if "H" in layout else key.shape[layout.index("N")]
    k, v = [_heads_first(x, layout, heads) for x in (key, value)]
    if keep_prob < 1:
        seed = int(torch.randint(MAX, (), device=q.device))
        dropout = keep_prob, torch.Generator(q.device).manual_seed(seed)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> _Attended:
        return _attend(q, k, v, scale, bias, window.hidden(atten_mask, q, k), dropout)

    if layout == "TND":
        refuse(pse=pse)
        rows, columns = _spans(actual_seq_qlen, q), _spans(actual_seq_kvlen, k)
        require(len(rows) == len(columns), "actual_seq_qlen and actual_seq_kvlen must be of one length")
        parts = [attend(q[None, :, i], k[None, :, j], v[None, :, j]) for i, j in zip(rows, columns, strict=True)]
        out, *statistics = [_padded(torch.cat(each, 2)[0], len(query)) for each in zip(*parts, strict=True)]
        if not softmax_layout:  # the shape is that of TND, and each sequence's block is in the order NT
            blocks = [[x[:, i].flatten() for i in [*rows, slice(max(i.stop for i in rows), None)]] for x in statistics]
            statistics = [torch.cat(each).view(-1, head_num, 1).transpose(0, 1) for each in blocks]
        statistics = [_laid_out(x, layout) for x in statistics]
        count = head_num * sum((i.stop - i.start) * (j.stop - j.start) for i, j in zip(rows, columns, strict=True))
    else:
        require(not (integers(actual_seq_qlen) or integers(actual_seq_kvlen)), "only the layout TND takes lengths")
        if pse is not None and (pse.dim() != 4 or pse.shape[2] not in (1, q.shape[2])):
            raise unserved("a `pse` other than [B or 1, N, Sq or 1, Skv]")
        is_full = atten_mask is None or sparse_mode >= 2 or atten_mask.shape[-2:] == (q.shape[2], k.shape[2])
        require(is_full, "with sparse_mode 0 or 1, the mask has a row for each query and a column for each key")
        out, *statistics = attend(q, k, v, None if pse is None else pse.float() * scale)
        count = q.shape[0] * head_num * q.shape[2] * k.shape[2]
    peak, total = [x.repeat_interleave(8, -1) for x in statistics]
    return _laid_out(out, layout).to(query.dtype), peak, total, query.new_empty(0), seed, offset, count


def _refuse_keywords(given: dict[str, Any], known: str) -> None:
    for name in given:
        if name not in known.split():
            raise TypeError(f"this operator has no argument `{name}`")
    refuse(**given)


def _counts(lengths: Lengths, batch: int, most: int) -> list[int]:
    """Returns each row's length. There may be one for all, more than there are rows, or none."""
    counts = integers(lengths) or [most]
    counts = counts * batch if len(counts) == 1 else counts[:batch]
    require(len(counts) == batch and all(0 <= x <= most for x in counts), f"expected {batch} lengths of at most {most}")
    return counts


def _paged(pool: Tensor, layout: str, heads: int, table: Tensor, lengths: Lengths, block_size: int) -> list[Tensor]:
    """Returns each sequence's keys or values, from the blocks of a pool that its row of `table` names."""
    if not (pool.dim() == 3 or (pool.dim() == 4 and layout in ("BNSD", "TND"))):
        raise unserved(f"a pool of {pool.dim()} axes in the layout {layout}")
    pool = _heads_first(pool, "BSH" if pool.dim() == 3 else "BNSD", heads)
    size = pool.shape[2]
    require(block_size == size, f"block_size is {block_size}, and the pool's blocks have {size} rows")
    require(integers(lengths), "a block_table needs the lengths of the keys")
    counts = _counts(lengths, len(table), table.shape[1] * size)
    pages = [pool.index_select(0, row[: -(-count // size)]) for row, count in zip(table, counts, strict=True)]
    return [each.transpose(0, 1).flatten(1, 2)[:, :count] for each, count in zip(pages, counts, strict=True)]


def _row_of(x: Tensor | None, number: int) -> Tensor | None:
    return None if x is None else x[number if len(x) > 1 else 0]


def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    actual_seq_lengths_kv: Lengths = None,
    block_table: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = MAX,
    next_tokens: int = MAX,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    softmax_lse_flag: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """Attention for inference, on `scale * q @ kᵀ + pse_shift`. Returns the output, and each row's log-sum-exp."""
    _refuse_keywords(others, _INFER_UNSERVED)
    require((query_rope is None) == (key_rope is None), "query_rope and key_rope come together")
    window, ropes = _Window(sparse_mode, pre_tokens, next_tokens), query_rope is not None and key_rope is not None
    if input_layout != "TND" and not ropes and _has_one_query(query, input_layout):
        window, actual_seq_lengths = _Window(1), None
    call = _Inference(input_layout, num_heads, num_key_value_heads or num_heads, scale, window, block_table, block_size)
    queries, keys = [x for x in (query, query_rope) if x is not None], [x for x in (key, key_rope) if x is not None]
    out, lse = call.run(queries, keys, value, pse_shift, atten_mask, actual_seq_lengths, actual_seq_lengths_kv)
    return out, lse if softmax_lse_flag else lse.new_empty(0)


def npu_prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = MAX,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: Lengths = None,
    sparse_mode: int = 0,
    **others: Any,
) -> Tensor:
    """Attention over a prompt. By the default of `next_tokens`, a mask in mode 0 must be causal."""
    _refuse_keywords(others, _PROMPT_UNSERVED)
    window = _Window(sparse_mode - 10 if 10 <= sparse_mode <= 14 else sparse_mode, pre_tokens, next_tokens)
    call = _Inference(input_layout, num_heads, num_key_value_heads or num_heads, scale_value, window)
    return call.run([query], [key], value, pse_shift, atten_mask, actual_seq_lengths, actual_seq_lengths_kv)[0]


def npu_incre_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
    **others: Any,
) -> Tensor:
    """Attention for one new token. Here `actual_seq_lengths` counts keys."""
    _refuse_keywords(others, _INCREMENTAL_UNSERVED)
    is_served = input_layout in ("BSH", "BSND", "BNSD") and _has_one_query(query, input_layout)
    require(is_served, "this operator takes one query for each sequence, in the layout BSH, BSND or BNSD")
    heads = num_key_value_heads or num_heads
    call = _Inference(input_layout, num_heads, heads, scale_value, _Window(1), block_table, block_size)
    return call.run([query], [key], value, pse_shift, atten_mask, None, actual_seq_lengths)[0]


def _has_one_query(query: Tensor, layout: str) -> bool:
    return query.shape[-2 if layout.startswith("BNSD") else 1] == 1


class _Inference(NamedTuple):
    """A call of an operator for inference. Sequences go one by one, so what lies past their lengths is never read."""

    layouts: str  # the input's, and perhaps the output's
    heads: int
    key_heads: int
    scale: float
    window: _Window
    block_table: Tensor | None = None
    block_size: int = 0

    def _sequences(self, x: Tensor, heads: int, lengths: Lengths, is_paged: bool = False) -> list[Tensor]:
        layout = self.layouts.partition("_")[0]
        if is_paged and self.block_table is not None:
            return _paged(x, layout, heads, self.block_table, lengths, self.block_size)
        x = _heads_first(x, layout, heads)
        if layout == "TND":
            return [x[:, span] for span in _spans(lengths, x)]
        return [row[:, :count] for row, count in zip(x, _counts(lengths, len(x), x.shape[2]), strict=True)]

    def run(
        self,
        queries: list[Tensor],  # the query, and the part with the rotary embedding if that comes apart
        keys: list[Tensor],
        value: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        query_lengths: Lengths,
        key_lengths: Lengths,
    ) -> tuple[Tensor, Tensor]:
        if self.layouts not in ("BSH", "BSND", "BNSD", "TND", "BNSD_BSND"):
            raise unserved(f"the layout {self.layouts!r}, but BSH, BSND, BNSD, TND and BNSD_BSND")
        self.window.require_served(mask)
        require(mask is not None or self.window.mode < 2, "sparse_mode 2 to 4 needs the causal mask")
        layout, query = self.layouts.rpartition("_")[2], queries[0]
        if mask is not None and mask.dim() == 2:
            mask = mask[:, None] if layout != "TND" and _has_one_query(query, self.layouts) else mask[None]
        qs = [*zip(*[self._sequences(x, self.heads, query_lengths) for x in queries], strict=True)]
        ks = [*zip(*[self._sequences(x, self.key_heads, key_lengths, True) for x in keys], strict=True)]
        vs = self._sequences(value, self.key_heads, key_lengths, True)
        require(len(qs) == len(ks) == len(vs), f"there are {len(qs)} sequences of queries, and {len(ks)} of keys")
        outs, lses = [], []
        for number, v in enumerate(vs):
            q, k, shift = torch.cat(qs[number], -1), torch.cat(ks[number], -1), _row_of(bias, number)
            shift = None if shift is None else _corner(shift, q, k, "pse_shift").float()
            hidden = self.window.hidden(mask if self.window.mode >= 2 else _row_of(mask, number), q, k)
            out, peak, total = _attend(q, k, v, self.scale, shift, hidden)
            outs.append(out)
            lses.append(peak + total.log())
        if layout == "TND":
            out, lse = [_laid_out(_padded(torch.cat(each, 1), len(query)), layout) for each in (outs, lses)]
            return out.to(query.dtype), lse
        length = query.shape[self.layouts.index("S")]
        out, lse = [torch.stack([_padded(x, length) for x in each]) for each in (outs, lses)]
        return _laid_out(out, layout).to(query.dtype), lse
