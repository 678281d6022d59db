"""Compile time and memory as a kernel grows ten times in one dimension: `python -m benchmarks.compile_time [NAME...]`.

Each figure is of a first call from an empty cache, in a forked process: its CPU seconds, and its growth in MiB.
"""

import linecache
import os
import resource
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import torch

import pypto

TIMES = 10
PRIME = 1_000_003


class Dimension(NamedTuple):
    """A kernel of size `n`. It reads the table `s` and the matrix `x`, and writes the table `r` or the matrix `y`."""

    size: int
    body: str
    has_arguments: bool = False  # `n` more matrices, as the list `xs`


DIMENSIONS = {
    "binary_search": Dimension(
        60,
        """
        low, high = 0, s.shape[0]
        for j in range(n):
            middle = (low + high) // 2
            if s[middle] < 3:
                low = middle + 1
            else:
                high = middle
        r[0] = low
        """,
    ),
    "product": Dimension(200, "t = 1\nfor j in range(n):\n    t = t * (3 - 2 * pypto.min(s[j], 2))\nr[0] = t"),
    "hash": Dimension(200, f"h = 7\nfor j in range(n):\n    h = (h * 31 + s[j]) % {PRIME}\nr[0] = h"),
    "running_max": Dimension(200, "m = s[0]\nfor j in range(n):\n    m = pypto.max(m, s[j])\nr[0] = m"),
    "running_offset": Dimension(
        100, "at = 0\nfor j in range(n):\n    at = at + s[j]\n    y[at : at + 1, :] = x[at : at + 1, :]"
    ),
    "scalar_stores": Dimension(100, "for j in range(n):\n    r[j] = s[j] + 1"),
    "run_time_locals": Dimension(
        60,
        """
        for j in range(n):
            local = pypto.tensor([s[0] + j, 16], pypto.DT_FP32)
            local[0:, :] = x[j : j + 1, :]
            y[j:, :] = local[0:1, :]
        """,
    ),
    "arguments": Dimension(110, "t = x[0:1, :]\nfor each in xs:\n    t = t + each[0:1, :]\ny[0:, :] = t", True),
    "written_arguments": Dimension(110, "for each in xs:\n    each[0:, :] = x[0:1, :]", True),
    "operations": Dimension(200, "t = x[0:4, :]\nfor j in range(n):\n    t = 1.0 - t\ny[0:, :] = t"),
    "squarings": Dimension(100, "t = pypto.clip(x[0:4, :], 0.0, 1.0)\nfor j in range(n):\n    t = t * t\ny[0:, :] = t"),
    "reductions": Dimension(
        50, "t = x[0:4, :]\nfor j in range(n):\n    t = t - pypto.amax(t, -1, keepdim=True)\ny[0:, :] = t"
    ),
    "live_tiles": Dimension(
        100,
        """
        rows = [y[j : j + 1, :] + x[j : j + 1, :] for j in range(n)]
        for j in range(n):
            y[n - 1 - j :, :] = rows[j]
        """,
    ),
    "live_views": Dimension(
        100,
        """
        rows = [x[j : j + 1, :] for j in range(n)]
        for j in range(n):
            y[n - 1 - j :, :] = rows[j]
        """,
    ),
    "loops": Dimension(
        30, "for j in range(n):\n    for i in pypto.loop(s[j]):\n        y[i:, :] = y[i : i + 1, :] + x[j : j + 1, :]"
    ),
    "loops_that_carry": Dimension(
        30,
        """
        t = x[0:1, :]
        for j in range(n):
            for i in pypto.loop(s[j]):
                t = t + x[i : i + 1, :]
        y[0:, :] = t
        """,
    ),
    "branches": Dimension(
        50,
        """
        t = x[0:1, :]
        for j in range(n):
            if s[j] > 2:
                t = t + x[j : j + 1, :]
        y[0:, :] = t
        """,
    ),
    "carried_values": Dimension(
        30,
        """
        totals, counts = [x[j : j + 1, :] for j in range(n)], [0] * n
        for i in pypto.loop(s[0]):
            totals = [each + x[i : i + 1, :] for each in totals]
            counts = [count + s[i + j] for j, count in enumerate(counts)]
        for j in range(n):
            y[j:, :], r[j] = totals[j], counts[j]
        """,
    ),
    "stores": Dimension(100, "for j in range(n):\n    y[j:, :] = x[j : j + 1, :] + 1.0"),
    "stores_in_a_loop": Dimension(
        50, "for i in pypto.loop(2):\n    for j in range(n):\n        y[s[i] * n + j :, :] = x[j : j + 1, :] + 1.0"
    ),
    "stores_into_a_local": Dimension(
        100,
        """
        local = pypto.tensor([n, 16], pypto.DT_FP32)
        for j in range(n):
            local[j:, :] = x[j : j + 1, :] + 1.0
        y[0:, :] = local
        """,
    ),
    "views": Dimension(
        100, "t = x[0:4, :]\nfor j in range(n):\n    t = pypto.view(t, [4, 16], [s[j] // 5, 0])\ny[0:, :] = t"
    ),
    "reshapes": Dimension(
        30,
        """
        t = x[0:3, :]
        for j in range(n):
            t = pypto.reshape(pypto.transpose(t, 0, 1), [3, 16])
        y[0:, :] = t
        """,
    ),
    "tree_of_sums": Dimension(
        64,
        """
        terms = [x[j : j + 1, :] for j in range(n)]
        for j in range(n - 1):
            terms.append(terms[2 * j] + terms[2 * j + 1])
        y[0:, :] = terms[-1]
        """,
    ),
    "products_in_a_loop": Dimension(
        20,
        """
        for i in pypto.loop(4):
            t = x[4 * i : 4 * i + 4, :]
            for j in range(n):
                t = pypto.clip(pypto.matmul(t, x[j : j + 16, :], pypto.DT_FP32), -2.0, 2.0)
            y[4 * i :, :] = t
        """,
    ),
    "concat_pieces": Dimension(100, "y[0:, :] = pypto.concat([x[n - j : n - j + 1, :] for j in range(n)], 0)"),
}


def kernel_of(name, n):
    """The kernel, and a function that makes its arguments."""
    dimension = DIMENSIONS[name]
    more = [f"x{number}" for number in range(n if dimension.has_arguments else 0)]
    parameters = ", ".join(["s: Table, r: Table", *(f"{each}: Matrix" for each in ["x", "y", *more])])
    body = f"xs = [{', '.join(more)}]\n{textwrap.dedent(dimension.body)}\n"
    source, filename = f"def {name}({parameters}):\n{textwrap.indent(body, '    ')}", f"<{name} {n}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {
        "pypto": pypto,
        "n": n,
        "Table": pypto.Tensor[[pypto.DYNAMIC], pypto.DT_INT64],
        "Matrix": pypto.Tensor[[pypto.DYNAMIC, 16], pypto.DT_FP32],
    }
    exec(compile(source, filename, "exec"), namespace)

    def arguments():
        generator, rows = torch.Generator().manual_seed(n), 5 * n
        tables = (torch.randint(1, 5, (rows,), generator=generator) for _ in "sr")
        heights = [rows, rows] + [2] * len(more)
        return [*tables, *(torch.randint(-4, 5, (height, 16), generator=generator).float() for height in heights)]

    return pypto.frontend.jit(namespace[name]), arguments


# For each use of a kernel, the backend and the call. Triton's is as far as its source.
USES = {
    "interpreter": ("interpreter", lambda kernel, arguments: kernel(*arguments)),
    "cpu": ("cpu", lambda kernel, arguments: kernel(*arguments)),
    "triton": ("triton", lambda kernel, arguments: kernel.explain(*arguments)),
    "explain": ("cpu", lambda kernel, arguments: kernel.explain(*arguments, show=("ir", "schedule"))),
    "check": ("interpreter", lambda kernel, arguments: kernel.check(*arguments)),
}


def cost(name, n, use):
    os.environ["PYPTO_BACKEND"], call = USES[use]
    kernel, arguments = kernel_of(name, n)
    tensors = arguments()
    began, held = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    call(kernel, tensors)
    return time.process_time() - began, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - held) / 1024


def forked_cost(*case):
    with ProcessPoolExecutor(1, get_context("fork")) as process:
        return process.submit(cost, *case).result()


def main(*chosen):
    uses = [use for use in USES if use in chosen] or list(USES)
    torch.set_num_threads(1)
    print(
        f"| Dimension | Size | {' | '.join(f'{use}, s | MiB' for use in uses)} |\n|---|{'--:|' * (1 + 2 * len(uses))}"
    )
    with tempfile.TemporaryDirectory() as os.environ["PYPTO_CACHE_DIR"]:
        for use in uses:  # loads all that a first compilation does
            cost("stores", 2, use)
        for name in [name for name in DIMENSIONS if name in chosen] or DIMENSIONS:
            sizes = DIMENSIONS[name].size, DIMENSIONS[name].size * TIMES
            costs = ([forked_cost(name, n, use) for n in sizes] for use in uses)
            cells = (f"{a:.2f} → {b:.2f} | {c:.0f} → {d:.0f}" for (a, c), (b, d) in costs)
            print(f"| {name} | {sizes[0]} → {sizes[1]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
