"""The exported function. It checks a call, with only the instructions that every processor has, and runs the kernel."""

from __future__ import annotations

import itertools

from pypto.backends.cpu.codegen import host, kernels
from pypto.backends.cpu.codegen.frame import MAX_PARAMETERS, Frame
from pypto.backends.cpu.export import features
from pypto.backends.cpu.export.interface import CInterface, Status
from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.processor import Processor
from pypto.ir import nodes as ir
from pypto.ir import sizes
from pypto.ir.dtype import INT32, INT64
from pypto.ir.signature import Signature

ENTRY = "standalone.entry"


def define(module: Module, interface: CInterface, processor: Processor) -> None:
    f, signature = NativeFunction(module, returns="i32"), Signature(interface.program)
    frame = Frame(f, signature.variables, None)
    block = f.pointer() if interface.weights else None
    pointers = {buffer: f.pointer() for buffer in interface.pointers}
    extents = [f.integer() for _ in interface.sizes]
    if block is not None:
        pointers |= {buffer: block + offset for buffer, offset in interface.layout.offsets.items()}
    frame.buffers = {buffer: pointers[buffer] for buffer in signature.pointers}

    def fail_if(condition: Value, status: Status) -> None:
        with f.when(condition):
            f.leave(f.constant(status, INT32))

    if block is not None:
        fail_if(block.as_int().eq(0), Status.ERROR_NULL)
        for number, word in enumerate(interface.layout.first_words):
            fail_if((block + 8 * number).load(INT64).ne(word), Status.ERROR_WEIGHTS)
    for size, value in zip(interface.sizes, extents, strict=True):
        fail_if((value < 0) | (value > ir.MAX_EXTENT), Status.ERROR_SIZE)
        fail_if(frame.values.setdefault(size.var, value).ne(value), Status.ERROR_SIZE)
        if size.buffer.is_packed and size.axis == len(size.buffer.shape) - 1:
            fail_if((value & 1).ne(0), Status.ERROR_SIZE)
    for axes in interface.equal_axes:
        for one, other in itertools.pairwise(frame.scalar(signature.pointers[n].shape[axis]) for n, axis in axes):
            fail_if(one.ne(other), Status.ERROR_SIZE)

    for buffer in signature.pointers:
        fail_if(frame.scalar(sizes.is_countable(buffer.shape, buffer.dtype.bytes)).eq(0), Status.ERROR_SIZE)

    starts = [frame.buffers[buffer].as_int() for buffer in signature.pointers]
    ends = [start + frame.scalar(buffer.bytes) for start, buffer in zip(starts, signature.pointers, strict=True)]
    for start, end in zip(starts, ends, strict=True):
        fail_if(start.eq(0) & end.ne(0), Status.ERROR_NULL)
    for (a, first), (b, second) in itertools.combinations(enumerate(interface.pattern), 2):
        if signature.pointers[a] in interface.weights and signature.pointers[b] in interface.weights:
            continue
        if first.origin == second.origin:
            fail_if(starts[a].ne(starts[b]), Status.ERROR_OVERLAP)
        elif first.group != second.group and (signature.written[a] or signature.written[b]):
            fail_if(starts[a].max(starts[b]) < ends[a].min(ends[b]), Status.ERROR_OVERLAP)

    # Asking takes tens of microseconds in a virtual machine, so a yes is remembered.
    module.globals["@is_able"] = "@is_able = internal global i64 0"
    with f.when(host.shared_word(f, f.symbol("@is_able")).eq(0)):
        fail_if(~features.are_present(f, processor), Status.ERROR_PROCESSOR)
        f.symbol("@is_able").atomic("xchg", 1)

    arguments: list[Value | Pointer] = [*frame.buffers.values(), *(frame.values[var] for var in signature.variables)]
    if len(arguments) > MAX_PARAMETERS:
        f.store_all(array := f.stack(8 * len(arguments)), arguments)
        arguments = [array]
    status = f.call_int(kernels.ENTRY, *arguments)
    fail_if(status < 0, Status.ERROR_CHECK)
    fail_if(status > 0, Status.ERROR_NO_MEMORY)
    f.leave(f.constant(Status.OK, INT32))
    module.add(f, ENTRY)
