"""Reads `differences.toml` and `spellings.toml`, from which come the checker's findings and `docs/differences.md`."""

from __future__ import annotations

import functools
import inspect
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pypto.language import ops


@dataclass(frozen=True)
class Difference:
    """One way in which the two languages part. The comment atop `differences.toml` describes the fields."""

    section: str
    case: str
    name: str = ""
    on_ascend: str = ""
    here: str = ""
    example: str = ""
    portable: str = ""
    kind: str = "limit"

    def message(self, name: str) -> str:
        case = self.case.format(name=name)
        return f"on Ascend PyPTO, {case} {self.on_ascend}" if self.on_ascend else f"Ascend PyPTO refuses {case}"

    @property
    def advice(self) -> str:
        return _replacement(self.example, self.portable)


class Rewording(NamedTuple):
    """A use of torch's operators of these names, and the same in PyPTO's operations."""

    names: list[str]
    example: str
    portable: str


def _table(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))


@functools.cache
def rows() -> dict[str, Difference]:
    sections = _table("differences.toml").items()
    return {key: Difference(section, **fields) for section, table in sections for key, fields in table.items()}


@functools.cache
def spellings() -> list[Rewording]:
    return [Rewording(names.split(), *codes) for names, *codes in _table("spellings.toml")["rows"]]


def _replacement(example: str, portable: str) -> str:
    if "\n" not in example + portable:
        return f"In place of `{example}`, write `{portable}`"
    old, new = (re.sub(r"(?m)^( *)(.+)", r"  \1`\2`", code) for code in (example, portable))
    return f"In place of\n{old}\nwrite\n{new}"


def advice_for_spelling(name: str) -> str:
    """Returns how Ascend spells torch's operator. One that works in place is taken for its pure form."""
    pure = name if name in vars(ops)["__all__"] else name.removesuffix("_")
    lines = [_replacement(each.example, each.portable) for each in spellings() if pure in each.names]
    if pure in vars(ops)["__all__"]:
        parameters = inspect.signature(getattr(ops, pure)).parameters.values()
        required = ", ".join(each.name for each in parameters if each.default is each.empty)
        lines.insert(0, f"Write `pypto.{pure}({required})`")
    if lines and pure != name:
        lines.append("Store the result with `x[:] = ...`")
    outside = f"Ascend has none. Let torch run it between two kernels: `first(x, y); second({name}(y), out)`"
    return "\n".join(lines) or outside
