"""Joins a kernel, the library routines that it calls and the standalone host into one object file."""

from __future__ import annotations

import llvmlite.binding as llvm

from pypto.backends.cpu.codegen import kernels
from pypto.backends.cpu.compiler import schedule_for
from pypto.backends.cpu.export import entry, features, pool
from pypto.backends.cpu.export.interface import CInterface
from pypto.backends.cpu.llvm import machine_code
from pypto.backends.cpu.llvm.builder import Module
from pypto.backends.cpu.processor import Processor
from pypto.backends.cpu.runtime import catalogue


def object_file(interface: CInterface, processor: Processor, symbol: str) -> bytes:
    """Returns the object code. Its only strong symbol is `symbol`, so any number of such files link together."""
    outer = Module(features.baseline(processor))
    entry.define(outer, interface, processor)
    pool.define(outer)
    modules = [kernels.generate(schedule_for(processor, interface.program, interface.pattern), processor)]
    units = {"host"}
    for module in modules:  # which grows
        for unit in sorted({catalogue.unit_of(routine) for routine in module.imports} - units):
            units.add(unit)
            modules.append(catalogue.generate(unit, processor))

    llvm.initialize_native_asmparser()  # for `cpuid`
    whole = machine_code.optimised(outer, context := llvm.create_context())
    for module in modules:
        whole.link_in(machine_code.optimised(module, context))
    for value in [*whole.functions, *whole.global_variables]:
        if value.name == pool.SET_THREADS:
            value.linkage = "weak_any"
        elif not value.is_declaration and value.name not in (entry.ENTRY, pool.STATE):
            value.linkage, value.name = "internal", f"pypto.{value.name}"  # no C name has a dot
    whole.get_function(entry.ENTRY).name = symbol
    code: bytes = machine_code.machine_for(processor).emit_object(whole)
    return code


def is_exported_object(data: bytes) -> bool:
    """Whether any release's `object_file` wrote `data`. A file that has one linked in does not count."""
    # The ELF header's `e_type` is ET_REL, and `e_shstrndx` is where LLVM puts it, unlike a linker.
    is_from_llvm = data.startswith(b"\x7fELF") and data[16:18] == data[62:64] == b"\x01\x00"
    return is_from_llvm and f"pypto.{kernels.ENTRY}\0".encode() in data
