"""From LLVM IR to object code. The IR is written vectorised and hoisted, so it needs only a few passes."""

from __future__ import annotations

import functools
from typing import Any

import llvmlite.binding as llvm

from pypto import forks
from pypto.backends.cpu.llvm.builder import Module
from pypto.backends.cpu.processor import Processor

# llvmlite holds this for the length of each call into LLVM. The name is private, and only a fork needs it.
if _lock := getattr(llvm.ffi.lib, "_lock", None):
    forks.wait_for(_lock)


@functools.cache
def machine_for(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.cpu, processor.feature_string, 2, "pic", "small")


@functools.cache
def _passes() -> Any:
    """Returns the pass manager, one for all modules, because llvmlite never frees one."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_loop_rotate_pass()
    return passes


def optimised(module: Module, context: Any = None) -> Any:
    machine = machine_for(module.processor)
    parsed = llvm.parse_assembly(module.text(), context or llvm.create_context())  # a context keeps all its constants
    parsed.triple, parsed.data_layout = module.processor.triple, str(machine.target_data)
    parsed.verify()
    # A builder serves one run: it would keep callbacks into that run's state.
    _passes().run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return parsed


def object_code(module: Module) -> bytes:
    code: bytes = machine_for(module.processor).emit_object(optimised(module))
    return code


def assembly(module: Module) -> str:
    text: str = machine_for(module.processor).emit_assembly(optimised(module))
    return text
