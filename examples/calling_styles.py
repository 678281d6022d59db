"""A transformer's feed-forward block in the three calling styles. They compile to the same code, and run as fast."""

import timeit

import torch
import torch.nn.functional as F

import pypto
from pypto import DT_FP32, DYNAMIC, STATIC, Tensor

TOLERANCE = 1e-4
TOKENS, HIDDEN, INNER = 256, 2048, 5632  # TinyLlama's
TILE = 128


def feed_forward(x, gamma, w_gate, w_up, w_down, out):
    for row in pypto.loop(0, x.shape[0], TILE):
        tile = x[row : row + TILE, :]
        normal = pypto.rms_norm(tile, gamma)
        gate = pypto.matmul(normal, w_gate, DT_FP32)
        hidden = gate * pypto.sigmoid(gate) * pypto.matmul(normal, w_up, DT_FP32)
        out[row:, :] = tile + pypto.matmul(hidden, w_down, DT_FP32)


Rows = Tensor[[DYNAMIC, STATIC], DT_FP32]


@pypto.frontend.jit
def writing(x: Rows, gamma: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, out: Rows):
    """The caller allocates the output."""
    feed_forward(x, gamma, w_gate, w_up, w_down, out)


@pypto.frontend.jit
def returning(x: Rows, gamma: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Rows:
    """The call allocates it."""
    out = Tensor(x.shape, DT_FP32)
    feed_forward(x, gamma, w_gate, w_up, w_down, out)
    return out


@pypto.jit
def wrapping(x, gamma, w_gate, w_up, w_down, out):
    """No annotations: `from_torch` says what each tensor is."""
    feed_forward(x, gamma, w_gate, w_up, w_down, out)


def call_writing(x, *weights):
    out = torch.empty_like(x)
    writing(x, *weights, out)
    return out


def call_wrapping(x, *weights):
    out = torch.empty_like(x)
    rows = [pypto.from_torch(each, dynamic_axis=[0]) for each in (x, out)]
    wrapping(rows[0], *map(pypto.from_torch, weights), rows[1])
    return out


STYLES = {"writes its output": call_writing, "returns its output": returning, "from_torch tensors": call_wrapping}


def make_inputs(small: bool) -> tuple:
    torch.manual_seed(0)
    tokens, hidden, inner = (130, 48, 80) if small else (TOKENS, HIDDEN, INNER)
    weights = [torch.randn(shape) * shape[0] ** -0.5 for shape in ((hidden, inner), (hidden, inner), (inner, hidden))]
    return torch.randn(tokens, hidden), torch.rand(hidden) + 0.5, *weights


def run(*inputs) -> list:
    return [call(*inputs) for call in STYLES.values()]


def in_pytorch(x, gamma, w_gate, w_up, w_down):
    normal = F.rms_norm(x, gamma.shape, gamma, 1e-6)
    return x + (F.silu(normal @ w_gate) * (normal @ w_up)) @ w_down


def reference(*inputs) -> list:
    return [in_pytorch(*inputs)] * len(STYLES)


if __name__ == "__main__":
    inputs = make_inputs(small=False)
    torch.testing.assert_close(run(*inputs), reference(*inputs), rtol=TOLERANCE, atol=TOLERANCE)
    print(f"feed-forward of {TOKENS} x {HIDDEN} x {INNER} matches PyTorch in each calling style")
    calls = STYLES | {"PyTorch": in_pytorch}
    rounds = [[timeit.timeit(lambda call=call: call(*inputs), number=1) for call in calls.values()] for _ in range(9)]
    for name, seconds in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"  {name:<20}{min(seconds) * 1000:.1f} ms")
