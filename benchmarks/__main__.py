"""Checks each workload, times it beside its peers, and prints Markdown tables."""

import argparse
import functools
import importlib
import itertools
import statistics
import timeit
import types
from pathlib import Path

import numpy as np
import torch

import pypto
from benchmarks import chart, first_call, limits, runtimes, scaling, timing, training
from benchmarks.checking import check, checked_call
from benchmarks.hard_workloads import HARD_WORKLOADS
from benchmarks.styles import STYLES
from benchmarks.tables import ms, table
from benchmarks.varied_workloads import VARIED_WORKLOADS
from benchmarks.workloads import WORKLOADS
from pypto.backends.cpu.codegen.memory import HostScratch
from pypto.backends.cpu.compiler import schedule_for
from pypto.backends.cpu.processor import host
from pypto.ir.aliasing import disjoint

EXAMPLES = ["paged_attention", "moe", "mla_prolog", "sparse_attention", "gated_delta_rule", "flash_attention_backward"]


PEERS = ["Eager", "Rival", "torch.compile", "ONNX Runtime", "OpenVINO"]


def peer_calls(workload, inputs, options):
    peers = {"Eager": workload.reference, "Rival": workload.rival}
    if options.compile:
        torch.compiler.reset()
        peers["torch.compile"] = torch.compile(workload.reference)
    calls = {name: functools.partial(peer, *inputs) for name, peer in peers.items() if peer}
    if workload.name == "matmul":
        calls["Rival"] = functools.partial(np.matmul, *(x.numpy() for x in inputs), out=inputs[0].clone().numpy())
    return calls | (runtimes.rivals_of(workload, inputs) if options.runtimes else {})


def against_peers(title, workloads, options):
    """Prints a table of the chosen workloads, and returns their speed-ups."""
    ratios = {}

    def row(workload):
        inputs = workload.inputs()
        ours, outputs = checked_call(workload, inputs)
        peers = peer_calls(workload, inputs, options) if workload.has_peer else {}
        yardsticks = limits.yardsticks(workload, inputs, outputs)
        calls = {"ours": ours, **{name: call for name, (call, _) in yardsticks.items()}, **peers}
        times = timing.race(calls, options.rounds, settle=0.1 * (options.runtimes or workload.name == "matmul"))
        floor, limit = max((times[name] * factor, name) for name, (_, factor) in yardsticks.items())
        yield from (workload.name, *(ms(times.get(name)) for name in ("ours", *PEERS)))
        if peers:
            ratios[workload.name] = min(times[name] for name in peers) / times["ours"]
        yield f"**{ratios[workload.name]:.2f}**" if peers else ""
        yield f"{floor / times['ours']:.0%} of {limit}"

    if chosen := [each for each in workloads if each.name in options.names or not options.names]:
        table(f"{title}, in ms", ["Workload", "OpenPTO", *PEERS, "Speed-up", "Share of the limit"], map(row, chosen))
    if ratios:
        print(f"\nGeometric mean against the fastest peer: {statistics.geometric_mean(ratios.values()):.2f} times.")
    return ratios


def scratch_bytes(kernel, call):
    kernel.forget()
    call()
    program = pypto.get_last_function().kernel.program
    layout = HostScratch(schedule_for(host(), program, disjoint(len(program.parameters))))
    return layout.shared_bytes + layout.worker_bytes * torch.get_num_threads()


def costs(workload, options):
    cold, warm, theirs = first_call.measure(workload.name, options.compile)
    inputs = workload.inputs()
    small, outputs = checked_call(workload, inputs)
    more = [torch.cat([x] * scaling.TIMES) for x in outputs]
    enlarged = scaling.enlarged(workload.name, inputs)
    large = functools.partial(workload.kernel, *enlarged, *more)
    scratch = [scratch_bytes(workload.kernel, call) for call in (small, large)]
    check(workload.name, more, [torch.cat([x] * scaling.TIMES) for x in outputs], workload.tolerance)
    copies = [
        limits.streaming(*(sum(x.nbytes for x in part) for part in each))[0]
        for each in ((inputs, outputs), (enlarged, more))
    ]
    times = timing.race({"small": small, "large": large, "small copy": copies[0], "large copy": copies[1]}, 3)
    yield from (workload.name, f"{cold:.2f}", f"{warm:.3f}", f"{theirs:.1f}" if theirs else "")
    yield from (f"{size / 1024:,.0f}" for size in scratch)
    yield from (f"{times['large' + kind] / times['small' + kind]:.1f}" for kind in ("", " copy"))


def launch_cost():
    @pypto.frontend.jit
    def add(
        a: pypto.Tensor[[], pypto.DT_FP32], b: pypto.Tensor[[], pypto.DT_FP32], out: pypto.Tensor[[], pypto.DT_FP32]
    ):
        out[:] = a + b

    settings = types.SimpleNamespace(**dict.fromkeys("abcde", 0.0), table=dict.fromkeys(range(5), 0.0))

    @pypto.frontend.jit
    def configured(a: pypto.Tensor, b: pypto.Tensor, out: pypto.Tensor):
        shift = settings.a + settings.b + settings.c + settings.d + settings.e
        out[:] = a + b + (shift + sum(settings.table[key] for key in range(5)))

    @pypto.frontend.jit
    def scaled(a: pypto.Tensor, b: pypto.Tensor, out: pypto.Tensor, factor):
        out[:] = a + b * factor

    @pypto.frontend.jit
    def unpack(a: pypto.Tensor, codes: pypto.Tensor([pypto.STATIC] * 2, pypto.DT_INT4), out: pypto.Tensor):
        out[0:1, :] = a[0:1] + pypto.cast(codes, pypto.DT_FP32)

    (a, b, out), codes = (torch.randn(32, 32) for _ in range(3)), torch.zeros(1, 16, dtype=torch.uint8)
    factors = itertools.count(1.0)
    calls = {
        "A warm call on 32 x 32": lambda: add(a, b, out),
        "With ten guarded reads": lambda: configured(a, b, out),
        "With a number that changes": lambda: scaled(a, b, out, next(factors)),
        "With a 4-bit argument": lambda: unpack(a, codes, out),
    }
    for call, expected in zip(calls.values(), [a + b] * 3 + [a[:1]], strict=True):
        out.zero_()
        call()
        check("add", [out[: len(expected)]], [expected], 0)
    titles, calls = list(calls), [*calls.values(), lambda: torch.add(a, b, out=out)]
    rounds = [[timeit.timeit(call, number=5000) / 5000 * 1e6 for call in calls] for _ in range(21)]
    *ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"\n`torch.add(out=)`: {theirs:.2f} us.")
    for title, each in zip(titles, ours, strict=True):
        print(f"{title}: {each:.2f} us, {each / theirs:.1f} times.")


def example(name, options):
    module = importlib.import_module(f"examples.{name}")
    inputs = module.make_inputs(small=False)
    copies = [[x.clone() if isinstance(x, torch.Tensor) else x for x in inputs] for _ in range(2)]
    results = []
    first = timing.seconds(lambda: results.extend(module.run(*copies[0])))
    check(name, results, module.reference(*copies[1]), module.TOLERANCE)
    times = timing.race(
        {"ours": lambda: module.run(*inputs), "eager": lambda: module.reference(*inputs)}, options.rounds
    )
    return name, ms(times["ours"]), ms(times["eager"]), f"**{times['eager'] / times['ours']:.2f}**", f"{first:.2f}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads, styles and examples; by default all")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="leave torch.compile out")
    parser.add_argument("--runtimes", action="store_true", help="add ONNX Runtime and OpenVINO as peers")
    parser.add_argument("--speed-only", action="store_true", help="skip first calls, scratch and scaling")
    parser.add_argument("--chart", type=Path, help="write the speed-ups to this SVG file")
    options = parser.parse_args()
    known = [each.name for each in WORKLOADS + HARD_WORKLOADS + VARIED_WORKLOADS + STYLES]
    if unknown := set(options.names) - {*EXAMPLES, *known}:
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    chosen = [each for each in WORKLOADS if each.name in options.names or not options.names]
    timing.keep_freed_memory()
    torch.manual_seed(0)
    setting = f"{host().cpu}, {host().vector_bytes * 8}-bit vectors, {torch.get_num_threads()} threads"
    print(f"{setting}, torch {torch.__version__}")
    if ratios := against_peers("The workloads", WORKLOADS, options):
        launch_cost()
    if chosen and options.chart:
        options.chart.write_text(chart.draw(ratios, f"Speed against the fastest peer ({setting})"), encoding="utf-8")
    if chosen and not options.speed_only:
        header = ["Workload", "First call, s", "With a warm cache, s", "torch.compile's first call, s", "Scratch, KiB"]
        header += ["Scratch at 10 times", "Time at 10 times, as a ratio", "The same for streaming"]
        table("Compiling, memory and scaling", header, (costs(each, options) for each in chosen))
    against_peers("Against hand-tuned routines", HARD_WORKLOADS, options)
    against_peers("The same work in other forms", VARIED_WORKLOADS, options)
    against_peers("Other styles", STYLES, argparse.Namespace(**vars(options) | {"compile": False, "runtimes": False}))
    if trained := [each for each in chosen if each.name in training.TRAINED]:
        training.report(trained, options)
    if examples := [name for name in EXAMPLES if name in options.names or not options.names]:
        header = ["Example", "OpenPTO, ms", "Eager, ms", "Speed-up", "First call, s"]
        table("Examples", header, (example(name, options) for name in examples))


if __name__ == "__main__":
    main()
