"""The fused cells that torch's LSTM and GRU call on any device but the CPU, which therefore has no kernel for them."""

from __future__ import annotations

import torch
from torch import Tensor

from pypto.npu import internals

Bias = Tensor | None


def _biased(gates: Tensor, bias: Bias) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, input_bias: Bias = None, hidden_bias: Bias = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, input_bias: Bias = None, hidden_bias: Bias = None
) -> tuple[Tensor, Tensor]:
    reset_i, keep_i, candidate_i = _biased(from_input, input_bias).chunk(3, 1)
    reset_h, keep_h, candidate_h = _biased(from_hidden, hidden_bias).chunk(3, 1)
    candidate = (candidate_i + (reset_i + reset_h).sigmoid() * candidate_h).tanh()
    return candidate.lerp(hidden, (keep_i + keep_h).sigmoid()), hidden.new_empty(0)


def register() -> None:
    # Autograd sees through these kernels, so the last result, a workspace for a fused backward, stays empty.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        internals.register_kernel(torch.ops.aten._thnn_fused_lstm_cell.default, key, _lstm_cell)
        internals.register_kernel(torch.ops.aten._thnn_fused_gru_cell.default, key, _gru_cell)
