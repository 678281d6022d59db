"""The layers of a Llama decoder, in FP32.

The number of tokens and the length of the cache are dynamic. `tile` is how many tokens meet a weight at once: the
kernels that take it compile twice, for prompts and for single tokens. Weights are `[outputs, inputs]`, as in torch.
"""

import pypto
from pypto import DT_FP32, DT_INT64, DYNAMIC, STATIC, Tensor

QUERIES, KEYS = 64, 256  # a tile of attention scores

Rows = Tensor([DYNAMIC, STATIC], DT_FP32)
Weight = Tensor([...], DT_FP32)


def linear(x, weight):
    if x.shape[0] > 1:
        return pypto.matmul(x, weight, DT_FP32, b_trans=True)
    # One token only streams the weights, and a fused multiply and sum reads them fastest.
    return pypto.reshape(pypto.sum(weight * x, -1), [1, weight.shape[0]])


def rms_norm(x, gain, epsilon):
    mean_square = pypto.sum(x * x, -1, keepdim=True) / x.shape[-1]
    return x * pypto.rsqrt(mean_square + epsilon) * gain


def rotate_into(out, row, x, cos, sin):
    """Stores at `row` the rotary embedding of each head in `[tokens, heads * dim]`, by angles `[tokens, dim / 2]`."""
    half = cos.shape[-1]
    split = [x.shape[1] // (2 * half), 2 * half]
    heads = pypto.reshape(x, [x.shape[0], *split], valid_shape=[x.valid_shape[0], *split])
    low, high = heads[:, :, :half], heads[:, :, half:]
    cos, sin = pypto.unsqueeze(cos, 1), pypto.unsqueeze(sin, 1)
    out = pypto.reshape(out, [out.shape[0], *split], inplace=True)
    # Two stores, because `concat` would make every row of the tile valid, and compute it.
    pypto.assemble(low * cos - high * sin, [row, 0, 0], out)
    pypto.assemble(high * cos + low * sin, [row, 0, half], out)


@pypto.frontend.jit
def embed(tokens: Tensor([DYNAMIC], DT_INT64), table: Weight, x: Rows):
    for t in pypto.loop(tokens.shape[0]):
        x[t:, :] = pypto.view(table, [1, table.shape[1]], [tokens[t], 0])


@pypto.frontend.jit
def project(
    x: Rows, gain: Weight, w_qkv: Weight, cos: Rows, sin: Rows, queries: Rows, keys: Rows, values: Rows, epsilon, tile
):
    """Makes the queries of the new tokens, and puts their keys and values in the last rows of the cache."""
    q_end, past = queries.shape[1], keys.shape[0] - x.shape[0]
    k_end = q_end + keys.shape[1]
    for t in pypto.loop(0, x.shape[0], tile):
        qkv = linear(rms_norm(x[t : t + tile], gain, epsilon), w_qkv)
        angles = cos[t : t + tile], sin[t : t + tile]
        rotate_into(queries, t, qkv[:, :q_end], *angles)
        rotate_into(keys, past + t, qkv[:, q_end:k_end], *angles)
        values[past + t :, :] = qkv[:, k_end:]


@pypto.frontend.jit
def attend(queries: Rows, keys: Rows, values: Rows, out: Rows, dim):
    """Causal grouped-query attention with a running softmax. The queries are those of the cache's last rows."""
    heads, past = queries.shape[1] // dim, keys.shape[0] - queries.shape[0]
    group = queries.shape[1] // keys.shape[1]
    for h in pypto.loop(heads):
        for t in pypto.loop(0, queries.shape[0], QUERIES):
            q = pypto.view(queries, [QUERIES, dim], [t, h * dim]) * dim**-0.5
            rows, visible = q.valid_shape[0], (past + t + QUERIES).min(keys.shape[0])
            peak = pypto.full([QUERIES, 1], float("-inf"), DT_FP32, valid_shape=[rows, 1])
            total = pypto.full([QUERIES, 1], 0.0, DT_FP32, valid_shape=[rows, 1])
            weighted = pypto.full([QUERIES, dim], 0.0, DT_FP32, valid_shape=[rows, dim])
            for s in pypto.loop(0, visible, KEYS):
                corner, live = [s, h // group * dim], [(visible - s).min(KEYS), dim]
                k = pypto.view(keys, [KEYS, dim], corner, valid_shape=live)
                v = pypto.view(values, [KEYS, dim], corner, valid_shape=live)
                scores = pypto.matmul(q, k, DT_FP32, b_trans=True)
                scores += pypto.triu(pypto.full([QUERIES, KEYS], float("-inf"), DT_FP32), past + t - s + 1)
                new_peak = pypto.maximum(peak, pypto.amax(scores, -1, keepdim=True))
                weights, decay = pypto.exp(scores - new_peak), pypto.exp(peak - new_peak)
                peak = new_peak
                total = total * decay + pypto.sum(weights, -1, keepdim=True)
                weighted = weighted * decay + pypto.matmul(weights, v, DT_FP32)
            out[t:, h * dim :] = weighted / total


@pypto.frontend.jit
def feed_forward(
    attended: Rows, w_out: Weight, gain: Weight, w_gate_up: Weight, w_down: Weight, x: Rows, epsilon, tile
):
    """Adds to `x` the projection of its attention, and then the SwiGLU network of the sum."""
    inner = w_down.shape[1]
    for t in pypto.loop(0, x.shape[0], tile):
        hidden = x[t : t + tile] + linear(attended[t : t + tile], w_out)
        both = linear(rms_norm(hidden, gain, epsilon), w_gate_up)
        gate, up = both[:, :inner], both[:, inner:]
        x[t:, :] = hidden + linear(gate * pypto.sigmoid(gate) * up, w_down)


@pypto.frontend.jit
def predict(x: Rows, gain: Weight, w_head: Weight, logits: Rows, epsilon, tile):
    for t in pypto.loop(0, x.shape[0], tile):
        logits[t:, :] = linear(rms_norm(x[t : t + tile], gain, epsilon), w_head)
