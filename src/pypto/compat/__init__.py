"""What is here only because programs were written for Ascend PyPTO and its earlier releases. Mostly tables."""

from __future__ import annotations

from types import ModuleType

from pypto.compat import keywords, modules, retired_options


def install(package: ModuleType) -> None:
    """Adds all of it to `pypto`, once that has its own names."""
    retired_options.install()
    keywords.install(package)
    modules.install(package)
