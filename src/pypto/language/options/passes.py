"""Debugging switches of Ascend's passes, for all of them or for one. They belong to the process, not to a scope."""

from __future__ import annotations

from dataclasses import dataclass

from pypto.error import PassError
from pypto.language.enums import PassConfigKey

_defaults = dict.fromkeys(PassConfigKey, False)
_by_pass: dict[tuple[str, str, PassConfigKey], bool] = {}


@dataclass
class PassConfigs:
    """The switches of one pass."""

    printGraph: bool = False
    dumpGraph: bool = False
    dumpPassTimeCost: bool = True
    preCheck: bool = False
    postCheck: bool = False
    disablePass: bool = False
    healthCheck: bool = False


def _check(key: object, value: object, *names: object) -> None:
    if not isinstance(key, PassConfigKey):
        raise PassError(ValueError(f"the key must be a PassConfigKey, not {key!r}"))
    if not isinstance(value, bool):
        raise PassError(TypeError(f"{key} takes a bool, not {value!r}"))
    if not all(isinstance(name, str) for name in names):
        raise PassError(TypeError(f"a strategy and a pass are named by strings, not {names!r}"))


def set_pass_default_config(key: PassConfigKey, value: bool) -> None:
    _check(key, value)
    _defaults[key] = value


def get_pass_default_config(key: PassConfigKey, default_value: bool) -> bool:
    """Returns the default of a switch. Every key starts out False, so `default_value` is only checked."""
    _check(key, default_value)
    return _defaults[key]


def set_pass_config(strategy: str, identifier: str, key: PassConfigKey, value: bool) -> None:
    _check(key, value, strategy, identifier)
    _by_pass[strategy, identifier, key] = value


def get_pass_config(strategy: str, identifier: str, key: PassConfigKey, default_value: bool) -> bool:
    """Returns what `set_pass_config` chose for this pass, or else `default_value`."""
    _check(key, default_value, strategy, identifier)
    return _by_pass.get((strategy, identifier, key), default_value)


def get_pass_configs(strategy: str, identifier: str) -> PassConfigs:
    """Returns the switches in force for a pass: its own, and the default where it has none."""
    key = PassConfigKey.KEY_DUMP_GRAPH
    return PassConfigs(dumpGraph=get_pass_config(strategy, identifier, key, _defaults[key]))
