"""The format of saved programs: its table of names, and the files that each version wrote."""

import dataclasses
import json
import re
import typing
import zipfile
from pathlib import Path

import pytest
import torch

from pypto import DT_FP32
from pypto.ir import exchanges, expr, serialisation
from pypto.ir import nodes as ir
from pypto.ir.opcodes import OPCODES
from pypto.ir.saved_names import CHOICES, ENUMS, KINDS, VERSION, Names
from tests.distributed.conftest import alone as alone
from tests.torch_integration.saved import models

FILES = Path(models.__file__).parent


def test_every_class_and_field_of_the_ir_has_a_saved_name():
    classes = {x for module in (ir, exchanges) for x in vars(module).values() if dataclasses.is_dataclass(x)}
    leaves = classes - {base for each in classes for base in each.__bases__}
    fields = {each: {x.name for x in dataclasses.fields(each)} - {"loc"} for each in leaves}
    assert fields == {cls: set(names.in_file) for cls, names in KINDS.values() if dataclasses.is_dataclass(cls)}


def literals_in(hint):
    parts = typing.get_args(hint)
    return set(parts) if typing.get_origin(hint) is typing.Literal else set().union(*map(literals_in, parts))


def test_every_opcode_literal_and_member_has_a_saved_name():
    choices = {"opcode": set(OPCODES), "kind": literals_in(expr.OpKind)}
    for cls, names in KINDS.values():
        for field, hint in typing.get_type_hints(cls).items():
            if found := literals_in(hint):
                choices.setdefault(names.in_file[field], set()).update(found)
    assert choices == {key: set(names.in_file) for key, names in CHOICES.items()}
    for cls, names in ENUMS.values():
        assert set(cls.__members__) == set(names.in_file)


def test_renaming_a_class_a_field_and_a_string_changes_no_file(monkeypatch):
    @dataclasses.dataclass(eq=False)
    class PrefixScan(ir.Tile):
        operation: str
        source: ir.Tile

    one = ir.Fill(DT_FP32, (1,), (expr.ONE,), 1.0)
    entries = serialisation.encode(ir.Program("scan", [], [one, ir.Scan(DT_FP32, (1,), one.valid, "add", one)]))
    names = Names("dtype shape valid combiner=operation source")
    monkeypatch.setitem(KINDS, "Scan", (PrefixScan, names))
    monkeypatch.setitem(serialisation._SAVED_AS, PrefixScan, ("Scan", names))
    monkeypatch.setitem(CHOICES, "combiner", Names("add=sum"))
    program = serialisation.decode(entries)
    assert (type(program.body[1]), program.body[1].operation) == (PrefixScan, "sum")
    assert serialisation.encode(program) == entries


def names_in(version):
    """The kinds, fields, choices and roundings in the exported programs that have this version."""
    found = set()
    for path in FILES.glob("*.pt2"):
        with zipfile.ZipFile(path) as archive:
            graph = archive.read(next(x for x in archive.namelist() if x.endswith("models/model.json"))).decode()
        for text in re.findall(rf'"openpto {version} \w+ ((?:[^"\\]|\\.)*)"', graph):
            for entry in json.loads(json.loads(f'"{text}"'))["entries"]:
                found |= {(entry["is"], key) for key in entry if key != "is"}
                found |= {(key, x) for key, x in entry.items() if key in CHOICES and isinstance(x, str)}
                found |= {
                    *entry.get("rounding", {}).items(),
                    *(("banks", x) for x in entry.get("banks", ()) if x == "barrier"),
                }
    return found


def test_the_files_have_every_name_of_the_format():
    """A new name needs a new version, and a file of that version which has it."""
    names = {(key, x) for key, (_, each) in (KINDS | {"Rounding": ENUMS["Rounding"]}).items() for x in each.in_ir}
    names |= {(key, x) for key, each in CHOICES.items() for x in each.in_ir}
    in_version_2 = {("Remap", "hides_padding"), ("Elementwise", "hides_padding")}
    in_version_2 |= {("Check", key) for key in ("condition", "error", "message", "number")}
    in_version_3 = {("Bitcast", "stops"), ("stops", "gradient"), ("stops", "derivation"), ("Extent", "expr")}
    assert names_in(1) == names - in_version_2 - in_version_3
    assert names_in(3) - names_in(2) - names_in(1) == in_version_3
    assert names_in(2) - names_in(1) == in_version_2
    assert VERSION == 3


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
@pytest.mark.parametrize("name", models.MODELS)
def test_a_saved_file_gives_what_the_release_that_wrote_it_gave(backend, alone, name):
    extra = {"outcome.json": ""}
    if name.endswith("traced"):
        model = torch.jit.load(FILES / f"{name}.pt", _extra_files=extra)
    else:
        model = torch.export.load(FILES / f"{name}.pt2", extra_files=extra).module()
    actual, expected = models.outcome(model), json.loads(extra["outcome.json"])
    assert actual["printed"] == expected["printed"]
    torch.testing.assert_close(*([*map(torch.tensor, each["outputs"])] for each in (actual, expected)))
