"""Checks a function as a kernel. The line that a test expects to be blamed ends in `# <-`."""

import inspect
import linecache

import pypto


def check(body, *tensors, target=None):
    """Every parameter of `body` is a tensor, of any type."""
    body.__annotations__ = dict.fromkeys(inspect.signature(body).parameters, pypto.Tensor())
    return pypto.frontend.jit(body).check(*tensors, target=target)


def blamed(findings, kind, indices=()):
    """The one finding, which must be on a marked line."""
    assert [(each.kind, each.indices) for each in findings] == [(kind, indices)], "\n".join(map(str, findings))
    assert linecache.getline(findings[0].file, findings[0].line).endswith("# <-\n"), str(findings[0])
    return findings[0]
