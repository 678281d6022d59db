"""Checks each workload on a CUDA device, times it beside PyTorch eager and torch.compile, and prints a table."""

import argparse
import functools
import statistics
import time
import traceback

import torch
import torch.nn.functional as F

from benchmarks import limits, timing
from benchmarks.checking import checked_call
from benchmarks.gpu_workloads import gpu_workloads
from benchmarks.tables import ms, table

HEADER = ["Workload", "OpenPTO", "Eager", "Rival", "torch.compile", "Speed-up", "Of copy bandwidth", "Of cuBLAS"]


class Bench:
    """A dry run takes every step of a real one, on small host tensors and without Inductor."""

    def __init__(self, is_dry, rounds):
        self.device, self.side = ("cpu", 64) if is_dry else ("cuda", 4096)
        self.compile = functools.partial(torch.compile, backend="eager" if is_dry else "inductor")
        self.race = functools.partial(
            timing.race, rounds=rounds, clock=timing.seconds if is_dry else timing.cuda_seconds
        )
        self.bandwidth = self._copy_rate()
        self.peaks = {dtype: self._product_rate(dtype) for dtype in (torch.float32, torch.bfloat16, torch.int8)}
        self.ratios = {}

    def _copy_rate(self):
        """Bytes read and written a second."""
        source, target = torch.ones(2, 8 * self.side**2, device=self.device)
        return 2 * source.nbytes / self.race({"copy": lambda: target.copy_(source)})["copy"]

    def _product_rate(self, dtype):
        """Multiplies and adds a second. The operands are random, since a GPU clocks higher on constants."""
        a, b = (torch.randn(2, self.side, self.side, device=self.device) * 20).to(dtype)
        call = (lambda: F.linear(a, b)) if dtype.is_floating_point else (lambda: torch._int_mm(a, b.T))
        return 2 * self.side**3 / self.race({"product": call})["product"]

    def row(self, workload):
        with torch.device(self.device):
            inputs = workload.inputs()
        ours, outputs = checked_call(workload, inputs)
        torch.compiler.reset()
        peers = {"eager": workload.reference, "rival": workload.rival, "compile": self.compile(workload.reference)}
        calls = {name: functools.partial(peer, *inputs) for name, peer in peers.items() if peer}
        times = self.race({"ours": ours, **calls})
        ratio = self.ratios[workload.name] = min(times[name] for name in calls) / times["ours"]
        traffic = limits.bytes_read(workload.name, inputs) + sum(x.nbytes for x in outputs)
        operations = limits.operations(calls["eager"])
        return [
            workload.name,
            *(ms(times.get(name)) for name in ("ours", *peers)),
            f"**{ratio:.2f}**",
            f"{traffic / times['ours'] / self.bandwidth:.0%}",
            f"{operations / times['ours'] / self.peaks[inputs[0].dtype]:.0%}" if operations else "",
        ]

    def rows(self, chosen, deadline):
        """Time on a GPU is scarce, so a workload that fails does not stop the others."""
        for workload in chosen:
            if time.monotonic() > deadline:
                yield [workload.name, "out of time"]
                continue
            try:
                yield self.row(workload)
            except (Exception, SystemExit):
                traceback.print_exc()
                yield [workload.name, "failed"]


def parse_options(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--minutes", type=float, default=8, help="start no workload later than this (default: 8)")
    parser.add_argument("--dry-run", action="store_true", help="try the harness on the CPU, at tiny sizes")
    options = parser.parse_args(argv)
    if unknown := set(options.names) - {each.name for each in gpu_workloads(64)}:
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. --dry-run tries the harness without one")
    return options


def main(argv=None):
    options = parse_options(argv)
    deadline = time.monotonic() + 60 * options.minutes
    if options.dry_run:
        print("A dry run on the CPU: these figures say nothing about any GPU.")
    else:
        import triton  # a dry run does without it

        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")  # no TF32 for the peers, as there is none for us
    bench = Bench(options.dry_run, options.rounds)
    peaks = ", ".join(f"{rate / 1e12:.3g} in {dtype}" for dtype, rate in bench.peaks.items())
    print(f"Copy: {bench.bandwidth / 1e9:,.0f} GB/s. Torch's matmul of side {bench.side}, in Top/s: {peaks}.")
    chosen = [each for each in gpu_workloads(bench.side) if each.name in options.names or not options.names]
    table("Time per call, in ms", HEADER, bench.rows(chosen, deadline))
    if missing := [each.name for each in chosen if each.name not in bench.ratios]:
        raise SystemExit(f"\nThere is no mean, for want of {', '.join(missing)}.")
    print(f"\nGeometric mean against the fastest peer: {statistics.geometric_mean(bench.ratios.values()):.2f} times.")


if __name__ == "__main__":
    main()
