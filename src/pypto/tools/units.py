"""Formats sizes, durations, counts and tables."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:,.1f} GiB"


def duration(nanoseconds: float) -> str:
    unit, scale = ("s", 1e9) if nanoseconds >= 1e9 else ("ms", 1e6) if nanoseconds >= 1e6 else ("us", 1e3)
    return f"{nanoseconds / scale:.2f} {unit}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def columns(rows: Sequence[Sequence[str]], to_the_left: Collection[int]) -> Iterator[str]:
    """Yields an indented table. Columns are aligned to the right unless their number is given."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(widths[n]) if n in to_the_left else cell.rjust(widths[n]) for n, cell in enumerate(row))
        yield "  " + "  ".join(cells).rstrip()
