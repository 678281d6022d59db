"""`UNKNOWN`, which a probe reads in place of a value that Python would compute afresh at each call, as the time is."""

from __future__ import annotations

from typing import Any, NoReturn

from pypto.error import runtime_error


class Unknown:
    """A value that absorbs all arithmetic, and that makes a branch on it a run-time one.

    So a kernel that records the same program with it as with the real value does not depend on that value.
    """

    def _same(self, *_: object, **__: object) -> Any:
        return self

    def _refuse(self) -> NoReturn:
        runtime_error("the kernel depends on a value that is known only when it is called")

    __call__ = __getitem__ = __enter__ = __neg__ = __abs__ = __round__ = _same
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _same
    __bool__ = __iter__ = __hash__ = _refuse

    def __exit__(self, *_: object) -> None:
        """Swallows no exception, like the file that this may stand for."""

    # For `%` and for code that is not rewritten. No real value is like these.
    def __float__(self) -> float:
        return -1.2345e300

    def __int__(self) -> int:
        return -(1 << 61) + 12345

    def __format__(self, spec: str) -> str:
        return str(self)


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]:
    setattr(Unknown, f"__{_name}__", Unknown._same)
    setattr(Unknown, f"__r{_name}__", Unknown._same)

UNKNOWN: Any = Unknown()
