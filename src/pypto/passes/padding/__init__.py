"""Keeps padding out of results, by following which elements of each tile hold data.

PyPTO makes padding valid in many ways: `bias + tile` has the valid shape of `bias`, and a reshape is wholly valid.
Those elements are zeros here, which a sum ignores and a maximum does not. `exclude_padding` runs once, as a trace ends,
and rewrites each operation that padding would change to leave it out. So it is part of a kernel's meaning.
"""

from pypto.passes.padding.exclusion import exclude_padding as exclude_padding
