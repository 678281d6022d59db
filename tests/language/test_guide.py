from tests.pages import run_page


def test_the_guides_examples_run(backend, tmp_path):
    run_page("language.md", tmp_path)
