"""The fine-tuning example, on a tiny random model of the real one's architecture."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

from examples.finetune.kernels import BLOCK  # noqa: E402
from examples.finetune.training import train, use_kernels  # noqa: E402


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_losses_fall_as_plain_pytorchs_do():
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 6, "num_key_value_heads": 2}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=101, num_hidden_layers=2, **sizes))
    ours, batch = use_kernels(copy.deepcopy(plain)), torch.randint(101, [2, BLOCK + 9])
    gradients = [torch.autograd.grad(x(batch, labels=batch).loss, [*x.parameters()]) for x in (ours, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-7)
    found, expected = (list(train(model, batch, 5, 1e-2)) for model in (ours, plain))
    assert found == pytest.approx(expected, abs=1e-4)
    assert found[-1] < found[0] - 0.5
