"""Settings of the whole process, which no scope restores: the global configuration, the print format and the chip."""

from __future__ import annotations

from typing import Any, NamedTuple

from pypto.error import FeError
from pypto.language.options.checks import integer

_config: dict[str, Any] = {
    "simulation.accuracy_level": 1,
    "platform.enable_cost_model": False,
    "codegen.parallel_compile": 128,
}


def set_global_config(key: str, value: object) -> None:
    _config[key] = value


def get_global_config(key: str) -> Any:
    if key not in _config:
        raise FeError(RuntimeError(f"unknown global configuration key {key!r}"))
    return _config[key]


class PrintOptions(NamedTuple):
    edgeitems: int = 3
    precision: int = 4
    threshold: int = 1000
    linewidth: int = 80


_print_options = PrintOptions()


def set_print_options(*, edgeitems: int = 3, precision: int = 4, threshold: int = 10, linewidth: int = 10) -> None:
    """Sets the format of `pass_verify_print`. The last two defaults differ from the values before any call."""
    global _print_options
    given = PrintOptions(edgeitems, precision, threshold, linewidth)
    _print_options = PrintOptions(*map(integer(0), given._fields, given))


def current_print_options() -> PrintOptions:
    return _print_options


_DEFAULT_ARCH = "DAV_2201"
_ARCHS = (_DEFAULT_ARCH, "DAV_3510", "DAV_1001")


class Platform:
    """The chip that a program believes it runs on. Programs read it to choose their tuning options."""

    _npuarch = _DEFAULT_ARCH

    @property
    def npuarch(self) -> str:
        """The architecture's name. It may be assigned without `DAV_`; an unknown one selects `DAV_2201`."""
        return self._npuarch

    @npuarch.setter
    def npuarch(self, name: str) -> None:
        arch = "DAV_" + str(name).removeprefix("DAV_")
        self._npuarch = arch if arch in _ARCHS else _DEFAULT_ARCH


platform = Platform()
