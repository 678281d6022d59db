"""Torch's functions on a `Tensor`. One that has no spelling goes through torch's dispatcher, to the ATen operators.

F.pixel_shuffle(x, 2)    has no spelling, so torch runs it on a wrapper of `x`          functions.py
aten.pixel_shuffle       is not in the table, so torch's decomposition of it runs         dispatch.py
aten.view, aten.permute  are spellings, and record IR                                     table.py
"""
