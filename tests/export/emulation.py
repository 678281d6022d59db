"""Runs kernels as exported code under qemu. `--backends=aarch64` sends a test's calls this way."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from pypto.frontend.call_forms import tensors_first
from pypto.frontend.decorators import JitKernel

PACKAGES = "qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
# The least that qemu has for each target, so that an instruction too many is a crash.
MODELS = {"aarch64": "cortex-a53", "aarch64-dotprod": "neoverse-n1", "aarch64-i8mm": "max,sve=off"}
ARGUMENTS = 64

_folder = tempfile.TemporaryDirectory()


def require_tools():
    """CI sets the variable, so that nothing is skipped there in silence."""
    if not all(map(shutil.which, ("qemu-aarch64", "aarch64-linux-gnu-gcc"))):
        (pytest.fail if os.environ.get("PYPTO_REQUIRE_QEMU") else pytest.skip)(f"needs Debian's {PACKAGES}")


@functools.cache
def _runner(prefix):
    path = Path(_folder.name, f"{prefix}runner")
    source = Path(__file__).with_name("runner.c")
    subprocess.run([f"{prefix}gcc", source, "-o", path, "-Wl,--no-as-needed", "-lm", "-lpthread"], check=True)
    return path


def status_of(kernel, args, kwargs, cpu, model=None):
    """Tensors keep their places relative to each other, since each storage is copied whole."""
    variants, arguments = kernel._checked(*tensors_first(args, kwargs, kernel._names))
    shapes = zip(arguments.shapes, arguments.types, strict=True)
    sizes = [size for shape, kind in shapes for size, fixed in zip(shape, kind.shape, strict=True) if fixed is None]
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in arguments.tensors}
    starts, end = {}, 4096
    for address, storage in storages.items():
        starts[address], end = end, end + -(-storage.nbytes() // 64) * 64
    pointers = [starts[at := x.untyped_storage().data_ptr()] + x.data_ptr() - at for x in arguments.tensors]
    assert len(pointers + sizes) <= ARGUMENTS
    assert not variants.select(arguments).trace.results.count

    is_arm = cpu.startswith("aarch64")
    prefix, qemu = (
        ("aarch64-linux-gnu-", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]) if is_arm else ("", ["qemu-x86_64"])
    )
    with tempfile.TemporaryDirectory() as folder:
        exported, library, file = kernel.export(folder, *args, cpu=cpu, **kwargs), f"{folder}/k.so", f"{folder}/memory"
        subprocess.run([f"{prefix}ld", "-shared", exported.object_file, "-o", library], check=True)
        memory = torch.from_file(file, shared=True, size=end + 64, dtype=torch.uint8)
        memory[:4096].view(torch.int64)[: 1 + len(pointers + sizes)] = torch.tensor([len(pointers), *pointers, *sizes])
        copies = [
            (torch.empty(0, dtype=torch.uint8).set_(storage), memory[starts[address] :][: storage.nbytes()])
            for address, storage in storages.items()
        ]
        for own, shared in copies:
            shared.copy_(own)
        command = [*qemu, "-cpu", model or MODELS[cpu], _runner(prefix), library, exported.symbol, file]
        status = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "3"}).returncode
        for own, shared in copies:
            own.copy_(shared)
    return status


def call(kernel, *args, cpu, **kwargs):
    assert status_of(kernel, args, kwargs, cpu) == 0


def divert(monkeypatch, cpu):
    """Export takes no strides, so strided tensors go as dense copies."""

    def emulated(kernel, *args, **kwargs):
        dense = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in args]
        call(kernel, *dense, cpu=cpu, **kwargs)
        for given, copy in zip(args, dense, strict=True):
            if given is not copy and 0 not in given.stride():
                given.copy_(copy)

    require_tools()
    monkeypatch.setattr(JitKernel, "__call__", emulated)
