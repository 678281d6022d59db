"""Semantic labels: names for stretches of a kernel. They are scoped like any other setting."""

from __future__ import annotations

from pypto.language.options.stack import lookup, store


def set_semantic_label(label: str) -> None:
    """Names the operations that follow."""
    store({"semantic_label": label})


def current_label() -> str:
    """The label in force, or an empty string."""
    label: str = lookup("semantic_label")
    return label
