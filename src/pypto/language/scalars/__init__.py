"""Run-time integers and floats, and typed constants.

Programs see `SymbolicScalar` (`integers.py`) and `SymbolicFloat` (`floats.py`). An integer's value and its arithmetic
are in `arithmetic.py`, which says where to read on.
"""
