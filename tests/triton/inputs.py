import torch

from benchmarks import gpu_workloads as sizes
from benchmarks.workloads import BF16, linear_inputs, randn


def small_inputs(n):
    """Each workload's inputs. `n` scales the trip counts of its loops."""
    return {
        "swiglu": lambda: (randn(9 * n, 70), randn(9 * n, 70)),
        "softmax": lambda: (randn(70 * n, 100),),
        "layer_norm": lambda: (randn(n, 5000), randn(1, 5000), randn(1, 5000)),
        "add_rms_norm": lambda: tuple(randn(rows, 96, dtype=BF16) for rows in (19 * n, 19 * n, 1)),
        "rope": lambda: tuple(randn(3 * n, heads, 24) for heads in (5, 1, 1)),
        "moe_gate": lambda: (torch.rand(5 * n, 100).argsort(-1) / 64.0 - 2,),
        "matmul": lambda: (randn(70 * n, 33), randn(33, 67)),
        "linear_bf16": linear_inputs(130 * n, 70, 129),
        "decode_bf16": linear_inputs(4, 100, 140 * n),
        "linear_w8a8": lambda: sizes.w8a8_inputs(130 * n),
        "ffn": lambda: sizes.ffn_inputs(130 * n, 24, 70),
        "flash_attention": lambda: sizes.attention_inputs(n, 20, torch.float32),
        "flash_attention_bf16": lambda: sizes.attention_inputs(n, 20, BF16),
        "paged_decode": lambda: sizes.decode_inputs(n, n + 1),
    }
