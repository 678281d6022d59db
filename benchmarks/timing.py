"""Fair timings on a noisy machine: contenders take turns, and each is judged by its median round."""

import ctypes
import platform
import statistics
import time

import torch

ROUND_SECONDS = 0.04
QUEUED_CALLS = 5


def keep_freed_memory():
    """Stops glibc from returning memory, so that peers that allocate their results pay no page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def seconds(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def cuda_seconds(call):
    """The time of one of several calls queued together, so that the GPU seldom waits for the next launch."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(QUEUED_CALLS):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / QUEUED_CALLS


def one_round(call, settle=0.0, clock=seconds):
    """The median call of a short burst. `settle` lets another library's spinning threads go to sleep first."""
    time.sleep(settle)
    call()
    times = [clock(call)]
    while sum(times) < ROUND_SECONDS:
        times.append(clock(call))
    return statistics.median(times)


def race(contenders, rounds, settle=0.0, clock=seconds):
    results = [{name: one_round(call, settle, clock) for name, call in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in results) for name in contenders}
