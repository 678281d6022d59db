"""The two ways to write a kernel: the `jit` decorator and the `function` builder."""

from pypto.frontend.decorators import dynamic, function, jit

__all__ = ["dynamic", "function", "jit"]
