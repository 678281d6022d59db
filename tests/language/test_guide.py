from tests.pages import run_page


def test_the_guides_examples_run(backend, tmp_path):
    run_page("language.md", tmp_path)


def test_the_page_on_tensors_runs(tmp_path):
    run_page("tensors.md", tmp_path)
