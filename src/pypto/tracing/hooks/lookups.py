"""Python's `in`, `d[key]` and `==` of sequences, where the key or the items are known only at run time."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Mapping, Set, ValuesView
from typing import Any

import numpy as np
import torch

from pypto.ir import expr as ex
from pypto.language import checks
from pypto.language.recording import note_extension
from pypto.language.scalars import integers
from pypto.language.scalars.floats import is_run_time
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor.sizes import Sizes
from pypto.language.tensor.tensor import Tensor
from pypto.tracing.control_flow.places import leaves
from pypto.tracing.control_flow.statements import choose, identical
from pypto.tracing.control_flow.texts import message_of
from pypto.tracing.control_flow.trace import active
from pypto.tracing.introspection import UNBOUND

_SEQUENCES = (list, tuple, range, collections.deque, ValuesView)


def is_run_time_key(key: object) -> bool:
    trace = active()
    return any(is_run_time(leaf) or (trace is not None and leaf in trace.optionals) for leaf in leaves(key))


def contains(key: Any, container: Any) -> Any:
    """Returns `key in container`, as a run-time 0 or 1 if it cannot be known."""
    if isinstance(key, Tensor) and isinstance(container, _SEQUENCES) and all(size == 1 for size in key.shape):
        key = key if any(isinstance(each, Tensor) for each in container) else key.item()
    if isinstance(container, range):
        if isinstance(key, SymbolicScalar) and not key.is_quotient:
            steps, size = (to_expr(key) - container.start) * (1 if container.step > 0 else -1), abs(container.step)
            is_inside = ex.minimum(ex.is_nonneg(steps), ex.at_most(steps, ex.as_expr((len(container) - 1) * size)))
            return SymbolicScalar.of(ex.minimum(is_inside, ex.is_zero(steps % size)))
        has_run_time_items = False
    elif isinstance(container, Tensor):
        return (container == key).any().item() != 0
    else:
        has_run_time_items = isinstance(container, _SEQUENCES) and any(map(is_run_time_key, container))
    if not (is_run_time_key(key) or has_run_time_items):
        return key in container
    if isinstance(container, torch.Tensor | np.ndarray):
        container = container.flatten().tolist()
    if not isinstance(container, (*_SEQUENCES, Set, Mapping)):
        return key in container
    note_extension("membership")
    return functools.reduce(integers.max, (equal(key, each) for each in container), SymbolicScalar(0)) != 0


def item(table: Mapping[Any, Any], key: Any, default: Any = UNBOUND) -> Any:
    """Returns `table[key]`, or with a `default` `table.get(key, default)`, for a run-time key."""
    if default is UNBOUND and hasattr(table, "__missing__"):
        default = 0 if isinstance(table, collections.Counter) else table[key]  # which refuses such a key
    is_there, result = contains(key, table), default
    if default is UNBOUND:
        checks.require(to_expr(is_there), KeyError, *message_of(*leaves(key)))
    for each, value in table.items():
        first, others = (functools.partial(operator.getitem, (value, result), n) for n in (0, 1))
        result = value if result is UNBOUND else choose(equal(key, each), first, others)
    return 0 if result is UNBOUND else result


def equal(a: Any, b: Any) -> Any:
    """Returns `a == b` as a 0 or a 1, which for sequences may depend on run-time items."""
    if type(a) in (list, Sizes) or isinstance(a, tuple):
        kind = list | tuple if Sizes in (type(a), type(b)) else list if type(a) is list else tuple
        is_alike = isinstance(b, list | tuple) and isinstance(b, kind) and len(a) == len(b)
        return functools.reduce(integers.min, map(equal, a, b), SymbolicScalar(1)) if is_alike else 0
    if a is None or b is None:
        return identical(a, b)
    if a is b and isinstance(a, Tensor):
        return 1
    same = a == b
    same = same.item() if isinstance(same, Tensor) else same if isinstance(same, SymbolicScalar) else int(bool(same))
    first, second = identical(a, None), identical(b, None)
    return (
        SymbolicScalar.tenary(integers.max(first, second), integers.min(first, second), same)
        if is_run_time_key((first, second))
        else same
    )
