"""Verification: a kernel is interpreted on copies of its arguments, and the results are compared with goldens."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import torch

from pypto.backends import printing
from pypto.backends.interpreter.formats import Array
from pypto.backends.interpreter.machine import Machine
from pypto.checker.running import on_copies
from pypto.error import PyptoWarning
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.language import options
from pypto.runtime import dtypes
from pypto.runtime.kernel import Kernel, Operands
from pypto.tools import run_directory
from pypto.tools.requests import Verification


class Verdict(NamedTuple):
    tensor: str
    result: str
    detail: str


def verify(kernel: Kernel, request: Verification, operands: Operands) -> None:
    program, goldens = kernel.program_for(kernel.pattern(operands.tensors)), request.goldens
    if goldens and len(goldens) != len(program.parameters):
        message = f"`{program.name}` has {len(program.parameters)} tensor parameters but got {len(goldens)} goldens"
        warnings.warn(f"{message}, so none is compared. Pass None for each one to skip", PyptoWarning, stacklevel=1)
        goldens = []
    verdicts = []
    with on_copies(kernel, operands) as arguments, np.errstate(all="ignore"):
        machine = Evaluation(program, arguments, Path(request.tensor_folder))
        with kernel.among_peers(is_dry_run=True):
            machine.run(program.body)
        for number, parameter in enumerate(program.parameters):
            elements = machine.corner(parameter.ref, parameter.shape)
            golden = goldens[number] if goldens else None
            verdicts.append(Verdict(parameter.name, *_compare(elements, parameter.dtype, golden, *request.tolerance)))
            if request.saves_tensors:
                machine.save(f"{program.name}_{parameter.name}", elements, parameter.dtype)
    _report(program.name, machine.printed.getvalue(), verdicts)


class Evaluation(Machine):
    """The interpreter, obeying `pass_verify_print` and `pass_verify_save`. `debug_print` is left to the real run."""

    def __init__(self, program: ir.Program, arguments: Sequence[int], folder: Path) -> None:
        super().__init__(program, arguments)
        self.printed, self._folder = io.StringIO(), folder

    def step(self, node: ir.Node) -> None:
        if not isinstance(node, ir.Print):
            super().step(node)
        elif node.purpose == "verify":
            text = self.shown(node, **options.current_print_options()._asdict())
            print(text, end="")
            self.printed.write(text)
        elif node.purpose == "save" and node.ref:
            self.save("".join(self.words(node.text)), self.corner(node.ref, node.valid), node.ref.dtype)

    def save(self, name: str, elements: Array, dtype: DataType) -> None:
        stem = self._folder / "tensor" / quote(name, safe=" ,=+")  # a name, never a path
        run_directory.write(f"{stem}.data", elements.tobytes())
        rows = [("dtype", dtype.label), ("shape", *elements.shape), ("element_count", elements.size)]
        run_directory.write(f"{stem}.csv", run_directory.as_csv(rows))


def _compare(
    elements: Array, dtype: DataType, golden: torch.Tensor | None, rtol: float, atol: float
) -> tuple[str, str]:
    if golden is None:
        return "NO_COMPARE", "no golden"
    actual, expected = printing.numbers(elements, dtype), _values(golden, dtype)
    if expected.size != actual.size:
        return "FAILED", f"its shape is {list(actual.shape)}, and the golden's is {list(golden.shape)}"
    expected = expected.reshape(actual.shape)
    wrong = ~np.isclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol, equal_nan=True)
    if not wrong.any():
        return "PASS", f"{actual.size} elements within rtol {rtol:g}, atol {atol:g}"
    first = tuple(np.argwhere(wrong)[0].tolist())
    example = f"at {list(first)} it is {actual[first]!s}, and the golden {expected[first]!s}"
    return "FAILED", f"{wrong.sum()} of {actual.size} elements differ; {example}"


def _values(golden: torch.Tensor, dtype: DataType) -> Array:
    """Returns a golden's numbers, read as the parameter's dtype if it could be the argument, and else as its own."""
    golden = golden.detach().contiguous().reshape(-1)
    if not dtypes.can_hold(golden.dtype, dtype):
        return golden.double().numpy()
    memory, count = golden.view(torch.uint8).numpy(), dtypes.extents_of(golden, dtype)
    return printing.numbers(printing.corner(memory, dtype, count[0] > golden.numel(), count, count), dtype)


def _report(kernel: str, printed: str, verdicts: list[Verdict]) -> None:
    lines = "".join(f"{kernel}: {each.tensor}: {each.result} ({each.detail})\n" for each in verdicts)
    run_directory.write("interpreter.log", printed + lines, append=True)
    brief = "verify_graph_result_brief.csv"
    heading = [] if os.path.isfile(run_directory.path() / brief) else [("kernel", *Verdict._fields)]
    run_directory.write(brief, run_directory.as_csv([*heading, *((kernel, *each) for each in verdicts)]), append=True)
    for each in verdicts:
        if each.result == "FAILED":
            warnings.warn(
                f"verification of `{kernel}` FAILED for `{each.tensor}`: {each.detail}",
                PyptoWarning,
                stacklevel=1,
            )
