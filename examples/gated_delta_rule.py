"""The gated delta rule, a linear attention, over sequences of unequal length.

For each token, with `q` and `k` of unit length and the state `S` of its head:

    S = exp(gate) * S;   S += outer(k, beta * (v - k @ S));   out = q @ S / sqrt(dim)

The kernel takes a chunk of tokens at a time. Their updates depend on one another through a triangular system.
"""

import itertools

import torch
import torch.nn.functional as F

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC, STATIC

TOLERANCE = 1e-4
CHUNK = 128
BLOCK = 16  # the triangular blocks that are inverted row by row


def unit_rows(x):
    return x / pypto.maximum(pypto.sqrt(pypto.sum(x * x, -1, keepdim=True)), 1e-6)


def invert_blocks(lower):
    """`(I - A)^-1` for each block `A` on the diagonal of a strictly lower triangle, all by one forward substitution."""
    count = CHUNK // BLOCK
    pypto.set_vec_tile_shapes(count, BLOCK, BLOCK)
    blocks = pypto.concat([pypto.unsqueeze(lower[i : i + BLOCK, i : i + BLOCK], 0) for i in range(0, CHUNK, BLOCK)])
    identity = pypto.triu(pypto.tril(pypto.ones(count, BLOCK, BLOCK)))
    inverse = identity[:, :1, :]
    for i in range(1, BLOCK):
        factors = pypto.transpose(blocks[:, i : i + 1, :i], 1, 2)
        inverse = pypto.concat([inverse, identity[:, i : i + 1, :] + pypto.sum(inverse * factors, 1, keepdim=True)], 1)
    return [inverse[i] for i in range(count)]


def invert(lower):
    """`(I - lower)^-1`, by joining the inverses of neighbouring blocks until one is left."""
    inverses = invert_blocks(lower)
    while len(inverses) > 1:
        size, joined = inverses[0].shape[0], []
        pypto.set_vec_tile_shapes(size, size)
        for i in range(0, len(inverses), 2):
            top, bottom, at = inverses[i], inverses[i + 1], i * size
            corner = bottom @ lower[at + size : at + 2 * size, at : at + size] @ top
            halves = [pypto.concat([top, pypto.zeros(size, size)], 1), pypto.concat([corner, bottom], 1)]
            joined.append(pypto.concat(halves, 0))
        inverses = joined
    return inverses[0]


def load_chunk(source, first, live, head, width):
    """One head's part of a chunk. Past the end of the sequence it is zero, which leaves the state alone."""
    return pypto.fillpad(pypto.view(source, [CHUNK, width], [first, head * width], valid_shape=[live, width]))


@pypto.frontend.jit(runtime_options={"stitch_function_max_num": 32})
def gated_delta_rule(
    query: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_FP32),  # [tokens, heads, dim]
    key: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_FP32),
    value: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_FP32),
    beta: pypto.Tensor([DYNAMIC, STATIC], DT_FP32),  # [tokens, heads]
    gate: pypto.Tensor([DYNAMIC, STATIC], DT_FP32),
    states: pypto.Tensor([DYNAMIC, STATIC, STATIC, STATIC], DT_FP32),  # [batch, heads, dim, dim]
    starts: pypto.Tensor([DYNAMIC], DT_INT32),  # [batch + 1]: each sequence's first token, and the total
    out: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_FP32),
    final_states: pypto.Tensor([DYNAMIC, STATIC, STATIC, STATIC], DT_FP32),
):
    tokens, heads, dim = query.shape
    *flat, out_rows = [pypto.reshape(x, [tokens, heads * dim], inplace=True) for x in (query, key, value, out)]
    pypto.set_cube_tile_shapes([128, 128], [128, 128], [128, 128])

    for b in pypto.loop(states.shape[0], name="sequences", idx_name="b"):
        start, end = starts[b], starts[b + 1]
        for h in pypto.loop(heads, name="heads", idx_name="h", parallel=True):
            pypto.set_vec_tile_shapes(128, 128)
            state = states[b, h]
            for t in pypto.loop(start, end, CHUNK, name="chunks", idx_name="t"):
                live = (end - t).min(CHUNK)
                q, k, v = [load_chunk(x, t, live, h, dim) for x in flat]
                q, k = unit_rows(q) * dim**-0.5, unit_rows(k)
                rate = load_chunk(beta, t, live, h, 1)
                log_decay = pypto.cumsum(load_chunk(gate, t, live, h, 1), 0)
                decay, last = pypto.exp(log_decay), log_decay[CHUNK - 1 :, :]
                between = pypto.tril(pypto.exp(log_decay - pypto.transpose(log_decay, 0, 1)))

                solver = invert(pypto.tril(pypto.matmul(k * rate, k, DT_FP32, b_trans=True) * between, -1) * -1.0)
                pypto.set_vec_tile_shapes(128, 128)
                updates = solver @ ((v - (k * decay) @ state) * rate)
                result = (q * decay) @ state + (pypto.matmul(q, k, DT_FP32, b_trans=True) * between) @ updates
                out_rows[t:, h * dim :] = pypto.view(result, [CHUNK, dim], [0, 0], valid_shape=[live, dim])
                learnt = pypto.matmul(k * pypto.exp(last - log_decay), updates, DT_FP32, a_trans=True)
                state[:] = state * pypto.exp(last) + learnt
            final_states[b, h] = state


def make_inputs(small: bool) -> tuple:
    torch.manual_seed(0)
    heads, dim, lengths = (2, 24, [1, 128, 150]) if small else (8, 128, [1024, 700, 324])
    tokens, starts = sum(lengths), torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    beta, gate = torch.rand(tokens, heads), torch.rand(tokens, heads) / -10
    return *torch.randn(3, tokens, heads, dim), beta, gate, torch.randn(len(lengths), heads, dim, dim), starts


def run(query, key, value, beta, gate, states, starts) -> tuple:
    outputs = torch.empty_like(value), torch.empty_like(states)
    gated_delta_rule(query, key, value, beta, gate, states, starts, *outputs)
    return outputs


def reference(query, key, value, beta, gate, states, starts) -> tuple:
    query, key = F.normalize(query, dim=-1, eps=1e-6) * query.shape[-1] ** -0.5, F.normalize(key, dim=-1, eps=1e-6)
    by_head = [x.transpose(0, 1) for x in (query, key, value, beta[..., None], gate[..., None])]
    results, final_states = [], []
    for state, (start, end) in zip(states, itertools.pairwise(starts.tolist()), strict=True):
        for q, k, v, rate, log_decay in zip(*(x[:, start:end].split(64, 1) for x in by_head), strict=True):
            log_decay = log_decay.cumsum(1)
            decay, last, between = log_decay.exp(), log_decay[:, -1:], (log_decay - log_decay.mT).exp().tril()
            system, errors = (k * rate) @ k.mT * between, (v - (k * decay) @ state) * rate
            updates = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
            results.append((q * decay) @ state + (q @ k.mT * between) @ updates)
            state = state * last.exp() + (k * (last - log_decay).exp()).mT @ updates
        final_states.append(state)
    return torch.cat(results, 1).transpose(0, 1), torch.stack(final_states)


if __name__ == "__main__":
    inputs = make_inputs(small=False)
    for expected, actual in zip(reference(*inputs), run(*inputs), strict=True):
        error = (actual.float() - expected.float()).abs().max() / expected.abs().max()
        print(f"{list(actual.shape)}: largest error {error:.1e} of the largest value; {TOLERANCE:.0e} is allowed")
