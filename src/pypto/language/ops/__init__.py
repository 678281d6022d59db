"""The operations, a family a file."""

from pypto.language.ops import indexing as indexing
from pypto.language.ops.movement import assemble, atomic_add, clone, reshape, unsqueeze, view

__all__ = ["assemble", "atomic_add", "clone", "reshape", "unsqueeze", "view"]
