"""`kernel.export`: writes a header, an object file, and the weights that the kernel reads."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from pypto.backends.cpu.export import features, names
from pypto.backends.cpu.export.header import header, is_exported_header
from pypto.backends.cpu.export.interface import CInterface
from pypto.backends.cpu.export.linking import is_exported_object, object_file
from pypto.backends.cpu.export.weights import is_exported_weights
from pypto.backends.cpu.processor import NAMED, Processor, host
from pypto.error import FeError, value_error
from pypto.ir import nodes as ir
from pypto.ir.exchanges import Exchange


class Exported(NamedTuple):
    header: Path
    object_file: Path
    symbol: str  # the C function
    weights: Path | None = None  # the file of the hidden arguments, if there are any


def export(interface: CInterface, folder: str | os.PathLike[str], cpu: str | None, symbol: str | None) -> Exported:
    program, processor = interface.program, features.checkable(_processor(cpu))
    for buffer, sharing in zip(program.parameters, interface.pattern, strict=True):
        if sharing.strides:
            value_error(f"an exported kernel takes dense tensors, and `{buffer.name}` has strides. Pass .contiguous()")
    for node in ir.walk(program.body):
        if isinstance(node, Exchange) or (isinstance(node, ir.Print) and node.purpose == "debug"):
            what = "communication" if isinstance(node, Exchange) else "debug_print"
            value_error(f"{what} needs Python, so this kernel cannot be exported\n{node.loc.render()}")
    if symbol is not None and not names.can_name_a_function(symbol):
        value_error(f"symbol must be a name that C, C++ and their library leave free, and {symbol!r} is not")
    stem, symbol = names.file_stem(symbol or program.name), symbol or names.function_name(program.name)
    weights = Path(folder, f"{stem}.safetensors") if interface.weights else None
    exported = Exported(Path(folder, f"{stem}.h"), Path(folder, f"{stem}.o"), symbol, weights)
    tests = {exported.header: is_exported_header, exported.object_file: is_exported_object}
    for path, is_ours in (tests | ({weights: is_exported_weights} if weights else {})).items():
        if path.is_symlink() or (path.exists() and not (path.is_file() and is_ours(_read(path, path in tests)))):
            fault = f"{path} is there already, and is not a file as export wrote it"
            raise FeError(FileExistsError(f"{fault}. Move it, or choose another folder or `symbol`"))
    text, code = header(interface, processor, symbol), object_file(interface, processor, symbol)
    Path(folder).mkdir(parents=True, exist_ok=True)
    contents: dict[Path, list[bytes | memoryview]] = {exported.header: [text], exported.object_file: [code]}
    if weights:
        contents[weights] = [interface.layout.table, *(interface.weights[x] for x in interface.layout.offsets)]
    with tempfile.TemporaryDirectory(dir=folder) as drafts:  # so that a full disk leaves the old files
        for path, parts in contents.items():
            with Path(drafts, path.name).open("wb") as file:
                file.writelines(parts)
        for path in contents:
            Path(drafts, path.name).replace(path)
    return exported


def _read(path: Path, is_whole: bool) -> bytes:
    with path.open("rb") as file:
        return file.read(-1 if is_whole else 64)


def _processor(cpu: str | None) -> Processor:
    if cpu is not None and cpu not in NAMED:
        value_error(f"cpu must be None or one of {', '.join(NAMED)}, not {cpu!r}")
    here = host()
    processor = here if cpu is None else NAMED[cpu]
    if "linux" not in here.triple or (here.is_arm and not processor.is_arm):
        value_error("kernels are exported on Linux, and for x86-64 only on x86-64")
    return processor
