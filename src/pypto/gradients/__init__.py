"""Reverse-mode differentiation, from IR to IR. `docs/architecture.md` explains it."""

from pypto.gradients.reverse import Derivative, differentiate

__all__ = ["Derivative", "differentiate"]
