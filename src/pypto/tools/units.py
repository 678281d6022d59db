"""Quantities as people read them."""

from __future__ import annotations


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
