import json
import os
import warnings
from pathlib import Path

import pytest

import pypto
from pypto.error import PyptoRtError, VerifyError
from pypto.frontend import verification
from tests.language.support import FP32, blank, launch, ramp, run, same


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    monkeypatch.setenv("TILE_FWK_OUTPUT_DIR", str(tmp_path))
    verification._warn_once.cache_clear()


def doubled(x: pypto.Tensor(), out: pypto.Tensor()):
    for i in pypto.loop(2):
        pypto.pass_verify_print("x is ", x, cond=i == 0)
        pypto.pass_verify_save(x, "x_$i_saved", i > 0, i=i)
    out[:] = x * 2.0


def test_with_verification_off_nothing_is_said_or_written(tmp_path, capsys):
    with warnings.catch_warnings(action="error"):
        pypto.set_verify_golden_data(goldens=[None, pypto.from_torch(ramp(2))])
        same(run(pypto.jit(doubled), ramp(2), blank(2)), [2, 4])
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().out


def test_with_verification_on_the_kernel_runs_and_warns_once():
    with pytest.warns(UserWarning, match="no verification report") as caught:
        same(run(pypto.jit(doubled, verify_options={"enable_pass_verify": True}), ramp(2), blank(2)), [2, 4])
    assert len(caught) == 1


def test_verify_builds_the_program():
    def build(inputs, outputs, factor):
        with pypto.function("scaled", *inputs, *outputs):
            outputs[0][:] = inputs[0] * factor

    with pytest.warns(UserWarning, match="no verification report"):
        pypto.verify(build, [pypto.from_torch(ramp(2))], [pypto.from_torch(blank(2))], [None, ramp(2) * 3], 3.0)
    same(launch(ramp(2), blank(2)), [3, 6])
    assert not pypto.get_verify_options()["enable_pass_verify"]


def test_bad_arguments():
    for goldens in ([ramp(1).npu()], [pypto.from_torch(ramp(1).npu())], [pypto.tensor([1], FP32)], [1], ramp(1)):
        with pytest.raises(PyptoRtError):
            pypto.set_verify_golden_data(goldens=goldens)
    with pytest.raises(VerifyError, match=r"\$row"):
        pypto.pass_verify_save(pypto.tensor([1], FP32), "x_$row", column=1)


def test_choosing_the_simulator_writes_a_timeline_to_the_run_directory(tmp_path):
    folder = Path(pypto.pypto_impl.LogTopFolder())
    assert folder.parent == tmp_path and f"_{os.getpid()}_" in folder.name and not folder.exists()
    pypto.jit(doubled, runtime_options={"run_mode": pypto.RunMode.SIM})(ramp(2), blank(2))
    (bar,) = json.loads((folder / "CostModelSimulationOutput" / "merged_swimlane.json").read_text())["traceEvents"]
    assert bar["name"] == "doubled" and bar["dur"] > 0
