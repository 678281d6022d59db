import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")

EXAMPLES = Path(__file__).parent.parent / "examples"
NAMES = [
    "calling_styles",
    "flash_attention_backward",
    "gated_delta_rule",
    "mla_prolog",
    "moe",
    "paged_attention",
    "sparse_attention",
]


def load(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def assert_within(tolerance, outputs, references):
    for actual, expected in zip(outputs, references, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_pytorch(backend, name):
    example = load(name)
    inputs = example.make_inputs(small=True)
    expected = example.reference(*inputs)  # first, since a kernel may update its inputs
    assert_within(example.TOLERANCE, example.run(*inputs), expected)


def test_the_chunked_delta_rule_is_the_recurrence():
    example = load("gated_delta_rule")
    query, key, value, beta, gate, states, starts = inputs = example.make_inputs(small=True)
    out, states = torch.empty_like(value), states.clone()
    for state, (start, end) in zip(states, itertools.pairwise(starts.tolist()), strict=True):
        for t in range(start, end):
            q, k = F.normalize(query[t])[:, None], F.normalize(key[t])[:, None]
            state *= gate[t, :, None, None].exp()
            state += k.mT * beta[t, :, None, None] * (value[t, :, None] - k @ state)
            out[t] = (q @ state)[:, 0] / q.shape[-1] ** 0.5
    assert_within(example.TOLERANCE, example.reference(*inputs), (out, states))
