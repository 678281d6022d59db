"""Makes generated statements readable: drops what nothing uses, and writes a value that is used once in its place."""

from __future__ import annotations

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

WIDTH = 120
_REACH = 40  # lines over which a value moves, so that none stays live for much longer than it was written to
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_BRACKETS = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")


class CodeLine(NamedTuple):
    depth: int
    assigns: str | None
    text: str
    is_pure: bool = False  # and nothing else assigns its name

    @property
    def reads(self) -> list[str]:
        return [] if self.text.startswith("#") else _NAME.findall(self.text)

    def __str__(self) -> str:
        return "    " * self.depth + (f"{self.assigns} = {self.text}" if self.assigns else self.text)


def tidied(lines: Sequence[CodeLine]) -> list[str]:
    return list(map(str, _without_dead(_inlined(_without_dead(lines)))))


def _without_dead(lines: Sequence[CodeLine]) -> list[CodeLine]:
    used, kept = set[str | None](), list[CodeLine]()
    depth = 0  # of the next statement that is kept
    for line in reversed(lines):
        if line.is_pure and line.assigns not in used:
            continue
        if line.text.endswith(":") and not line.text.startswith("#") and depth <= line.depth:
            kept.append(CodeLine(line.depth + 1, None, "pass"))
        depth = depth if line.text.startswith("#") else line.depth
        used.update(line.reads)
        kept.append(line)
    return kept[::-1]


def _inlined(lines: list[CodeLine]) -> list[CodeLine]:
    uses = Counter(name for line in lines for name in line.reads)
    assignments: dict[str | None, list[int]] = defaultdict(list)
    for number, line in enumerate(lines):
        assignments[line.assigns].append(number)
    defined: dict[str | None, int] = {}

    def is_unchanged(first: int, number: int) -> bool:
        """Whether line `first` would compute the same at line `number`, even if a loop there goes round."""
        end = number
        while lines[number].depth > lines[first].depth < (lines[end].depth if end < len(lines) else 0):
            end += 1
        places = (assignments[name] for name in lines[first].reads)
        return all(bisect.bisect(each, first) == bisect.bisect_left(each, end) for each in places)

    for number, line in enumerate(lines):
        for name in dict.fromkeys(name for name in line.reads if name in defined):
            source = lines[first := defined[name]]
            is_near = uses[name] == 1 and source.depth == line.depth and number - first <= _REACH
            if (is_near or source.text.isidentifier()) and is_unchanged(first, number):
                longer = line._replace(text=_substituted(line.text, name, source.text))
                if len(str(longer)) <= WIDTH or source.text.isidentifier():
                    uses[source.text] += uses[name]  # if that is a name, it has more readers now
                    line = lines[number] = longer
        if line.is_pure:
            defined[line.assigns] = number
    return lines


def _substituted(text: str, name: str, value: str) -> str:
    outline = value
    while outline != (outline := _BRACKETS.sub("", outline)):
        pass

    def replacement(match: re.Match[str]) -> str:
        before, after = text[: match.start()], text[match.end() :]
        stands_alone = (not before or before.endswith(("(", ", ", "=", "if ", "return "))) and after[:1] in ",):"
        return value if stands_alone or " " not in outline else f"({value})"

    return re.sub(rf"(?<![\w.]){name}\b", replacement, text)
