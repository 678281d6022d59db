"""The weights and the KV cache of one sequence, and the order in which the kernels run."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from . import kernels

PROMPT_TILE = 512


class Layer(NamedTuple):
    attention_gain: torch.Tensor
    w_qkv: torch.Tensor
    w_out: torch.Tensor
    mlp_gain: torch.Tensor
    w_gate_up: torch.Tensor
    w_down: torch.Tensor

    @classmethod
    def of(cls, layer) -> "Layer":
        attention, mlp = layer.self_attn, layer.mlp
        return cls(
            _gain(layer.input_layernorm),
            _weight(attention.q_proj, attention.k_proj, attention.v_proj),
            _weight(attention.o_proj),
            _gain(layer.post_attention_layernorm),
            _weight(mlp.gate_proj, mlp.up_proj),
            _weight(mlp.down_proj),
        )


def _gain(norm) -> torch.Tensor:
    return norm.weight.detach().float()[None]


def _weight(*linears) -> torch.Tensor:
    """Layers that read the same input, as one."""
    if any(linear.bias is not None for linear in linears):
        raise ValueError("the kernels add no biases, and this model has them")
    weights = [linear.weight.detach().float() for linear in linears]
    return torch.cat(weights) if len(weights) > 1 else weights[0]


def _tile(tokens: int) -> int:
    return 1 if tokens == 1 else PROMPT_TILE


class Llama:
    """Takes its weights from a `transformers.LlamaForCausalLM`, and never runs it."""

    def __init__(self, source, capacity: int):
        config, body = source.config, source.model
        if config.model_type != "llama" or config.hidden_act != "silu":
            raise ValueError(f"the kernels are for llama with silu, not {config.model_type} with {config.hidden_act}")
        if body.rotary_emb.rope_type not in ("default", "linear", "llama3"):
            raise ValueError(f"{body.rotary_emb.rope_type} rotary embeddings are not supported")
        self.layers = [Layer.of(layer) for layer in body.layers]
        self.table = body.embed_tokens.weight.detach().float()
        self.gain, self.w_head = _gain(body.norm), _weight(source.lm_head)
        self.epsilon, self.heads, self.dim = config.rms_norm_eps, config.num_attention_heads, config.head_dim
        angles = torch.outer(torch.arange(capacity), body.rotary_emb.inv_freq.float())
        self.cos, self.sin = angles.cos(), angles.sin()
        self.cache = torch.empty(len(self.layers), 2, capacity, config.num_key_value_heads * self.dim)
        self.length = 0  # the tokens in the cache. Lowering it forgets the later ones

    def feed(self, tokens: Sequence[int], keep: int = 1) -> torch.Tensor:
        """Appends `tokens` to the sequence, and gives the logits that follow each of the last `keep`."""
        start, end = self.length, self.length + len(tokens)
        if not 0 < keep <= len(tokens) or not all(0 <= token < len(self.table) for token in tokens):
            raise ValueError(f"expected at least {max(keep, 1)} tokens, each from 0 to {len(self.table) - 1}")
        if end > len(self.cos):
            raise ValueError(f"{end} tokens do not fit in a cache of {len(self.cos)}")
        x = torch.empty(len(tokens), self.table.shape[1])
        queries, attended = torch.empty(2, len(tokens), self.heads * self.dim)
        cos, sin = self.cos[start:end], self.sin[start:end]
        constants = self.epsilon, _tile(len(tokens))
        logits = torch.empty(keep, self.w_head.shape[0])

        kernels.embed(torch.tensor(tokens), self.table, x)
        for layer, (keys, values) in zip(self.layers, self.cache[:, :, :end], strict=True):
            kernels.project(x, layer.attention_gain, layer.w_qkv, cos, sin, queries, keys, values, *constants)
            kernels.attend(queries, keys, values, attended, self.dim)
            kernels.feed_forward(attended, layer.w_out, layer.mlp_gain, layer.w_gate_up, layer.w_down, x, *constants)
        kernels.predict(x[-keep:], self.gain, self.w_head, logits, self.epsilon, _tile(keep))
        self.length = end
        return logits

    def generate(self, prompt: Sequence[int], limit: int, stop: Collection[int] = ()) -> Iterator[int]:
        """Starts a new sequence, and continues it greedily for `limit` tokens or through one of `stop`."""
        self.length, fresh = 0, prompt
        for _ in range(limit):
            token = int(self.feed(fresh).argmax())
            yield token
            if token in stop:
                return
            fresh = [token]
