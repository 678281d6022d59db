"""What Dynamo cannot do before torch 2.13, done through its private parts. `make test-oldest` tests this."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch._dynamo.comptime import comptime

IS_IN_USE = torch.__version__ < "2.13"

_noted: list[str] = []


def object_at(address: int) -> Any:
    """Returns the object with this id. Dynamo passes a constant function no object, but it passes and guards an id."""
    return ctypes.cast(address, ctypes.py_object).value


def attributes(value: object) -> dict[str, object]:
    """Replaces `vars`, which Dynamo cannot iterate over. It can read each attribute by name, and then guards it."""
    comptime(_note_names)
    return {name: getattr(value, name) for name in _noted_names().split() if hasattr(value, name)}


def _note_names(context: Any) -> None:
    variable = context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    effects = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
    # Dynamo also claims that a dataclass with slots has a `__dict__`.
    known = getattr(variable.value, "__dict__", getattr(variable.value, "__dataclass_fields__", ()))
    _noted.append(" ".join([*known, *effects.store_attr_mutations.get(variable, ())]))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _noted_names() -> str:
    return _noted.pop()
