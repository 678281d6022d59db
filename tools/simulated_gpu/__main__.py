"""Runs a program with every kernel on a simulated GPU. Host tensors and `npu` tensors stand for the device's.

    python -m tools.simulated_gpu program.py [ARGUMENT...]
    python -m tools.simulated_gpu --arch 80 -m pytest tests/ops/test_sorting.py

It exits with an error after a race, a stray or misaligned access, or an instruction that it lacks.
"""

import argparse
import os
import runpy
import sys

from tools.simulated_gpu import driver


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=int, default=90, choices=[80, 86, 89, 90], help="the compute capability")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    os.environ |= {"PYPTO_BACKEND": "triton", driver.ARCH_VARIABLE: str(options.arch)}
    gpu, sys.argv = driver.install(options.arch), [options.program, *options.arguments]
    try:
        if options.is_module:
            runpy.run_module(options.program, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.abspath(options.program)))
            runpy.run_path(options.program, run_name="__main__")
    finally:
        if gpu.faults:  # even if the program caught them
            sys.exit("\n".join(["The simulated GPU found:", *dict.fromkeys(gpu.faults)]))


if __name__ == "__main__":
    main()
