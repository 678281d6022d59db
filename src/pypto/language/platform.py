"""The chip that a program believes it runs on. Programs read it to choose their tuning options."""

from __future__ import annotations

_DEFAULT_ARCH = "DAV_2201"
_ARCHS = (_DEFAULT_ARCH, "DAV_3510", "DAV_1001")


class Platform:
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
