"""Formatted texts that show run-time numbers, as the message of an `assert` may."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from pypto.error import runtime_error
from pypto.ir.expr import Expr
from pypto.language import recording
from pypto.language.scalars.floats import is_run_time
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.scalars.positions import to_expr
from pypto.tracing.control_flow.places import map_leaves

_MARK = 7_310_582_946


def is_unknown(value: object) -> bool:
    """Whether a value is a number that cannot be formatted yet."""
    return is_run_time(value) and not recording.evaluator()


class Text(str):
    """A formatted text with run-time numbers among its `parts`. A check's message shows the integers' values."""

    parts: tuple[object, ...]

    @classmethod
    def of(cls, parts: Iterable[object], is_uncertain: bool = False) -> str:
        """Joins the parts. The result is a plain `str` unless it may vary at run time."""
        parts = list(parts)
        flat = tuple(x for part in parts for x in (part.parts if isinstance(part, Text) else [part]))
        if not (is_uncertain or any(isinstance(part, Text) or is_unknown(part) for part in parts)):
            return "".join(map(str, flat))
        text = cls("".join(map(str, flat)))
        text.parts = flat
        return text

    @classmethod
    def made_by(cls, formatter: Callable[..., str], /, *args: Any, **kwargs: Any) -> str:
        """Formats with an unlikely integer for each run-time number, and puts the numbers where those come out."""
        numbers = [each for each in (*args, *kwargs.values()) if is_unknown(each)]
        marks = {id(each): _MARK * 100 + position for position, each in enumerate(numbers)}
        text = formatter(*(marks.get(id(x), x) for x in args), **{k: marks.get(id(x), x) for k, x in kwargs.items()})
        pieces = re.split(rf"{_MARK}(\d\d)(?:\.0+)?", text)
        return cls.of(numbers[int(each)] if position % 2 else each for position, each in enumerate(pieces))

    @classmethod
    def derived_by(cls, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of `str` that is given such a text. A count or a truth value is refused."""
        if isinstance(result := method(*args, **kwargs), int):
            cls(method.__self__).refuse()
        return map_leaves(lambda each: cls.of([each], is_uncertain=True) if type(each) is str else each, result)

    def __add__(self, other: object) -> str:
        return Text.of([self, other]) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: object) -> str:
        return Text.of([other, self]) if isinstance(other, str) else NotImplemented

    def refuse(self) -> NoReturn:
        runtime_error(f"the text {str(self)!r} shows what may vary at run time, so it cannot be compared or looked up")

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def message_of(*values: object) -> list[str | Expr]:
    """Returns a check's message: the values, with commas between them."""
    parts = getattr(Text.of([x for value in values for x in (", ", value)][1:]), "parts", [", ".join(map(str, values))])
    return [to_expr(each) if isinstance(each, SymbolicScalar) else str(each) for each in parts]
