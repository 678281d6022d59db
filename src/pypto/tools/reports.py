"""The files of the run directory, under the names by which programs look for them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Sequence

from pypto.ir.nodes import Program
from pypto.ir.printer import Printer, print_program
from pypto.tools import run_directory, timeline
from pypto.tools.timing import TimedLaunch

Timeline = Callable[[Sequence[TimedLaunch]], None]  # writes one kind of timeline


def simulation(launches: Sequence[TimedLaunch]) -> None:
    _write_json("CostModelSimulationOutput/merged_swimlane.json", timeline.chrome_trace(launches))


def device_trace(launches: Sequence[TimedLaunch]) -> None:
    _write_json("machine_trace_perf_data_0.json", timeline.chrome_trace(launches))


def swimlane(launches: Sequence[TimedLaunch]) -> None:
    """Writes the Chrome trace, the same bars by thread, and a list of them in the order in which they began."""
    _write_json("merged_swimlane.json", timeline.chrome_trace(launches))
    columns = "task", "thread", "name", "source", "start_us", "duration_us"
    bars = sorted(timeline.bars_of(launches), key=lambda bar: bar.start)
    rows, by_thread = [], defaultdict(list)
    for number, (kernel, site, lane, start, duration) in enumerate(bars):
        rows.append((number, lane, site.name if site else kernel, site.lines if site else "", start, duration))
        by_thread[lane].append(dict(zip(columns, rows[-1], strict=True)))
    _write_json("tilefwk_L1_prof_data.json", [{"thread": lane, "tasks": tasks} for lane, tasks in by_thread.items()])
    run_directory.write("dyn_topo.txt", run_directory.as_csv([columns, *rows]))


def program_dump(program: Program) -> None:
    printer = Printer()
    parameters = [
        {"name": x.name, "dtype": x.dtype.label, "shape": [n.const if n.is_const else printer.show(n) for n in x.shape]}
        for x in program.parameters
    ]
    lines = print_program(program, locations=True).splitlines()
    _write_json("program.json", {"name": program.name, "parameters": parameters, "ir": lines})


def _write_json(name: str, content: object) -> None:
    run_directory.write(name, json.dumps(content))
