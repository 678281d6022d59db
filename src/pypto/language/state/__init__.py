"""Carried state: what a tensor or a Python name holds across a run-time loop or branch.

docs/carried-state.md follows one value through these files.
"""
