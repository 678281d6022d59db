"""Operations that Ascend PyPTO calls experimental."""

from pypto.language.options import get_operation_options, set_operation_options

__all__ = ["get_operation_options", "set_operation_options"]
