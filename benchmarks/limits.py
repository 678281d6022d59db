"""What this machine can do at best, and the least that each workload must do."""

import ctypes
import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from pypto import DT_BF16, DT_FP32, DT_INT8
from pypto.backends.cpu.compiler import Linker
from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.matmul.instructions import scheme_for
from pypto.backends.cpu.processor import host
from pypto.backends.cpu.runtime import threads

_CHAINS, _STEPS = 12, 1_000_000
_DTYPES = {torch.float32: DT_FP32, torch.bfloat16: DT_BF16, torch.int8: DT_INT8}


@functools.cache
def arithmetic(torch_dtype):
    """A call that does nothing but our matmul's multiply-add for the dtype, on every thread, and how many it does."""
    scheme, count = scheme_for(host(), _DTYPES[torch_dtype]), torch.get_num_threads()

    def spin(f, slot, memory):
        memory += slot * 4096
        totals = [f.cell((memory + 64 * n).load(scheme.total, scheme.lanes)) for n in range(_CHAINS)]
        b = memory.load(scheme.word, scheme.lanes)
        with f.loop(0, _STEPS):
            for total in totals:
                total.set(scheme.accumulate(total.get(), total.get().bitcast(scheme.word), b))
        for n, total in enumerate(totals):
            (memory + 64 * n).store(total.get())

    module = Module(host())
    f = NativeFunction(module)
    threads.in_parallel(f, f.i64(count), f.pointers(1), spin)
    module.add(f, "peak")
    linker, memory = Linker(host()), torch.zeros(count, 1024)
    code = linker.link(module.text(), lambda: module)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code["peak"])
    function.owners = linker, code
    return lambda: function(memory.data_ptr()), count * _STEPS * _CHAINS * scheme.lanes * scheme.group * 2


def streaming(read, written):
    """The plainest torch loop over about as many bytes, so in whichever cache they fit, and how many it moves."""
    source, target = torch.ones(max(read, written) // 4), torch.ones(written // 4)
    if read > 4 * written:
        return source.sum, read
    a, b = source[: len(target)], source[-len(target) :]
    if read > 1.5 * written:
        return functools.partial(torch.add, a, b, out=target), 3 * written
    return functools.partial(torch.neg, a, out=target), 2 * written


def operations(call):
    """The multiplies and adds of the matmuls and convolutions in a call of eager PyTorch."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def yardsticks(workload, inputs, outputs):
    """For each limit, a call to time, and the factor from its time to the least that the workload can take."""
    read, written = bytes_read(workload.name, inputs), sum(each.nbytes for each in outputs)
    call, moved = streaming(read, written)
    found = {"memory": (call, (read + written) / moved)}
    if inputs[0].dtype in _DTYPES and (needed := operations(lambda: workload.reference(*inputs))):
        call, done = arithmetic(inputs[0].dtype)
        found["arithmetic"] = call, needed / done
    return found


def bytes_read(name, inputs):
    if name == "paged_decode":
        return 2 * int(inputs[4].sum()) * inputs[1][0].nbytes
    return sum(each.nbytes for each in inputs)
