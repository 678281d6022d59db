"""One first call, in a process of its own: `python -m benchmarks.first_call WORKLOAD ours|compile` prints seconds."""

import os
import subprocess
import sys
import tempfile

import torch

from benchmarks import timing
from pypto.runtime.kernel import prepare_backend


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def measure(name, with_compile):
    """Ours from an empty cache, ours from the cache that this leaves, and torch.compile's from an empty one."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYPTO_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}

        def run(who):
            command = [sys.executable, "-m", __name__, name, who]
            return float(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)

        return run("ours"), run("ours"), run("compile") if with_compile else None


if __name__ == "__main__":
    loading = timing.seconds(prepare_backend)  # which the first decorator would do
    from benchmarks.hard_workloads import HARD_WORKLOADS
    from benchmarks.workloads import WORKLOADS

    (workload,) = (each for each in WORKLOADS + HARD_WORKLOADS if each.name == sys.argv[1])
    inputs = workload.inputs()
    outputs = [torch.zeros(x.shape, dtype=x.dtype) for x in as_tuple(workload.reference(*inputs))]
    if sys.argv[2] == "ours":
        print(loading + timing.seconds(lambda: workload.kernel(*inputs, *outputs)))
    else:
        compiled = torch.compile(workload.reference)
        print(timing.seconds(lambda: compiled(*inputs)))
