import re
import runpy
from pathlib import Path

GUIDE = Path(__file__).parents[2] / "docs" / "language.md"


def test_the_guides_examples_run(backend, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)
    assert len(blocks) > 3 and all("assert" in block for block in blocks)
    script = tmp_path / "guide.py"
    script.write_text("\n".join(blocks), encoding="utf-8")
    runpy.run_path(str(script))
