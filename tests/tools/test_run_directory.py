import json
import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch

import pypto

SIM = {"runtime_options": {"run_mode": pypto.RunMode.SIM}}
TIMELINE = {"debug_options": {"runtime_debug_mode": 1}}
DUMP = {"debug_options": {"compile_debug_mode": 1}}


def doubled(x: pypto.Tensor([pypto.DYNAMIC]), out: pypto.Tensor([pypto.DYNAMIC])):
    pypto.set_semantic_label("twice")
    for i in pypto.loop(0, x.shape[0], 2):
        out[i:] = x[i : i + 2] * 2.0


def call(kernel):
    kernel(torch.ones(5), out := torch.empty(5))
    assert out.tolist() == [2] * 5
    return Path(pypto.pypto_impl.LogTopFolder())


def names(trace):
    return [bar["name"] for bar in json.loads(trace.read_text())["traceEvents"] if bar["ph"] == "X"]


def test_nothing_is_written_unasked(output):
    folder = call(pypto.jit(doubled))
    assert folder.parent == output and f"_{os.getpid()}_" in folder.name and not output.exists()


@pytest.mark.parametrize(
    ("options", "files"),
    [
        (SIM, ["CostModelSimulationOutput/merged_swimlane.json"]),
        (TIMELINE, ["dyn_topo.txt", "merged_swimlane.json", "tilefwk_L1_prof_data.json"]),
        (DUMP, ["program.json"]),
    ],
)
def test_each_option_writes_its_files_once(options, files, backend):
    folder = call(kernel := pypto.jit(doubled, **options))
    assert sorted(str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_file()) == files
    shutil.rmtree(folder)
    assert not call(kernel).exists()


def test_the_files_hold_the_launch(monkeypatch):
    monkeypatch.setenv("DUMP_DEVICE_PERF", "true")
    folder = call(pypto.jit(doubled, debug_options={"runtime_debug_mode": 1, "compile_debug_mode": 1}, **SIM))
    expected = ["doubled", "twice", "twice", "twice"]
    for trace in (*folder.rglob("merged_swimlane.json"), folder / "machine_trace_perf_data_0.json"):
        assert names(trace) == expected
    (thread,) = json.loads((folder / "tilefwk_L1_prof_data.json").read_text())
    assert [task["name"] for task in thread["tasks"]] == expected
    assert [line.split(",")[2] for line in (folder / "dyn_topo.txt").read_text().splitlines()[1:]] == expected
    program = json.loads((folder / "program.json").read_text())
    assert [x["name"] for x in program["parameters"]] == ["x", "out"] and any("mul" in x for x in program["ir"])


def test_a_folder_that_cannot_be_made_fails_no_run(output, caplog):
    output.write_text("a file is in the way")
    with warnings.catch_warnings(action="error"):
        call(pypto.jit(doubled, verify_options={"enable_pass_verify": True}, **SIM, **TIMELINE))
    assert "merged_swimlane.json was not written" in caplog.text
