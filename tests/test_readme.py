import runpy

from tests.pages import blocks_of


def test_the_readmes_kernel_runs(tmp_path):
    (block,) = blocks_of("../README.md")
    (tmp_path / "readme.py").write_text(block, encoding="utf-8")
    assert abs(runpy.run_path(str(tmp_path / "readme.py"))["out"].sum().item() - 2000) < 0.1
