"""Decompositions that torch lacks, or has in a form that is slow here or has another gradient. A family a file."""

from pypto.language.aten.decompositions import (
    backward,
    indexing,
    linear_algebra,
    networks,
    recurrent,
    special,
    statistics,
    transformers,
)
