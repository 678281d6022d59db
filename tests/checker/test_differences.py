"""Every row of the table of differences: its example is reported, and its portable form is clean and does the same."""

import math
import re
import runpy
import textwrap
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import pypto
from pypto import Tensor
from pypto.checker import switch
from pypto.checker.limits import differences
from pypto.error import PyptoError, PyptoWarning

ROWS, CHIPS = differences.rows(), ("DAV_2201", "DAV_3510")
TENSORS = "x, y, h, k, w, b, ids, out"
PARAMETERS = TENSORS.replace(",", ": Tensor(),") + ": Tensor()"


def names():
    torch.manual_seed(0)
    tensors = {
        "x": torch.randn(8, 32),
        "y": torch.randn(8, 32),
        "h": torch.randn(8, 32).half(),
        "out": torch.zeros(8, 32),
    }
    tensors |= {"k": torch.rand(8, 32).argsort().int(), "w": torch.randn(32, 32), "b": torch.randn(32)}
    tensors |= {"ids": torch.tensor([3, 0, 7, 1, 6, 2, 5, 4]).int(), "linear": torch.nn.Linear(32, 32), "scales": {}}
    words = {"Tensor": Tensor, "DYNAMIC": pypto.DYNAMIC, "NZ": pypto.TileOpFormat.TILEOP_NZ}
    return tensors | words | {"pypto": pypto, "torch": torch, "F": F, "math": math}


def program_of(code):
    """Completes an example. It is a kernel's statements, or defines or calls `kernel`, or is a builder's block."""
    if "pypto.function" in code:
        return code
    if "kernel(" not in code:
        code = f"def kernel({PARAMETERS}):\n    n = ids[0]\n{textwrap.indent(code, '    ')}\nkernel({TENSORS})"
    if "def kernel" not in code:
        code = f"def kernel(x: Tensor(), out: Tensor()):\n    out[:] = x * 2.0\n{code}"
    if not re.search(r"^(out = )?kernel\(", code, re.MULTILINE):
        code += "\nkernel(x, out)"
    return code if "@pypto.jit" in code else code.replace("def kernel", "@pypto.jit\ndef kernel")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a program under `PYPTO_CHECK`, with tile shapes set. Returns the findings and the program's names."""

    def run(program, chip):
        found, file = [], tmp_path / f"example{len([*tmp_path.iterdir()])}.py"
        monkeypatch.setenv("PYPTO_CHECK", chip)
        monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
        monkeypatch.setattr(switch, "report", found.extend)
        file.write_text(program, encoding="utf-8")
        with pypto.options(), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", PyptoWarning)
            pypto.set_vec_tile_shapes(32, 32, 32)
            pypto.set_cube_tile_shapes(*[[128, 128]] * 3)
            return found, runpy.run_path(str(file), names())

    return run


def is_of(row, finding):
    if row.section in ("operations", "memory"):
        return finding.kind == row.kind and re.search("`.+`", finding.advice)
    return (
        re.fullmatch(re.escape(row.message("@")).replace("@", ".+"), finding.message) and row.advice == finding.advice
    )


@pytest.mark.parametrize("key", [key for key, row in ROWS.items() if row.example])
def test_row(run, key):
    row = ROWS[key]
    for chip in CHIPS:
        findings, portable = run(program_of(row.portable), chip)
        assert not findings, "\n".join(map(str, findings))
    if row.kind == "error":
        with pytest.raises((PyptoError, ZeroDivisionError)):
            run(program_of(row.example), chip)
        return
    findings, example = run(program_of(row.example), chip)
    assert any(is_of(row, each) for each in findings), "\n".join(map(str, findings))
    for name in "out", "k":
        torch.testing.assert_close(portable[name], example[name])


def test_each_row_that_the_source_names_is_in_the_table():
    texts = (path.read_text(encoding="utf-8") for path in Path(pypto.__file__).parent.rglob("*.py"))
    named = {key for text in texts for key in re.findall(r'note_extension\(\s*f?"([^"]*)"', text)}
    assert len(named) > 40 and named <= ROWS.keys()


def test_an_operation_on_a_whole_dynamic_axis_is_reported_on_its_own_line(run):
    findings, _ = run(program_of("def kernel(x: Tensor([DYNAMIC, 32]), out: Tensor()):\n    pypto.sum(x, 0)"), CHIPS[0])
    assert [(each.line, is_of(ROWS["whole_axis"], each)) for each in findings] == [(3, True)]


def test_each_spelling(run):
    rows = differences.spellings()

    def program(codes):
        lines = "".join(f"    values.append((\n        {code}\n    ))\n" for code in codes)
        body = f"def kernel({PARAMETERS}) -> list[Tensor]:\n    values = []\n{lines}    return values\n"
        return f"@pypto.jit\n{body}values = kernel({TENSORS})"

    findings, _ = run(program(each.example for each in rows), CHIPS[0])
    for row in rows:
        assert any(row.portable in each.advice and each.location.text == row.example for each in findings), row
    conv_tiles = "pypto.pypto_impl.TileL1Info(1, 1, 16, 16, 8, 8, 16, 1)"
    for chip in CHIPS:
        findings, ours = run(f"pypto.set_conv_tile_shapes({conv_tiles})\n{program(x.portable for x in rows)}", chip)
        assert not [str(each) for each in findings if each.location.text != "return values"]
    for row, value in zip(rows, ours["values"], strict=True):
        torch.testing.assert_close(value, eval(row.example, names()), atol=1e-5, rtol=1e-4, msg=row.example)


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("torch.exp(x)", "Write `pypto.exp(input)`"),
        ("x.clone().clamp_(0.0, 1.0)", "write `pypto.clip(x, 0.0, 6.0)`\nStore the result with `x[:] = ...`"),
        ("torch.kron(x, x)", "`first(x, y); second(kron(y), out)`"),
    ],
)
def test_advice_for_an_operator_without_a_row_of_its_own(run, code, advice):
    (finding,), _ = run(program_of(code), CHIPS[0])
    assert finding.advice.endswith(advice)


@pytest.mark.parametrize(
    ("code", "lines"),
    [
        ("if n > 1 or n < 0: pass", [1]),
        ("if not n: pass", [1]),
        ("if 1 < n < 5: pass", [1]),
        ("m = 1 if n else 2", [1]),
        ("if x.dim == 2 and n > 1: pass", [1]),
        ("if x.dim == 2 and not x.is_empty(): m = 1 if x.dim else 2", []),
        ("for i in pypto.loop(4):\n    if i > n:\n        continue\n    m = i", [3]),
        ("def helper(t):\n    return (u := t + t) * u\nhelper(x)", [2]),
        ("def helper(t, **_):\n    with torch.no_grad():\n        return t + t\nhelper(x)", []),
        ("def inner():\n    if n: pass\ndef outer(**_):\n    inner()\nouter()", [2]),
        ("out[:8, :32] = x; out[:, 0:] = x", []),
        ("out[0, :4] = b[0:4]", [1]),
        ("out[0:] = x[-2:]", []),
        ("out[:] = pypto.full([8, 32], n, x.dtype, valid_shape=[n, 32]) + pypto.triu(x, n)", []),
        ("out[:] = pypto.maximum(x, n)", [1]),
        ("out[:] = pypto.full([8, 32], n / 2, x.dtype)", [1]),
        ("out[:] = x * torch.ones(32)", [1]),
        ("out[:] = torch.ones(8, 32)", [1]),
        ("out[:] = torch.randn(8, 32)", [1]),
        ("k[0, 0] = round(n / 2)", [1]),
        ("t, v = x + y, x * y\nif n: t[:] = v\nelse: out[:] = v + t", []),
        ("v = x * y; out[:] = v; y[:] = v", []),
        ("for i in pypto.loop(2):\n    for _ in pypto.loop(2):\n        pypto.is_loop_begin(i)", []),
    ],
)
def test_near_misses(run, code, lines):
    findings, _ = run(program_of(code), CHIPS[0])
    assert [each.line - 3 for each in findings] == lines, "\n".join(map(str, findings))


UNREPORTED = {
    "changed_global": """
        @pypto.jit
        def kernel(x: Tensor(), out: Tensor()): out[:] = x * scale
        for scale in 2.0, 3.0: kernel(x, out)
        assert out.equal(x * 3)""",
    "annotation_checks": """
        @pypto.jit
        def kernel(x: Tensor([8, 32], pypto.DT_FP32)): ...
        kernel(x)
        with raises(match="does not match the dtype"): kernel(k)""",
    "simulation": """
        @pypto.jit(runtime_options={"run_mode": pypto.RunMode.SIM})
        def kernel(x: Tensor(), out: Tensor()): out[:] = x
        kernel(x, out)
        assert out.equal(x)""",
    "concrete_scalar": """
        @pypto.jit
        def kernel(k: Tensor()):
            m = pypto.SymbolicScalar(5)
            k[0, 0] = int(isinstance(m, pypto.SymbolicScalar))
        kernel(k.zero_())
        assert k.sum() == 1""",
    "helper_parameter": """
        def helper(x): x = x + 1.0
        @pypto.jit
        def kernel(x: Tensor(), out: Tensor()): helper(x); out[:] = x
        kernel(x, out)
        assert out.equal(x)""",
    "builder_count": """
        with pypto.function("f", pypto.tensor([8])): ...
        with raises(match="1 parameters, and got 0"): pypto.runtime._device_run_once_data_from_host()""",
    "builder_size": """
        with pypto.function("f", s := pypto.tensor([8, 32]), t := pypto.tensor([8, 32])): t[:] = s + 1.0
        pypto.runtime._device_run_once_data_from_host(pypto.from_torch(x[:4]), pypto.from_torch(out))
        assert out.equal(torch.cat([x[:4], x[4:] * 0]) + 1)""",
}


@pytest.mark.parametrize("key", [key for key, row in ROWS.items() if not row.example])
def test_row_that_no_check_reports(run, key, monkeypatch, tmp_path_factory):
    monkeypatch.chdir(tmp_path_factory.mktemp("run"))  # SIM writes a file
    prelude = "import functools, pytest\nraises = functools.partial(pytest.raises, pypto.error.PyptoError)"
    findings, _ = run(prelude + textwrap.dedent(UNREPORTED[key]), CHIPS[0])
    assert not findings
