"""Puts the kernels into a `transformers.LlamaForCausalLM`, and trains it."""

import types
from collections.abc import Iterator

import torch
from transformers import AttentionInterface

from . import kernels


def _norm(self, x):
    out = x.new_empty(x.shape[:-1].numel(), x.shape[-1])
    kernels.rms_norm(x.flatten(0, -2), self.weight, out, self.variance_epsilon)
    return out.view(x.shape)


def _mlp(self, x):
    out = x.new_empty(x.shape[:-1].numel(), x.shape[-1])
    kernels.mlp(x.flatten(0, -2), self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight, out)
    return out.view(x.shape)


def _attention(module, query, key, value, attention_mask, scaling, dropout=0.0, **_):
    if attention_mask is not None or dropout or query.shape[2] != key.shape[2]:
        raise ValueError("the attention kernel takes whole sequences, with no padding and no dropout")
    kernels.causal_attention(query, key, value, out := torch.empty_like(query), scaling)
    return out.transpose(1, 2), None


def use_kernels(model):
    """Changes `model` in place, and gives it back."""
    config = model.config
    if config.model_type != "llama" or config.hidden_act != "silu" or config.mlp_bias:
        raise ValueError("the kernels are for llama, with silu and no biases")
    for name, module in model.named_modules():
        if name.endswith(("norm", "mlp")):
            module.forward = types.MethodType(_norm if name.endswith("norm") else _mlp, module)
    AttentionInterface.register("pypto", _attention)
    model.set_attn_implementation("pypto")
    return model


def train(model, batch: torch.Tensor, steps: int, rate: float) -> Iterator[float]:
    """The loss before each step on `batch`, which is [sequences, tokens]."""
    optimiser = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for _ in range(steps):
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield loss.item()
