"""PyTorch's operators, methods and functions on a `Tensor`, made of the operations. A family a file.

Each *spelling* gives what torch would give on the valid corners of its operands. `table.py` says how to add one.
"""

from pypto.language.torch_spellings import (
    activations,
    arithmetic,
    creation,
    factories,
    layers,
    linear_algebra,
    lookups,
    ordering,
    pieces,
    random,
    rearranging,
    reductions,
    selection,
    shapes,
    unary,
    windows,
)
