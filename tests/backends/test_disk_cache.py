import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pypto
from pypto import Tensor
from pypto.backends import disk_cache
from pypto.backends.cpu.llvm import machine_code
from pypto.error import PyptoWarning

PROGRAM = """
import pypto, torch
@pypto.frontend.jit
def kernel(x: pypto.Tensor, out: pypto.Tensor):
    out[:] = x * 8.0
out = torch.zeros(8, 8)
kernel(torch.ones(8, 8), out)
assert out.eq(8).all()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    scaled(0.0)  # the library is compiled by now
    seen, compile_module = [], machine_code.object_code
    monkeypatch.setattr(machine_code, "object_code", lambda module: seen.append(module) or compile_module(module))
    return seen


def scaled(factor):
    @pypto.frontend.jit
    def kernel(out: Tensor):
        out[:] = out * factor

    out = torch.ones(4)
    kernel(out)
    return out[0].item()


def test_an_equal_program_is_found_and_a_different_one_is_not(folder, compilations):
    assert [scaled(2.0), scaled(2.0), scaled(3.0)] == [2, 2, 3]
    assert len(compilations) == 2


def test_a_changed_compiler_finds_nothing(folder, compilations, monkeypatch):
    scaled(2.0)
    monkeypatch.setattr(disk_cache, "compiler_digest", lambda: "another")
    assert (scaled(2.0), len(compilations)) == (2, 2)


@pytest.mark.parametrize("source", ["ir/expr.py", "passes/simplify.py", "schedule/fuse.py", "backends/scratch.py"])
def test_the_digest_covers_each_stage_of_the_compiler(source, monkeypatch):
    before, read = disk_cache.compiler_digest(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * path.match(source))
    assert disk_cache.compiler_digest.__wrapped__() != before


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-99] + bytes(98) + b"!"]
)
def test_a_damaged_entry_is_rebuilt(folder, compilations, damage):
    scaled(2.0)
    for entry in folder.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert (scaled(2.0), scaled(2.0), len(compilations)) == (2, 2, 2)


def test_an_entry_under_anothers_name_is_refused(folder):
    disk_cache.store("a", b"code")
    (folder / "a.pto").rename(folder / "b.pto")
    assert disk_cache.load("b") is None


def test_an_unwritable_folder_only_costs_time(folder, compilations, monkeypatch):
    (folder.parent / "file").touch()
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(folder.parent / "file" / "cache"))
    assert (scaled(2.0), scaled(2.0), len(compilations)) == (2, 2, 2)


def test_a_write_that_fails_leaves_no_file(folder):
    (folder / "taken.pto" / "folder").mkdir(parents=True)
    disk_cache.store("taken", b"code")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        disk_cache.store("large", bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [entry.name for entry in folder.iterdir()] == ["taken.pto"]


def test_the_oldest_entries_make_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 16_000)
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    for number in range(60):
        disk_cache.store(str(number), bytes(500))
        os.utime(folder / f"{number}.pto", (number, number))
        assert sum(entry.stat().st_size for entry in folder.glob("*.pto")) <= 16_000
    assert (disk_cache.load("0"), disk_cache.load("59"), (folder / "notes.txt").exists()) == (None, bytes(500), True)


def test_clearing_and_eviction_remove_only_entries(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 16_000)
    disk_cache.store("kept", b"code")
    elsewhere = (folder / "kept.pto").rename(folder.parent / "kept.pto")
    (folder / "kept.pto").symlink_to(elsewhere)
    (folder / "folder.pto").mkdir()
    os.mkfifo(folder / "pipe.pto")
    for name, size in (("model", 9_000), ("0" * 64, 100), ("empty", 0), ("large", 20_000)):
        (folder / f"{name}.pto").write_bytes(bytes(size))
        os.utime(folder / f"{name}.pto", (0, 0))
    others = set(folder.iterdir())
    (folder / ".openpto-draft-x.pto").touch()
    for number in range(40):
        disk_cache.store(str(number), bytes(500))
    assert 20 < len(disk_cache.entries(folder)) < 31
    assert disk_cache.load("kept") is None and disk_cache.load("pipe") is None
    disk_cache.clear()
    assert set(folder.iterdir()) == others and elsewhere.exists()


@pytest.mark.parametrize("mode", [0o666, 0o620])
def test_an_entry_that_others_can_write_is_rebuilt(folder, compilations, mode):
    scaled(2.0)
    for entry in folder.iterdir():
        entry.chmod(mode)
    assert (scaled(2.0), scaled(2.0), len(compilations)) == (2, 2, 2)


@pytest.mark.parametrize(("name", "mode"), [(".", 0o777), (".", 0o770), (".", 0o1777), ("..", 0o777), ("..", 0o775)])
def test_a_folder_that_others_can_write_or_replace_is_not_used(folder, name, mode):
    disk_cache.store("old", b"code")
    (folder / name).chmod(mode)
    with pytest.warns(PyptoWarning, match="another user can write") as caught:
        disk_cache.store("new", b"code")
        assert disk_cache.load("old") is None
    assert len(caught) == 1 and [entry.stem for entry in folder.iterdir()] == ["old"]


def test_a_sticky_parent_and_a_link_to_a_private_folder_are_safe(folder, monkeypatch):
    disk_cache.store("key", b"code")
    folder.parent.chmod(0o1777)
    (link := folder.parent / "link").symlink_to(folder)
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(link))
    assert disk_cache.load("key") == b"code"


def test_what_another_user_owns_is_neither_loaded_nor_cleared(folder, monkeypatch):
    disk_cache.store("key", b"code")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.warns(PyptoWarning, match="another user can write"):
        assert disk_cache.load("key") is None
    disk_cache.clear()
    assert (folder / "key.pto").exists()


def test_what_it_makes_is_private_whatever_the_umask(folder, monkeypatch):
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(folder / "a" / "b"))
    umask = os.umask(0)
    try:
        disk_cache.store("key", b"code")
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o77 for path in (folder, *folder.rglob("*"))] == [0] * 4
    assert disk_cache.load("key") == b"code"


def test_processes_share_a_folder(folder):
    processes = [subprocess.Popen([sys.executable, "-c", PROGRAM]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert all(disk_cache.load(entry.stem) for entry in folder.iterdir())
