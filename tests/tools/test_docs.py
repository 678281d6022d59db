import shutil
import subprocess

import pytest

from tests.pages import blocks_of, run_page


def test_the_tutorial_runs(backend, tmp_path):
    names = run_page("tutorial.md", tmp_path)
    attention, arguments = names["attention"], [names[name] for name in ("q", "k", "v", "out")]
    assert not attention.check(*arguments)
    text = attention.explain(*arguments)
    assert "parallel together with the loop around it" in text and text.count("in order") == 1


def test_the_debugging_page_runs_and_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = run_page("debugging.md", tmp_path)
    *printed, explanation = blocks_of("debugging.md", "text")
    assert "".join(printed) in capsys.readouterr().out
    # What follows depends on the processor, and on the compiler's choices of the day.
    assert explanation.splitlines()[0] == names["text"].splitlines()[0]


def test_the_checking_page_runs_and_prints_what_it_shows(tmp_path, capsys):
    run_page("checking.md", tmp_path)
    (printed,) = blocks_of("checking.md", "text")
    assert printed in capsys.readouterr().out.replace(f"{tmp_path}/", "")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_model_that_goes_to_c_gives_torchs_vectors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("deploy.md", tmp_path)
    (tmp_path / "main.c").write_text(*blocks_of("deploy.md", "c"))
    printed = subprocess.check_output(*blocks_of("deploy.md", "sh"), shell=True, text=True)
    want = names["model"](*names["padded"]([5, 8, 13, 2], [21, 34]))[:, :2]
    assert [*map(float, printed.split())] == pytest.approx(want.flatten().tolist(), abs=1e-5)
