"""Compares the code that two commits generate for every benchmark kernel and example.

    python -m tools.compare_code main              # that commit against the working tree
    python -m tools.compare_code A B --only moe    # two commits, and some of the programs

Each side runs its own compiler on its own programs, and records the optimised IR, the LLVM IR and the Triton
source of each kernel. A move or a rename in the compiler must change none of them. Exits with 1 if any differs.
"""

import argparse
import difflib
import functools
import importlib
import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
_SOURCE_LINES = re.compile(r" *# (line \d+:|\S+:\d+).*")


def programs() -> Iterator[tuple[str, Callable[[], object]]]:
    """Each program's name, and a call that launches its kernels."""
    import torch

    import pypto
    from benchmarks import __main__ as suite
    from benchmarks.first_call import as_tuple
    from benchmarks.training import TRAINED

    def launch(workload: Any, is_trained: bool = False) -> None:
        inputs = workload.inputs()
        outputs = [torch.zeros(x.shape, dtype=x.dtype) for x in as_tuple(workload.reference(*inputs))]
        kernel = pypto.differentiable(workload.kernel) if is_trained else workload.kernel
        kernel(*(x.requires_grad_(is_trained and x.is_floating_point()) for x in inputs), *outputs)

    def run(name: str) -> None:
        example = importlib.import_module(f"examples.{name}")
        example.run(*example.make_inputs(small=True))

    for workload in suite.WORKLOADS + suite.HARD_WORKLOADS + suite.VARIED_WORKLOADS + suite.STYLES:
        yield workload.name, functools.partial(launch, workload)
        if workload.name in TRAINED:
            yield f"{workload.name}_backward", functools.partial(launch, workload, is_trained=True)
    for name in suite.EXAMPLES:
        yield f"example_{name}", functools.partial(run, name)


def record(folder: Path, only: list[str]) -> None:
    """Writes a file for each program and listing. The kernels are explained, and not run."""
    import torch

    import pypto

    explanations: dict[object, str] = {}

    def explain(kernel: Any, *args: Any, **kwargs: Any) -> None:
        if kernel not in explanations:
            explanations[kernel] = kernel.explain(*args, show=["ir", "llvm", "triton"], **kwargs)

    for kind in map(type, (sample := pypto.jit(lambda: None), pypto.differentiable(sample))):
        kind.__call__ = explain
    for name, launch in programs():
        if not only or name in only:
            explanations.clear()
            torch.manual_seed(0)
            launch()
            for listing, text in listings("\n".join(explanations.values()).replace(str(Path.cwd()), "")).items():
                (folder / f"{name}.{listing}").write_text(text)


def listings(explanation: str) -> dict[str, str]:
    """The optimised IR and the generated code, without their source lines."""
    parts = re.split(r"^== (.*) ==$", _SOURCE_LINES.sub("", explanation), flags=re.MULTILINE)
    titles = {"IR after privatise": "ir", "LLVM IR": "ll", "Triton": "py"}
    found = dict.fromkeys(titles.values(), "")
    for title, text in zip(parts[1::2], parts[2::2], strict=True):
        if title in titles:  # the account of the next kernel may follow
            found[titles[title]] += re.split(r"^kernel .*\)$", text, flags=re.MULTILINE)[0]
    return found


def recorded(commit: str | None, folder: Path, only: list[str]) -> dict[str, list[str]]:
    tree = folder if commit else ROOT
    (out := folder / "listings").mkdir(parents=True)
    if commit:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, stdout=subprocess.PIPE)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
    command = [sys.executable, __file__, "--record", str(out), "--only", *only]
    subprocess.run(command, cwd=tree, check=True, env=os.environ | {"PYTHONPATH": f"{tree / 'src'}{os.pathsep}{tree}"})
    return {path.name: path.read_text().splitlines(keepends=True) for path in sorted(out.iterdir())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("before", nargs="?", default="HEAD", help="a commit")
    parser.add_argument("after", nargs="?", help="another; by default the working tree")
    parser.add_argument("--only", nargs="*", default=[], metavar="NAME")
    parser.add_argument("--diff", action="store_true", help="show the differences")
    parser.add_argument("--record", type=Path, metavar="FOLDER", help="only write the working tree's listings there")
    options = parser.parse_args()
    if options.record:
        record(options.record, options.only)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        old, new = (recorded(getattr(options, x), Path(folder, x), options.only) for x in ("before", "after"))
    changed = [name for name in old if old[name] != new.get(name)]
    for name in changed:
        difference = difflib.unified_diff(old[name], new.get(name, []), name, name)
        sys.stdout.writelines(difference if options.diff else [f"{name}\n"])
    print(f"{len(old) - len(changed)} of {len(old)} listings are the same")
    return int(bool(changed) or not old)


if __name__ == "__main__":
    sys.exit(main())
