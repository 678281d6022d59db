import pytest

from tests.pages import run_page


def test_the_guides_examples_run(backend, tmp_path):
    run_page("language.md", tmp_path)


@pytest.mark.parametrize("page", ["spellings.md", "gradients.md", "numbers.md", "options.md", "ascend.md"])
def test_a_page_runs(page, npu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, tmp_path)
