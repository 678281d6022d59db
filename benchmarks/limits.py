"""What this machine can do at best, and the least that each workload must do."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import timing, workloads
from pypto import DT_BF16, DT_FP32, DT_INT8
from pypto.backends.cpu.builder import Function, Module
from pypto.backends.cpu.compiler import Linker
from pypto.backends.cpu.library.products import scheme_for
from pypto.backends.cpu.target import host

_CHAINS, _STEPS = 12, 1_000_000
_DTYPES = {torch.float32: DT_FP32, torch.bfloat16: DT_BF16, torch.int8: DT_INT8}


def peak_operations(torch_dtype):
    """Multiplies and adds a second, from registers, with the instruction that our matmul uses for the dtype."""
    scheme = scheme_for(host(), _DTYPES[torch_dtype])

    def generate():
        module = Module(host())
        f = Function(module, "p")
        (memory,) = f.parameters
        totals = [f.cell((memory + 64 * n).load(scheme.total, scheme.lanes)) for n in range(_CHAINS)]
        b = memory.load(scheme.word, scheme.lanes)
        with f.loop(0, _STEPS):
            for total in totals:
                total.set(scheme.accumulate(total.get(), total.get().bitcast(scheme.word), b))
        for n, total in enumerate(totals):
            (memory + 64 * n).store(total.get())
        module.add(f, "peak")
        return module

    linker = Linker(host())
    code = linker.link(generate().text(), generate)
    spin, count = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code["peak"]), torch.get_num_threads()
    memory = torch.zeros(count, 1024)
    with ThreadPoolExecutor(count) as pool:
        best = min(timing.seconds(lambda: list(pool.map(spin, [x.data_ptr() for x in memory]))) for _ in range(30))
    return count * _STEPS * _CHAINS * scheme.lanes * scheme.group * 2 / best


def streaming_seconds(read, written):
    """The time to move this many bytes with torch's plainest loops, so in whichever cache they fit."""
    source, target = torch.ones(max(read, written) // 4), torch.ones(written // 4)
    if read > 4 * written:
        return timing.race({"sum": source.sum}, 5)["sum"]
    if read > 1.5 * written:
        a, b = source[: len(target)], source[-len(target) :]
        return timing.race({"add": lambda: torch.add(a, b, out=target)}, 5)["add"] * (read + written) / (3 * written)
    copy = timing.race({"neg": lambda: torch.neg(source[: len(target)], out=target)}, 5)["neg"]
    return copy * (read + written) / (2 * written)


def operations(name, inputs):
    """The multiplies and adds of a workload's matrix products."""
    if name in ("matmul", "linear_bf16", "decode_bf16", "linear_w8a8", "ffn"):
        return 2 * len(inputs[0]) * inputs[1].numel() * (3 if name == "ffn" else 1)
    per_pair = 4 * workloads.HEADS * workloads.DIM
    if name.startswith("flash_attention"):
        return per_pair * int(inputs[3].diff().square().sum())
    return per_pair * int(inputs[4].sum()) if name == "paged_decode" else 0


def bytes_read(name, inputs):
    if name == "paged_decode":
        return 2 * int(inputs[4].sum()) * inputs[1][0].nbytes
    return sum(each.nbytes for each in inputs)
