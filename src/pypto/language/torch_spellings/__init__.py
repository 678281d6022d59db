"""PyTorch's operators, methods and functions on a `Tensor`, made of the operations. A family a file.

Each *spelling* gives what torch would give on the valid corners of its operands.
"""

from pypto.language.torch_spellings import (
    activations,
    arithmetic,
    attributes,
    creation,
    functions,
    layers,
    lookups,
    ordering,
    pieces,
    products,
    rearranging,
    reductions,
    selection,
    shapes,
    unary,
    windows,
)

attributes.install()
