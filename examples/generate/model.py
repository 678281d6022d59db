"""The weights and the KV cache of one sequence, and the order in which the kernels run."""

from collections.abc import Collection, Iterator, Sequence

import torch

from . import kernels
from .formats import FORMATS, Weight
from .importance import input_importance

PROMPT_TILE = 512


def _gain(norm) -> torch.Tensor:
    return norm.weight.detach().float()[None]


def _tile(tokens: int) -> int:
    return 1 if tokens == 1 else PROMPT_TILE


class Llama:
    """Takes its weights from a `transformers.LlamaForCausalLM`, and stores them in one of `FORMATS`."""

    def __init__(self, source, capacity: int, weights: str = "fp32"):
        config, body = source.config, source.model
        if config.model_type != "llama" or config.hidden_act != "silu":
            raise ValueError(f"the kernels are for llama with silu, not {config.model_type} with {config.hidden_act}")
        if body.rotary_emb.rope_type not in ("default", "linear", "llama3"):
            raise ValueError(f"{body.rotary_emb.rope_type} rotary embeddings are not supported")
        if config.attention_bias or config.mlp_bias:
            raise ValueError("the kernels add no biases, and this model has them")
        if weights not in FORMATS:
            raise ValueError(f"weights must be one of {', '.join(FORMATS)}, not {weights!r}")
        dtype = FORMATS[weights]
        importance = input_importance(source) if weights == "int4" else {}

        def fused(*linears) -> Weight:
            """Layers that read the same input, as one."""
            matrix = torch.cat([linear.weight.detach().float() for linear in linears])
            return Weight.encode(matrix, dtype, importance.get(linears[0], torch.ones(matrix.shape[1])))

        attentions, mlps = [layer.self_attn for layer in body.layers], [layer.mlp for layer in body.layers]
        self.layers = (
            torch.stack([_gain(layer.input_layernorm) for layer in body.layers]),
            torch.stack([_gain(layer.post_attention_layernorm) for layer in body.layers]),
            *Weight.stack(fused(each.q_proj, each.k_proj, each.v_proj) for each in attentions),
            *Weight.stack(fused(each.o_proj) for each in attentions),
            *Weight.stack(fused(each.gate_proj, each.up_proj) for each in mlps),
            *Weight.stack(fused(each.down_proj) for each in mlps),
        )
        self.gain, self.head, self.epsilon = _gain(body.norm), fused(source.lm_head), config.rms_norm_eps
        # A token reads one row of the table, so fewer bits would gain no speed.
        self.table = body.embed_tokens.weight.detach().to(torch.float32 if weights == "fp32" else torch.bfloat16)
        angles = torch.outer(torch.arange(capacity), body.rotary_emb.inv_freq.float())
        self.cos, self.sin = angles.cos(), angles.sin()
        shape = 2, len(body.layers), config.num_key_value_heads, capacity, config.head_dim
        self.cache = torch.empty(shape, dtype=torch.float32 if weights == "fp32" else torch.float16)
        self.length = 0  # the tokens in the cache. Lowering it forgets the later ones

    def feed(self, tokens: Sequence[int], keep: int = 1) -> torch.Tensor:
        """Appends `tokens` to the sequence, and gives the logits that follow each of the last `keep`."""
        end = self.length + len(tokens)
        if not 0 < keep <= len(tokens) or not all(0 <= token < len(self.table) for token in tokens):
            raise ValueError(f"expected at least {max(keep, 1)} tokens, each from 0 to {len(self.table) - 1}")
        if end > len(self.cos):
            raise ValueError(f"{end} tokens do not fit in a cache of {len(self.cos)}")
        x, logits = torch.empty(len(tokens), self.table.shape[1]), torch.empty(keep, len(self.table))
        keys, values = self.cache[:, :, :, :end]
        kernels.embed(torch.tensor(tokens), self.table, x)
        kernels.transform(x, self.cos, self.sin, keys, values, *self.layers, self.epsilon, _tile(len(tokens)))
        kernels.predict(x[-keep:], self.gain, *self.head, logits, self.epsilon, _tile(keep))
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
