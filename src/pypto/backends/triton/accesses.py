"""One program's loads and stores, and the barriers between them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from pypto.backends.triton.code import Code, TlValue, joint_shape, type_of
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, FP32, UINT8, DataType

Offsets = Sequence[TlValue]  # their sum counts elements. Each is added to the pointer in its own width


def stored_as(dtype: DataType) -> DataType:
    return UINT8 if dtype is BOOL else dtype


class BufferAccess:
    """Emits loads and stores, with a barrier between a store and any other access to its bytes.

    Triton chooses which thread has which element, hence the barriers. `written` has the alias groups that any launch
    writes.
    """

    def __init__(
        self,
        code: Code,
        aliases: ir.Aliases,
        written: Collection[ir.Buffer],
        address_of: Callable[[ir.Buffer], TlValue],
        share_scratch: Callable[[ir.Buffer, ir.Buffer], bool],
    ) -> None:
        self._code, self._aliases, self._written, self.address_of = code, aliases, written, address_of
        self._share_scratch = share_scratch
        self._loaded: set[ir.Buffer] = set()
        self._stored: set[ir.Buffer] = set()

    def barrier(self) -> None:
        if self._loaded or self._stored:
            self._code.do("tl.debug_barrier()")
            self._loaded, self._stored = set(), set()

    def _wait_for(self, pending: set[ir.Buffer], group: ir.Buffer) -> None:
        if any(other is group or self._share_scratch(other, group) for other in pending):
            self.barrier()

    def pointer(self, buffer: ir.Buffer, offsets: Offsets, dtype: DataType, *alike: TlValue | None) -> TlValue:
        """Returns a block of addresses. Its `dtype` is that of what it points to."""
        place, dtype = self.address_of(buffer), stored_as(dtype)
        if type_of(place.dtype) != type_of(dtype):
            place = place.derive(f"{place}.to(tl.pointer_type({type_of(dtype)}))", dtype=dtype)
        for offset in (each for each in offsets if each.known != 0):
            place = place.derive(f"{place} + {offset.bare}", offset)
        return place.broadcast(joint_shape(place, *alike))

    def load(self, buffer: ir.Buffer, offsets: Offsets, dtype: DataType, mask: TlValue | None) -> TlValue:
        self._wait_for(self._stored, group := self._aliases.group(buffer))
        pointer = self.pointer(buffer, offsets, dtype, mask)
        text = f"tl.load({pointer}{f', mask={mask}, other={0.0 if dtype.is_float else 0}' if mask else ''})"

        def emit() -> TlValue:
            return self._code.emit(text, stored_as(dtype), pointer.shape, buffer.name, group not in self._written)

        if group not in self._written:
            return self._code.once(text, emit).bitcast(dtype)
        self._loaded.add(group)
        return emit().bitcast(dtype)

    def store(
        self, buffer: ir.Buffer, offsets: Offsets, value: TlValue, mask: TlValue | None, adds: bool = False
    ) -> None:
        """Emits a store from every lane of the block, or an atomic add if it `adds`."""
        self._wait_for(self._stored | self._loaded, group := self._aliases.group(buffer))
        self._stored.add(group)
        pointer, value = self.pointer(buffer, offsets, value.dtype).filled(), value.bitcast(stored_as(value.dtype))
        if adds:
            operands = f"{pointer}, {value.filled()}, {(mask or value.constant(True, BOOL)).filled()}"
            self._code.do(f"add_fp32({operands})" if value.dtype is FP32 else f'tl.atomic_add({operands}, "relaxed")')
        else:
            self._code.do(f"tl.store({pointer}, {value}{f', mask={mask}' if mask else ''})")
