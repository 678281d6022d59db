"""What a backend asks of the runtime when a program communicates.

The runtime can do any exchange. Creating a tensor also gives a *table* of addresses, with which compiled code does by
itself those that need only this host's memory. An address is 0 where the runtime must be asked.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from pypto.ir.exchanges import Bank, Symmetric

# The table's rows; each bank's follows. A row has an int64 for each PE's copy, then one for waiting on one's own.
DATA, LOCK = 0, 1


def row_of(tensor: Symmetric, bank: Bank) -> int:
    return LOCK + 1 + tensor.banks.index(bank)


class _Calling(threading.local):
    # Takes an exchange's site and scalars. Gives a `Member`'s PE, a `Create`'s table, or an `Open`'s window.
    perform: Callable[[int, Sequence[int]], int]


thread = _Calling()
