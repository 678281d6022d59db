"""The GPU benchmark's harness, as far as it goes without a GPU."""

import dataclasses

import pytest
import torch

from benchmarks import gpu, timing
from benchmarks.gpu_workloads import gpu_workloads

DRY_RUN = ["--dry-run", "--rounds", "1"]


@pytest.fixture(autouse=True)
def briefly_on_the_cpu(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    monkeypatch.setattr(timing, "ROUND_SECONDS", 0)


def rows_of(printed):
    rows = [line[2:-2].split(" | ") for line in printed.splitlines() if line.startswith("| ")]
    return {name: cells for name, *cells in rows[1:]}


def test_a_dry_run_checks_and_times_every_workload(capsys):
    gpu.main(DRY_RUN)
    printed = capsys.readouterr().out
    rows = rows_of(printed)
    assert list(rows) == [each.name for each in gpu_workloads(64)]
    assert all(len(cells) == len(gpu.HEADER) - 1 for cells in rows.values())
    assert rows["flash_attention_bf16"][-1].endswith("%") and not rows["softmax"][-1]
    assert printed.startswith("A dry run on the CPU") and "Geometric mean" in printed


def test_a_wrong_result_gets_no_figure_and_stops_no_other(monkeypatch, capsys):
    swiglu, softmax, *_ = gpu_workloads(64)
    monkeypatch.setattr(gpu, "gpu_workloads", lambda _: [dataclasses.replace(swiglu, reference=torch.add), softmax])
    with pytest.raises(SystemExit, match=r"no mean, for want of swiglu\."):
        gpu.main(DRY_RUN)
    printed, errors = capsys.readouterr()
    assert rows_of(printed)["swiglu"] == ["failed"] and float(rows_of(printed)["softmax"][0]) > 0
    assert "swiglu: wrong result" in errors


def test_no_workload_starts_after_the_deadline(capsys):
    with pytest.raises(SystemExit, match="no mean"):
        gpu.main([*DRY_RUN, "--minutes", "0", "rope"])
    assert rows_of(capsys.readouterr().out) == {"rope": ["out of time"]}


def test_a_real_run_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu.main([])
    assert "no CUDA device" in capsys.readouterr().err
