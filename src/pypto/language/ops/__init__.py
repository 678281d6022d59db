"""The operations, a family a file."""

from pypto.language.ops import indexing as indexing
from pypto.language.ops.matrix import matmul, scaled_mm
from pypto.language.ops.movement import assemble, atomic_add, clone, reshape, unsqueeze, view

__all__ = ["assemble", "atomic_add", "clone", "matmul", "reshape", "scaled_mm", "unsqueeze", "view"]
