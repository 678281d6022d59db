"""Runs whatever the compiler takes for independent in another order, one piece at a time.

A race seldom shows on a few cores, but a wrong proof of independence shows every time that the order changes. The
library routines that hand out work are replaced as kernels are linked, so the product's own code knows nothing of this.
"""

import contextlib
import ctypes
import functools
import inspect
import itertools
import random
from unittest import mock

from pypto.backends.cpu import compiler, scheduling
from pypto.backends.cpu.codegen import host
from pypto.backends.cpu.runtime import threads
from pypto.passes import matmul_orientation

ORDERS = ("reversed", "shuffled")
WORKERS = 3


class SingleTickets(threads.Tickets):
    """With a chunk of 0, a worker runs the one iteration that the counter names."""

    def __init__(self, f, level, chunk, counter):
        super().__init__(f, level, chunk, counter)
        self._is_done = f.cell(0)

    @contextlib.contextmanager
    def loop(self, level, trips, only_while):
        with super().loop(level, trips, lambda: only_while() & self._is_done.get().eq(0)) as index:
            yield index
            with self._f.when(self._level.eq(level) & self._chunk.eq(0)):
                self._is_done.set(1)


@functools.cache
def _prototype(count):
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * count)


def _call(address, *arguments):
    return _prototype(len(arguments))(address)(*arguments)


class Dealer:
    """Stands in for the routines that hand out work. With no `order` it calls the real ones."""

    def __init__(self):
        self.order, self.reordered_loops, self._rng = None, 0, random.Random(0)
        self.routines = {
            "threads.share": self._share,
            "threads.spread": self._spread,
            host.PARALLEL_FOR: self._parallel_for,
            host.THREAD_COUNT: lambda: WORKERS,
        }

    def choose(self, order):
        self.order = order
        self._rng.seed(0)

    def _dealt(self, pieces):
        pieces = list(pieces)
        return pieces[::-1] if self.order == "reversed" else self._rng.sample(pieces, len(pieces))

    def _share(self, nest, record, plan, work, can_spread, scratch, stride, workers, status):
        """Each iteration has all the workers, so that the loops inside it are reordered too."""
        level, count = (ctypes.c_int64 * 2).from_address(plan)
        self.reordered_loops += level > 0 and count > 1
        for ticket in self._dealt(range(count)) if level else [0]:
            counter = ctypes.c_int64(ticket)
            _call(nest, record, scratch, workers, status, level, 0, ctypes.addressof(counter))

    def _spread(self, group, record, rows, columns, row_cost, by_columns, scratch, stride, workers):
        cuts = [*range(0, columns, threads.COLUMN_STEP), columns] if by_columns else [0, columns]
        for row, (first, end) in self._dealt(itertools.product(range(rows), itertools.pairwise(cuts))):
            _call(group, record, row, row + 1, first, end, scratch, scratch, 0)

    def _parallel_for(self, workers, work, record):
        for slot in self._dealt(range(workers)):
            _call(work, slot, slot + 1, record)

    def stand_in(self, name, real):
        def routine(*arguments):
            return (self.routines[name](*arguments) if self.order else _call(real, *arguments)) or 0

        return _prototype(len(inspect.signature(self.routines[name]).parameters))(routine)


@contextlib.contextmanager
def dealing():
    """Kernels that are compiled inside this use threads and blocks wherever they may, and obey the `Dealer` given."""
    compiler.prepare()  # so that no address that is kept for good comes from the linker below
    dealer = Dealer()
    stand_in = functools.cache(dealer.stand_in)

    class DealingLinker(compiler.Linker):
        def address(self, routine):
            real = super().address(routine)
            return ctypes.cast(stand_in(routine, real), ctypes.c_void_p).value if routine in dealer.routines else real

        def link(self, identity, generate):
            return super().link(f"dealt\n{identity}", generate)  # a key of its own in the disk cache

    with (
        mock.patch.object(compiler, "_linker", functools.cache(DealingLinker)),
        mock.patch.multiple(threads, GRAIN=1, Tickets=SingleTickets),
        mock.patch.multiple(matmul_orientation, MIN_ROWS=24, MIN_DEPTH=8),
        mock.patch.multiple(scheduling, BLOCK_BYTES=32, BLOCK_ROWS=2, COMPUTED_OPERAND=200),
    ):
        yield dealer
