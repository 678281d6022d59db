"""From the name of a library routine to its code."""

from __future__ import annotations

from collections.abc import Callable

from pypto.backends.cpu.llvm.builder import Module
from pypto.backends.cpu.matmul import dispatch, gemv_tasks
from pypto.backends.cpu.processor import Processor
from pypto.backends.cpu.runtime import boxes, builtin, counters, sort, tensors, threads, timers, torch_host, transpose

# A family without parameters is one unit. In the others, the routines of a unit differ only after a colon.
_WHOLE: dict[str, Callable[[Module], None]] = {
    "host": torch_host.define,
    "threads": threads.define,
    "boxes": boxes.define,
    "gemv": gemv_tasks.define,
    "builtin": builtin.define,
    "tensors": tensors.define,
    "counters": counters.define,
    "timers": timers.define,
}
_BY_NAME: dict[str, Callable[[Module, str], None]] = {
    "matmul": dispatch.define,
    "sort": sort.define,
    "transpose": transpose.define,
}


def unit_of(routine: str) -> str:
    family = routine.partition(".")[0]
    return family if family in _WHOLE else routine.partition(":")[0]


def generate(unit: str, processor: Processor) -> Module:
    module = Module(processor)
    if unit in _WHOLE:
        _WHOLE[unit](module)
    else:
        _BY_NAME[unit.partition(".")[0]](module, unit)
    return module
