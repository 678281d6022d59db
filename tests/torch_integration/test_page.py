from tests.pages import run_page


def test_the_pages_examples_run(npu, fresh_compiler, tmp_path):
    run_page("pytorch.md", tmp_path)


def test_the_page_on_modules_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    run_page("models.md", tmp_path)
