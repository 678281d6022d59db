"""Turns a kernel's Python into IR, by running it on symbolic values. docs/architecture.md has the whole story."""
