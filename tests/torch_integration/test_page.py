from tests.pages import run_page


def test_the_pages_examples_run(npu, fresh_compiler, tmp_path):
    run_page("pytorch.md", tmp_path)
