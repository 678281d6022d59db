"""Rewrites a function's source so that its control flow, and its uses of Python objects, call our hooks."""
