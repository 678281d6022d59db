"""A Llama decoder. With weights narrower than FP32, a prompt meets them in BF16. All other arithmetic is FP32.

The number of tokens and the length of the cache are dynamic. `tile` is how many tokens meet a weight at once: the
kernels that take it compile twice, for prompts and for single tokens. A weight is the codes and the scales of a
`formats.Weight`. Those of all layers are stacked, so that one launch runs them all.
"""

import pypto
from pypto import DT_BF16, DT_FP32, DT_INT64, DYNAMIC, STATIC, Tensor

from .formats import dequantise

QUERIES, KEYS = 96, 256  # a tile of attention scores

Rows = Tensor([DYNAMIC, STATIC], DT_FP32)
Cache = Tensor([STATIC, STATIC, DYNAMIC, STATIC])  # layers, heads, tokens, dim


def select(index, codes, scales):
    return codes[index], None if scales is None else scales[index]


def linear(x, weight):
    """Many tokens make this a matter of arithmetic, which BF16 halves on some processors."""
    dtype = DT_BF16 if x.shape[0] > 1 and weight[0].dtype != DT_FP32 else DT_FP32
    matrix = pypto.cast(dequantise(*weight), dtype)[:, : x.shape[1]]  # a group may be padded
    return pypto.matmul(pypto.cast(x, dtype), matrix, DT_FP32, b_trans=True)


def rms_norm(x, gain, epsilon):
    mean_square = pypto.sum(x * x, -1, keepdim=True) / x.shape[-1]
    return x * pypto.rsqrt(mean_square + epsilon) * gain


def rotate(heads, cos, sin):
    low, high = heads[:, : cos.shape[0]], heads[:, cos.shape[0] :]
    return pypto.concat([low * cos - high * sin, high * cos + low * sin], -1)


def project(x, gain, w_qkv, cos, sin, keys, values, layer, epsilon, tile):
    """Puts the new tokens' keys and values in the last rows of the cache, and gives their queries.

    The heads that share a head of the cache have their queries in consecutive rows, so that one product serves them.
    """
    tokens, (_, shared, length, dim) = x.shape[0], keys.shape
    width = w_qkv[0].shape[0]
    group = width // (shared * dim) - 2
    qkv, queries = pypto.tensor([tokens, width], DT_FP32), pypto.tensor([1, shared, tokens * group, dim], DT_FP32)
    for t in pypto.loop(0, tokens, tile):
        qkv[t:, :] = linear(rms_norm(x[t : t + tile], gain, epsilon), w_qkv)
    for t in pypto.loop(tokens):
        heads, position = pypto.reshape(qkv[t], [-1, dim]), length - tokens + t
        rotated = rotate(heads[:-shared], cos[position], sin[position])
        queries[0, :, t * group :, :] = pypto.reshape(rotated[:-shared], [shared, group, dim]) * dim**-0.5
        keys[layer, :, position] = pypto.cast(rotated[-shared:], keys.dtype)
        values[layer, :, position] = pypto.cast(heads[-shared:], values.dtype)
    return queries, group


def attend(queries, group, keys, values, layer, tile):
    """Causal attention with a running softmax. The queries are those of the cache's last rows."""
    rows, (_, shared, length, dim) = queries.shape[2], keys.shape
    height = min(tile * group, QUERIES)
    past, results = length - rows // group, pypto.tensor(queries.shape, DT_FP32)
    for h in pypto.loop(shared):
        for r in pypto.loop(0, rows, height):
            q = pypto.view(queries, [1, 1, height, dim], [0, h, r, 0])
            column = [1, 1, height, 1]
            live_column, visible = [*q.valid_shape[:3], 1], (past + (r + height - 1) // group + 1).min(length)
            peak = pypto.full(column, float("-inf"), DT_FP32, valid_shape=live_column)
            total = pypto.full(column, 0.0, DT_FP32, valid_shape=live_column)
            weighted = pypto.full(q.shape, 0.0, DT_FP32, valid_shape=q.valid_shape)
            for s in pypto.loop(0, visible, KEYS):
                corner, live = [layer, h, s, 0], [1, 1, (visible - s).min(KEYS), dim]
                k = pypto.cast(pypto.view(keys, [1, 1, KEYS, dim], corner, valid_shape=live), DT_FP32)
                v = pypto.cast(pypto.view(values, [1, 1, KEYS, dim], corner, valid_shape=live), DT_FP32)
                first_row = (pypto.arange(KEYS) + (s - past)) * group  # that may see each key
                future = first_row > pypto.reshape(pypto.arange(height) + r, column)
                scores = pypto.matmul(q, k, DT_FP32, b_trans=True) + pypto.where(future, float("-inf"), 0.0)
                new_peak = pypto.maximum(peak, pypto.amax(scores, -1, keepdim=True))
                weights, decay = pypto.exp(scores - new_peak), pypto.exp(peak - new_peak)
                peak = new_peak
                total = total * decay + pypto.sum(weights, -1, keepdim=True)
                weighted = weighted * decay + pypto.matmul(weights, v, DT_FP32)
            pypto.assemble(weighted / total, [0, h, r, 0], results)
    attended = pypto.tensor([rows // group, shared * group * dim], DT_FP32)
    for t in pypto.loop(rows // group):
        attended[t] = pypto.reshape(results[0, :, t * group : (t + 1) * group], [-1])
    return attended


def feed_forward(x, attended, w_out, gain, w_gate_up, w_down, epsilon, tile):
    """Adds to `x` the projection of its attention, and then the SwiGLU network of the sum."""
    for t in pypto.loop(0, x.shape[0], tile):
        hidden = x[t : t + tile] + linear(attended[t : t + tile], w_out)
        both = linear(rms_norm(hidden, gain, epsilon), w_gate_up)
        inner = both.shape[1] // 2
        gate, up = both[:, :inner], both[:, inner:]
        x[t:, :] = hidden + linear(gate * pypto.sigmoid(gate) * up, w_down)


@pypto.frontend.jit
def embed(tokens: Tensor([DYNAMIC], DT_INT64), table: Tensor, x: Rows):
    for t in pypto.loop(tokens.shape[0]):
        x[t] = pypto.cast(table[tokens[t]], DT_FP32)


@pypto.frontend.jit
def transform(
    x: Rows,
    cos: Rows,
    sin: Rows,
    keys: Cache,
    values: Cache,
    attention_gain: Tensor,
    mlp_gain: Tensor,
    qkv: Tensor,
    qkv_scales: Tensor,
    out: Tensor,
    out_scales: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    epsilon,
    tile,
):
    """Takes `x` through every layer, in place."""
    for layer in pypto.loop(keys.shape[0]):
        w_qkv, w_out = select(layer, qkv, qkv_scales), select(layer, out, out_scales)
        w_gate_up, w_down = select(layer, gate_up, gate_up_scales), select(layer, down, down_scales)
        queries, group = project(x, attention_gain[layer], w_qkv, cos, sin, keys, values, layer, epsilon, tile)
        attended = attend(queries, group, keys, values, layer, tile)
        feed_forward(x, attended, w_out, mlp_gain[layer], w_gate_up, w_down, epsilon, tile)


@pypto.frontend.jit
def predict(x: Rows, gain: Tensor, head: Tensor, head_scales: Tensor, logits: Rows, epsilon, tile):
    for t in pypto.loop(0, x.shape[0], tile):
        logits[t:, :] = linear(rms_norm(x[t : t + tile], gain, epsilon), (head, head_scales))
