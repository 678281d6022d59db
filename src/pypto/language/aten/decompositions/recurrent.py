"""LSTM, GRU and plain recurrent layers. Each is one matmul of all the inputs, and a run-time loop over the steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pypto.language.aten.decompositions.common import repeated
from pypto.language.aten.table import decomposition

# Takes the projections of the input and of the hidden state, and then the state. Returns the next state.
Cell = Callable[..., Sequence[Tensor]]


def _lstm(of_input: Tensor, of_state: Tensor, _: Tensor, memory: Tensor) -> Sequence[Tensor]:
    take, keep, new, give = (of_input + of_state).chunk(4, -1)
    memory = keep.sigmoid() * memory + take.sigmoid() * new.tanh()
    return give.sigmoid() * memory.tanh(), memory


def _gru(of_input: Tensor, of_state: Tensor, hidden: Tensor) -> Sequence[Tensor]:
    given, held = of_input.chunk(3, -1), of_state.chunk(3, -1)
    reset, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
    new = (given[2] + reset * held[2]).tanh()
    return [new + keep * (hidden - new)]


def _pass_over(
    cell: Cell, x: Tensor, state: Sequence[Tensor], parameters: Sequence[Tensor], has_biases: bool, is_reversed: bool
) -> list[Tensor]:
    """Returns the last state of one layer in one direction, and then all of its outputs."""
    biases = parameters[2:4] if has_biases else [None, None]
    inputs = functional.linear(x.flip(0) if is_reversed else x, parameters[0], biases[0])

    def step(i: Tensor, *before: Tensor) -> list[Tensor]:
        hidden, *rest = cell(
            inputs.index_select(0, i)[0], functional.linear(before[0], parameters[1], biases[1]), *before
        )
        return [functional.linear(hidden, parameters[-1]) if len(parameters) % 2 else hidden, *rest]

    *last, outputs = repeated(x.shape[0], step, *(each.to(inputs.dtype) for each in state), with_history=True)
    return [*last, outputs.flip(0) if is_reversed else outputs]


def _layers(
    cell: Cell,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    x, directions = x.transpose(0, 1) if batch_first else x, 1 + bidirectional
    states, each = [initial] if isinstance(initial, Tensor) else initial, len(parameters) // (count * directions)
    passes: list[list[Tensor]] = []
    for layer in range(count):
        x = functional.dropout(x, dropout, train) if layer else x
        for n in range(layer * directions, (layer + 1) * directions):
            own = parameters[n * each : (n + 1) * each]
            passes.append(_pass_over(cell, x, [state[n] for state in states], own, has_biases, n % directions == 1))
        x = torch.cat([found.pop() for found in passes[-directions:]], -1)
    return x.transpose(0, 1) if batch_first else x, *(torch.stack(last) for last in zip(*passes, strict=True))


decomposition("lstm.input")(functools.partial(_layers, _lstm))
decomposition("gru.input")(functools.partial(_layers, _gru))
decomposition("rnn_tanh.input")(functools.partial(_layers, lambda a, b, _: [(a + b).tanh()]))
decomposition("rnn_relu.input")(functools.partial(_layers, lambda a, b, _: [(a + b).relu()]))
