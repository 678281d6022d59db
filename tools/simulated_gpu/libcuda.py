"""Builds `libcuda.c` and loads it, under the name by which Triton's launcher asks for the driver."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

FOLDER = tempfile.TemporaryDirectory(prefix="simulated-gpu-")


@functools.cache
def library() -> ctypes.CDLL:
    source, path = Path(__file__).with_suffix(".c"), Path(FOLDER.name, "libcuda.so.1")
    options = ["-shared", "-fPIC", "-O1", f"-Wl,-soname,{path.name}"]
    subprocess.run([os.environ.get("CC", "cc"), *options, source, "-o", path, "-lm"], check=True)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
