"""Finds which inputs of each layer are large, so that a quantiser can spend its precision on them."""

import torch

TOKENS = 128
FLOOR = 0.05  # of the mean, which every input is given in case the sample missed it


@torch.no_grad()
def input_importance(source) -> dict[torch.nn.Linear, torch.Tensor]:
    """The mean square of each input. Much the same few are large whatever the text, so random tokens will do."""
    found = {}

    def record(linear, inputs):
        squares = inputs[0][0, 1:].float().square().mean(0)  # the first position is unlike all the others
        found[linear] = squares + FLOOR * squares.mean()

    linears = [module for module in source.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [linear.register_forward_pre_hook(record) for linear in linears]
    try:
        source(torch.randint(source.config.vocab_size, [1, TOKENS], generator=torch.Generator().manual_seed(0)))
    finally:
        for hook in hooks:
            hook.remove()
    return found
