"""Options: scoped settings and tile shapes, and the few settings that belong to the whole process."""

from typing import TYPE_CHECKING

from pypto.language.options.groups import *
from pypto.language.options.passes import *
from pypto.language.options.process import *
from pypto.language.options.records import ConvTile, CubeTile, TileL0Info, TileL1Info
from pypto.language.options.scopes import get_current_scope, options, set_options
from pypto.language.options.stack import *

if not TYPE_CHECKING:  # a type checker would take a computed list for an empty one
    # `pypto` has each getter and setter, except those of `pypto.experimental` and `pypto.pypto_impl`.
    _ACCESSORS = {name for name in dir() if name.startswith(("get_", "set_", "reset_"))}
    _ACCESSORS -= {"get_operation_options", "set_operation_options", "set_defaults"}
    __all__ = sorted(_ACCESSORS | {"ConvTile", "CubeTile", "PassConfigs", "options"})
