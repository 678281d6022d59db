import ast
import re
from pathlib import Path

import pypto

ROOT = Path(pypto.__file__).parent
ALLOWED = {"torch_internals.py", "dynamo_internals.py", "old_dynamo.py"}


def private_names(tree):
    """The private modules that it imports, and the private attributes that it reads of other objects than `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.ImportFrom(module=name):
                yield from re.findall(r"\b_[a-zA-Z]\w*", name)
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=name), *_]):
                yield from re.findall(r"^_[a-zA-Z]\w*", name)


def test_three_files_hold_every_use_of_torchs_private_interfaces():
    paths = [path for folder in ("frontend", "torch_bridge", "runtime") for path in (ROOT / folder).glob("*.py")]
    texts = {path.name: path.read_text(encoding="utf-8") for path in paths if path.name not in ALLOWED}
    ours = {*re.findall(r"(?:self\.|def )(_\w+)", "".join(texts.values())), "_replace", "_asdict", "_make", "_getframe"}
    found = {name: set(private_names(ast.parse(text))) - ours for name, text in texts.items()}
    assert len(found) > 20
    assert {name: names for name, names in found.items() if names} == {}
