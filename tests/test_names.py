import ast
from collections import defaultdict
from pathlib import Path

import pypto


def test_no_two_classes_have_one_name():
    root, files = Path(pypto.__file__).parent, defaultdict(list)
    for path in root.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(path.relative_to(root)))
    assert len(files) > 200
    assert {name: where for name, where in files.items() if len(where) > 1} == {}
