"""Exports a kernel, builds `main.c` with it, and runs that. It needs a C compiler, as `cc`."""

import subprocess
import tempfile
from pathlib import Path

import torch

import pypto
from pypto import DT_FP32, DYNAMIC, STATIC, Tensor


@pypto.frontend.jit
def classify(x: Tensor([DYNAMIC, STATIC], DT_FP32), w: Tensor([], DT_FP32), out: Tensor([DYNAMIC, STATIC], DT_FP32)):
    for i in pypto.loop(0, x.shape[0], 64):
        out[i:, :] = (x[i : i + 64] @ w).softmax(-1)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        exported = classify.export(folder, torch.empty(1, 8), torch.empty(8, 3), torch.empty(1, 3))
        print(exported.header.read_text(), flush=True)
        source, program = Path(__file__).with_name("main.c"), Path(folder, "main")
        build = ["cc", source, exported.object_file, "-I", folder, "-o", program, "-lm", "-lpthread"]
        subprocess.run(build, check=True)
        subprocess.run([program], check=True)


if __name__ == "__main__":
    main()
