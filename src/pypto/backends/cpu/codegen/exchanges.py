"""Exchanges in native code: done directly where the table of `peers` has the address, else by calling the runtime."""

from __future__ import annotations

import functools
from collections.abc import Callable

from pypto.backends import peers
from pypto.backends.cpu.codegen import host
from pypto.backends.cpu.codegen.frame import Frame
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.runtime import counters
from pypto.ir import exchanges as ir
from pypto.ir.dtype import INT32, INT64


class ExchangeWriter:
    """Emits exchanges. A failed kernel returns before its next one, so that no peer takes unfinished work."""

    def __init__(self, frame: Frame, status: Pointer, leave: Callable[[], None]) -> None:
        self._frame, self._f, self._status, self._leave = frame, frame.function, status, leave
        self._tables: dict[ir.Symmetric, Pointer] = {}
        self._record = functools.cache(frame.function.stack)

    def write(self, node: ir.Exchange) -> None:
        self._leave_if_failed()
        match node:
            case ir.Member():
                self._frame.values[node.var] = self._ask(node)
            case ir.Create():
                self._tables[node.tensor] = Pointer.of(self._ask(node))
            case ir.Open():
                self._open(node)
            case ir.Close():
                self._close(node)
            case ir.Signal():
                self._signal(node)
            case ir.Wait():
                self._wait(node)
            case _:
                self._ask(node)

    def _leave_if_failed(self) -> None:
        with self._f.when(self._status.load(INT64).ne(0)):
            self._leave()

    def _ask(self, node: ir.Exchange) -> Value:
        f, count = self._f, 1 + len(node.scalars)
        record = self._record(8 * count)
        f.store_all(record, [node.site, *map(self._frame.scalar, node.scalars)])
        result = host.call_back(f, "python.exchange", record, count, self._status)
        self._leave_if_failed()
        return result

    def _entry(self, tensor: ir.Symmetric, row: int, column: Value | int) -> Pointer:
        return self._tables[tensor].at(row * (tensor.size + 1), INT64).at(column, INT64)

    def _address(self, tensor: ir.Symmetric, row: int, pe: Value) -> Value:
        """The table's address for `pe`: 0 if it has none, or if there is no such PE."""
        return self._entry(tensor, row, pe).only_if((pe >= 0) & (pe < tensor.size), self._f.zeros()).load(INT64)

    def _waited(self, counter: Pointer, expected: Value | int, replacement: Value | int) -> Value:
        return self._f.call_int(self._f.library("counters.wait"), counter, expected, replacement, counters.PATIENCE)

    def _change(self, counter: Pointer, value: Value | int, adds: bool) -> None:
        self._f.call_int(self._f.library("counters.change"), counter, value, int(adds))

    def _open(self, node: ir.Open) -> None:
        f, pe = self._f, self._frame.scalar(node.pe)
        window = f.cell(self._address(node.tensor, peers.DATA, pe))
        if node.mode == "add":
            with f.when(window.get().ne(0)):
                is_locked = self._waited(Pointer.of(self._address(node.tensor, peers.LOCK, pe)), 0, 1).ne(0)
                window.set(is_locked.choose(window.get(), 0))
        with f.when(window.get().eq(0)):
            window.set(self._ask(node))
        self._frame.buffers[node.window] = Pointer.of(window.get())

    def _close(self, node: ir.Close) -> None:
        lock = self._address(node.tensor, peers.LOCK, self._frame.scalar(node.pe))
        if node.mode == "add":
            with self._f.when(lock.ne(0)):
                self._change(Pointer.of(lock), 0, adds=False)
        with self._f.when(lock.eq(0)):
            self._ask(node)

    def _signal(self, node: ir.Signal) -> None:
        """Emits a signal. One address is tested, since a bank's row has one for every PE or for none."""
        f, tensor, row = self._f, node.tensor, peers.row_of(node.tensor, node.bank)
        counter, value = self._frame.scalar(node.counter), self._frame.scalar(node.value)
        first = f.i64(0) if node.pe is None else self._frame.scalar(node.pe)
        is_direct = self._address(tensor, row, first).ne(0) & (counter >= 0)
        with f.when(is_direct), f.loop(first, tensor.size if node.pe is None else first + 1) as pe:
            self._change(self._entry(tensor, row, pe).load_pointer().at(counter, INT32), value, node.adds)
        with f.when(~is_direct):
            self._ask(node)

    def _wait(self, node: ir.Wait) -> None:
        f, tensor = self._f, node.tensor
        counter, value, is_over = self._frame.scalar(node.counter), self._frame.scalar(node.value), f.cell(0)
        with f.when(counter >= 0):
            bank = self._entry(tensor, peers.row_of(tensor, node.bank), tensor.size).load_pointer()
            is_over.set(self._waited(bank.at(counter, INT32), value, 0 if node.clears else value))
        with f.when(is_over.get().eq(0)):
            self._ask(node)


def _exchange(record: bytes) -> int:
    site, *scalars = memoryview(record).cast("q")
    return peers.thread.perform(site, scalars)


FUNCTIONS = {"python.exchange": _exchange}
