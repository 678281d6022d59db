import io
import subprocess
import sys
import threading

import pytest
import torch

import pypto
from pypto import cli
from pypto.backends import disk_cache
from pypto.tools import notice

PROGRAM = """
import os, sys, torch, pypto
import neighbour

@pypto.jit
def leaky(x: pypto.Tensor(), out: pypto.Tensor()):
    out[:] = x + pypto.tensor([4], pypto.DT_FP32)

if __name__ == "__main__":
    leaky(torch.ones(4), torch.ones(4))
    print(sys.argv[1:], os.environ["PYPTO_BACKEND"])
    sys.exit(3)
"""


def test_run_checks_and_profiles_an_unmodified_program(tmp_path, output):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    options = ["--check", "--profile", "--backend", "interpreter", str(tmp_path / "program.py"), "--check", "x"]
    done = subprocess.run([sys.executable, "-m", "pypto", "run", *options], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "['--check', 'x'] interpreter\n")
    assert "nothing has written" in done.stderr and "leaky: 1 launch" in done.stderr
    assert sorted(file.name for file in output.glob("*/*")) == ["profile.html", "profile.json"]


def test_a_programs_traceback_starts_in_the_program(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "program.py").write_text("1 / 0")
    assert cli.main(["run", str(tmp_path / "program.py")]) == 1
    said = capsys.readouterr().err
    assert "ZeroDivisionError" in said and said.count("File ") == 1


@pytest.mark.parametrize("argv", [[], ["run"], ["run", "missing.py"], ["run", "--backend", "x", __file__]])
def test_bad_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)
    assert "usage: pypto" in capsys.readouterr().err


def test_info(capsys):
    assert cli.main(["info"]) == 0
    facts = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert facts["threads"].startswith(f"{torch.get_num_threads()} ") and facts["backends"].startswith("cpu (in use)")
    assert "-bit vectors" in facts["processor"] and torch.__version__.startswith(facts["torch"])


def test_clearing_the_cache_spares_other_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path))
    disk_cache.store("key", bytes(2016))
    (tmp_path / "mine.txt").touch()
    cli.main(["cache"])
    assert "1 entry, 2 KiB" in capsys.readouterr().out
    cli.main(["cache", "clear"])
    assert "0 entries" in capsys.readouterr().out and [x.name for x in tmp_path.iterdir()] == ["mine.txt"]


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_text = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.has_text.set()


def test_a_slow_compile_says_so_on_a_terminal_alone(monkeypatch):
    def slow(x: pypto.Tensor(), wait):
        assert not wait or sys.stderr.has_text.wait(60)
        x[:] = x + 1.0

    def said(stream, wait=False, **options):
        monkeypatch.setattr(sys, "stderr", stream)
        pypto.jit(slow, **options)(torch.ones(1), wait)
        return stream.getvalue()

    monkeypatch.setattr(notice, "PATIENCE_SECONDS", 3600)
    assert not said(Terminal())
    monkeypatch.setattr(notice, "PATIENCE_SECONDS", 0)
    assert said(Terminal(), wait=True).startswith("pypto: tracing `slow` ...\npypto: tracing `slow` took")
    assert not said(io.StringIO()) and not said(Terminal(), host_options={"compile_monitor_enable": 0})
