"""What records IR: tensors, scalars, loops, option scopes and the operations."""

# `Tensor` calls the operations, which make tensors. Loading them first is what lets that cycle resolve.
from pypto.language import ops as ops
from pypto.language import torch_spellings as torch_spellings
