"""The forward passes of a Llama layer. Nobody wrote their backward passes."""

import pypto
from pypto import DT_FP32, DYNAMIC, STATIC, Tensor

ROWS, BLOCK = 256, 128

Rows = Tensor([DYNAMIC, STATIC], DT_FP32)
Heads = Tensor([STATIC, STATIC, DYNAMIC, STATIC], DT_FP32)  # sequences, heads, tokens, dim


@pypto.differentiable
@pypto.frontend.jit
def rms_norm(x: Rows, gain: Tensor, out: Rows, epsilon):
    for t in pypto.loop(0, x.shape[0], 16):
        rows = x[t : t + 16]
        out[t:, :] = rows * pypto.rsqrt((rows * rows).mean(-1, keepdim=True) + epsilon) * gain


@pypto.differentiable
@pypto.frontend.jit
def mlp(x: Rows, w_gate: Tensor, w_up: Tensor, w_down: Tensor, out: Rows):
    for t in pypto.loop(0, x.shape[0], ROWS):
        rows = x[t : t + ROWS]
        out[t:, :] = ((rows @ w_gate.T).silu() * (rows @ w_up.T)) @ w_down.T


@pypto.differentiable
@pypto.frontend.jit
def causal_attention(query: Heads, key: Heads, value: Heads, out: Heads, scale):
    sequences, heads, _, dim = query.shape
    for b in pypto.loop(sequences):
        for h in pypto.loop(heads):
            shared = h // (heads // key.shape[1])
            for i in pypto.loop(0, query.shape[2], BLOCK):
                q = query[b, h, i : i + BLOCK] * scale
                live = [q.valid_shape[0], 1]
                peak = pypto.full([BLOCK, 1], float("-inf"), DT_FP32, valid_shape=live)
                total = pypto.full([BLOCK, 1], 0.0, DT_FP32, valid_shape=live)
                weighted = pypto.full([BLOCK, dim], 0.0, DT_FP32, valid_shape=q.valid_shape)
                for j in pypto.loop(0, i + 1, BLOCK):
                    is_future = (pypto.arange(BLOCK) + j)[None] > (pypto.arange(BLOCK) + i)[:, None]
                    scores = (q @ key[b, shared, j : j + BLOCK].T).masked_fill(is_future, float("-inf"))
                    new_peak = pypto.maximum(peak, scores.amax(-1, keepdim=True))
                    weights, decay = (scores - new_peak).exp(), (peak - new_peak).exp()
                    peak, total = new_peak, total * decay + weights.sum(-1, keepdim=True)
                    weighted = weighted * decay + weights @ value[b, shared, j : j + BLOCK]
                out[b, h, i:, :] = weighted / total
