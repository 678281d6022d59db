"""The `pypto` command."""

from __future__ import annotations

import argparse
import ast
import contextlib
import importlib.metadata
import os
import platform
import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch

import _openpto_finder
import pypto
from pypto.backends import disk_cache
from pypto.backends.cpu.processor import NAMED, host
from pypto.checker import switch
from pypto.error import PyptoError, value_error
from pypto.frontend.decorators import JitKernel
from pypto.runtime.routing import BACKEND_VARIABLE, BACKENDS
from pypto.tools import eager, run_directory, units
from pypto.tools.profiling import Profile

_VECTOR_FEATURES = ("sse4", "avx", "fma", "f16c", "amx", "neon", "sve", "dotprod", "bf16", "i8mm")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        status: int = options.command(options)
    except (PyptoError, OSError) as error:
        print(f"pypto: {error}", file=sys.stderr)
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pypto", description="An independent compiler for PyPTO tensor kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="show the processor, threads, backends and versions").set_defaults(command=_info)

    run = commands.add_parser("run", help="run a Python program, unmodified")
    run.add_argument("--check", action="store_true", help="check each launch for faults, and report them on stderr")
    run.add_argument("--eager", action="store_true", help="run kernels step by step, for `print` and `breakpoint()`")
    run.add_argument("--profile", action="store_true", help="print where kernels spent their time, and save timelines")
    run.add_argument("--backend", choices=BACKENDS, help=f"what runs the kernels (default: ${BACKEND_VARIABLE} or cpu)")
    run.add_argument("program", type=_existing, help="the Python file")
    run.add_argument(
        "arguments", nargs=argparse.REMAINDER, default=[], help="passed on to the program"
    ).required = False
    run.set_defaults(command=_run)

    export = commands.add_parser("export", help="write a kernel as a C header and an object file")
    export.add_argument("-o", "--output", default="build", metavar="FOLDER", help="where they go (default: build)")
    export.add_argument("--cpu", choices=NAMED, help="the least processor that will run it (default: this one)")
    export.add_argument("--symbol", help="another name for the function and the files")
    export.add_argument("program", type=_existing, help="the Python file, which is imported")
    export.add_argument("kernel", help="the kernel's name in it")
    kinds = "a tensor such as 'float32[8,64]', @1 for the first one again, or a Python literal; or NAME= and that"
    export.add_argument("arguments", nargs="*", help=f"those of a call: each is {kinds}")
    export.set_defaults(command=_export)

    cache = commands.add_parser("cache", help="show the size of the cache of compiled code, or clear it")
    cache.add_argument("action", nargs="?", choices=["size", "clear"], default="size")
    cache.set_defaults(command=_cache)
    return parser


def _existing(name: str) -> str:
    if not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {name!r}")
    return name


def _info(_: argparse.Namespace) -> int:
    processor, chosen = host(), os.environ.get(BACKEND_VARIABLE) or "cpu"
    facts = {
        "openpto": pypto.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("torch", "numpy", "llvmlite")},
        "llvm": ".".join(map(str, llvm.llvm_version_info)),
        "processor": f"{processor.cpu} ({processor.triple}), {processor.vector_bytes * 8}-bit vectors",
        "features": " ".join(sorted(name for name in processor.features if name.startswith(_VECTOR_FEATURES))) or "-",
        "threads": f"{torch.get_num_threads()} (torch.set_num_threads or OMP_NUM_THREADS changes it)",
        "backends": ", ".join(f"{name} (in use)" if name == chosen else name for name in BACKENDS),
        "cache": _cache_summary(),
    }
    for name, fact in facts.items():
        print(f"{name:<10} {fact}")
    return 0


def _cache_summary() -> str:
    entries = disk_cache.entries(disk_cache.folder())
    size = units.size(sum(status.st_size for status, _ in entries))
    count = units.counted(len(entries), "entry", "entries")
    return f"{disk_cache.folder()}: {count}, {size} of at most {units.size(disk_cache.MAX_BYTES)}"


def _cache(options: argparse.Namespace) -> int:
    if options.action == "clear":
        disk_cache.clear()
    print(_cache_summary())
    return 0


def _export(options: argparse.Namespace) -> int:
    sys.argv, sys.path[0] = [options.program], os.path.dirname(os.path.realpath(options.program))
    defined = runpy.run_path(os.path.abspath(options.program), run_name=Path(options.program).stem)
    kernels = {name: value for name, value in defined.items() if isinstance(value, JitKernel)}
    if options.kernel not in kernels:
        value_error(f"{options.program} has no kernel `{options.kernel}`. It has: {', '.join(kernels) or 'none'}")
    given: list[tuple[str | None, Any]] = []
    for text in options.arguments:
        name, equals, rest = text.partition("=")
        is_named = bool(equals) and name.isidentifier()
        given.append((name if is_named else None, _argument(rest if is_named else text, [x for _, x in given])))
    args, kwargs = [x for name, x in given if not name], {name: x for name, x in given if name}
    exported = kernels[options.kernel].export(options.output, *args, cpu=options.cpu, symbol=options.symbol, **kwargs)
    print(f"{exported.header} and {exported.object_file} have the function {exported.symbol}")
    if exported.weights:
        print(f"{exported.weights} has its weights")
    return 0


def _argument(text: str, earlier: Sequence[object]) -> object:
    tensor = re.fullmatch(r"(\w+)\[([\d, ]*)\]", text)
    if tensor and isinstance(dtype := getattr(torch, tensor[1], None), torch.dtype):
        return torch.empty([int(size) for size in re.findall(r"\d+", tensor[2])], dtype=dtype)
    if again := {f"@{number}": [value] for number, value in enumerate(earlier, 1)}.get(text):
        return again[0]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        value_error(f"{text!r} is not a tensor such as float32[8,64], an earlier argument such as @1, or a literal")


def _run(options: argparse.Namespace) -> int:
    """Runs a program. The settings go through the environment, so that its child processes have them too."""
    if options.check and not switch.is_on():
        os.environ[switch.VARIABLE] = "1"
    if options.eager:
        os.environ[eager.VARIABLE] = "1"
    if options.backend:
        os.environ[BACKEND_VARIABLE] = options.backend
    os.environ[_openpto_finder.WITH_TORCH] = "1"
    program = os.path.abspath(options.program)
    sys.argv, sys.path[0] = [program, *options.arguments], os.path.dirname(os.path.realpath(program))
    with _profiling() if options.profile else contextlib.nullcontext():
        try:
            runpy.run_path(program, run_name="__main__")
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename != program:  # ours and runpy's would only distract
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames)
            return 1
        finally:
            os.environ.pop(_openpto_finder.WITH_TORCH, None)
    return 0


@contextlib.contextmanager
def _profiling() -> Iterator[None]:
    """Profiles the block, and reports even if it raises."""
    profile = Profile()
    try:
        with profile:
            yield
    finally:
        print(profile, file=sys.stderr)
        if profile.launches:
            trace, page = run_directory.path() / "profile.json", run_directory.path() / "profile.html"
            run_directory.path().mkdir(parents=True, exist_ok=True)
            profile.save_trace(trace)
            profile.save_html(page)
            print(f"\nswimlane      {page}\nChrome trace  {trace}", file=sys.stderr)
