import runpy

from tests.pages import blocks_of


def test_the_readmes_kernel_and_model_run(tmp_path):
    (tmp_path / "readme.py").write_text("\n".join(blocks_of("../README.md")), encoding="utf-8")
    assert abs(runpy.run_path(str(tmp_path / "readme.py"))["out"].sum().item() - 2000) < 0.1
