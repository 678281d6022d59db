"""Runs the code of a page of the docs."""

import re
import runpy
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def blocks_of(page: str, language: str = "python") -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def run_page(page: str, folder: Path) -> dict:
    """Runs the Python blocks, in order, as one file. Each must assert something."""
    blocks = blocks_of(page)
    assert blocks and all("assert" in block for block in blocks)
    script = folder / "example.py"
    script.write_text("\n".join(blocks), encoding="utf-8")
    return runpy.run_path(str(script))
