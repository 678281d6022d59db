import csv
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import pypto
from pypto.error import PyptoRtError, VerifyError
from tests.language.support import FP32, blank, launch, ramp, run, same

ON = {"enable_pass_verify": True}


def doubled(x: pypto.Tensor(), out: pypto.Tensor()):
    for i in pypto.loop(2):
        pypto.pass_verify_print("x at ", i, " is ", x[i : i + 1], cond=i == 1)
        pypto.pass_verify_save(x * 3.0, "../x_$i_saved", i > 0, i=i)
    out[:] = out + x * 2.0


def folder():
    return Path(pypto.pypto_impl.LogTopFolder())


def results():
    with (folder() / "verify_graph_result_brief.csv").open() as file:
        return [(row["tensor"], row["result"]) for row in csv.DictReader(file)]


def test_with_verification_off_nothing_is_said_or_written(output, capsys):
    with warnings.catch_warnings(action="error"):
        pypto.set_verify_golden_data(goldens=[None, pypto.from_torch(ramp(2))])
        same(run(pypto.jit(doubled), ramp(2), torch.zeros(2)), [2, 4])
    assert not output.exists() and not capsys.readouterr().out


def test_a_copy_is_evaluated_once_and_the_kernel_runs_normally(backend, capsys):
    kernel = pypto.jit(doubled, verify_options=ON)
    pypto.set_verify_golden_data(goldens=[None, ramp(2).double() * 2])
    for _ in range(2):
        same(run(kernel, ramp(2), torch.zeros(2)), [2, 4])
    assert results() == [("x", "NO_COMPARE"), ("out", "PASS")]
    assert capsys.readouterr().out == "x at 1 is [2.]\n"
    assert (folder() / "interpreter.log").read_text().startswith("x at 1 is [2.]\ndoubled: x: NO_COMPARE")
    description, data = sorted((folder() / "tensor").iterdir())
    assert data.name == "..%2Fx_1_saved.data" and np.fromfile(data, np.float32).tolist() == [3, 6]
    assert description.read_text().startswith("dtype,FP32\nshape,2\n")


def test_a_mismatch_warns_and_obeys_the_tolerance():
    def verify(golden, **options):
        pypto.set_verify_golden_data(goldens=[None, torch.tensor(golden)])
        pypto.jit(doubled, verify_options=ON | options)(ramp(2), torch.zeros(2))

    with pytest.warns(UserWarning, match=r"1 of 2 elements differ; at \[1\] it is 4.0, and the golden 4.5"):
        verify([2, 4.5])
    verify([2, 4.5], pass_verify_error_tol=[0.0, 0.6])
    with pytest.warns(UserWarning, match=r"the golden's is \[3\]"):
        verify([2.0, 4.0, 6.0])
    assert [result for _, result in results()[1::2]] == ["FAILED", "PASS", "FAILED"]


def test_goldens_serve_one_compilation_and_must_match_the_parameters():
    pypto.set_verify_golden_data(goldens=[ramp(2)])
    with pytest.warns(UserWarning, match="2 tensor parameters but got 1 goldens"):
        pypto.jit(doubled, verify_options=ON)(ramp(2), blank(2))
    with warnings.catch_warnings(action="error"):
        pypto.jit(doubled, verify_options=ON)(ramp(2), blank(2))
    assert {result for _, result in results()} == {"NO_COMPARE"}


def test_print_options_and_saved_results(tmp_path, capsys, monkeypatch):
    @pypto.jit(verify_options=ON | {"pass_verify_save_tensor": True, "pass_verify_save_tensor_dir": str(tmp_path)})
    def third(x: pypto.Tensor(), out: pypto.Tensor()):
        out[:] = x / 3.0
        pypto.pass_verify_print(out)

    monkeypatch.setattr("pypto.language.options.process._print_options", None)  # so that it is restored
    pypto.set_print_options(edgeitems=1, precision=2, threshold=3, linewidth=80)
    x = ramp(6).bfloat16()
    pypto.set_verify_golden_data(goldens=[x, x / 3])
    third(x, out := torch.empty_like(x))
    assert capsys.readouterr().out == "[0.33 ... 2.  ]\n" and results() == [("x", "PASS"), ("out", "PASS")]
    assert (tmp_path / "tensor" / "third_out.data").read_bytes() == out.view(torch.uint8).numpy().tobytes()


def test_verify_builds_the_program_and_checks_it_without_a_run():
    def build(inputs, outputs, factor):
        with pypto.function("scaled", *inputs, *outputs):
            outputs[0][:] = inputs[0] * factor

    pypto.verify(build, [pypto.from_torch(ramp(2))], [pypto.from_torch(blank(2))], [None, ramp(2) * 3], 3.0)
    assert [result for _, result in results()] == ["NO_COMPARE", "PASS"]
    same(launch(ramp(2), blank(2)), [3, 6])
    assert len(results()) == 2 and not pypto.get_verify_options()["enable_pass_verify"]


def test_bad_arguments():
    for goldens in ([ramp(1).npu()], [pypto.from_torch(ramp(1).npu())], [pypto.tensor([1], FP32)], [1], ramp(1)):
        with pytest.raises(PyptoRtError):
            pypto.set_verify_golden_data(goldens=goldens)
    with pytest.raises(VerifyError, match=r"\$row"):
        pypto.pass_verify_save(pypto.tensor([1], FP32), "x_$row", column=1)
