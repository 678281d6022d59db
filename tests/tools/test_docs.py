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
    explanation, printed = blocks_of("debugging.md", "text")
    assert printed in capsys.readouterr().out
    # What follows depends on the processor, and on the compiler's choices of the day.
    assert explanation.splitlines()[0] == names["text"].splitlines()[0]
