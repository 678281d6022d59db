"""Exported kernels, called from C and through ctypes."""

import ctypes
import functools
import keyword
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pypto
from benchmarks.exported import as_library, bound
from benchmarks.first_call import as_tuple
from benchmarks.hard_workloads import HARD_WORKLOADS
from benchmarks.workloads import WORKLOADS
from pypto import DYNAMIC, STATIC, Tensor, cli
from pypto.backends.cpu.codegen.memory import HostScratch
from pypto.backends.cpu.export import names
from pypto.error import FeError, PyptoRtError
from tools.write_c_names import HEADERS, INCLUDES

OK, SIZE, NO_MEMORY, OVERLAP, NULL, CHECK = 0, 1, 2, 3, 5, 6
Rows = Tensor([DYNAMIC, STATIC])


@pypto.jit
def scale(x: Rows, out: Rows, factor=2.0):
    for i in pypto.loop(0, x.shape[0], 64):
        out[i:, :] = x[i : i + 64] * factor


def function(kernel, folder, *args, **kwargs):
    exported = kernel.export(folder, *args, **kwargs)
    native = as_library(exported)[exported.symbol]
    return lambda *values: native(*(ctypes.c_int64(x.data_ptr() if torch.is_tensor(x) else x) for x in values))


def run_c(folder, source, compiler="gcc", **variables):
    (main := folder / "main.c").write_text(source)
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-lm", "-lpthread"]
    subprocess.run([compiler, main, *folder.glob("*.o"), *flags, "-o", folder / "main"], check=True)
    return subprocess.check_output([folder / "main"], text=True, env=variables, timeout=120).strip()


@pytest.mark.parametrize("workload", WORKLOADS + HARD_WORKLOADS, ids=lambda workload: workload.name)
def test_the_same_bits_as_the_jit(workload, tmp_path):
    inputs = workload.inputs()
    expected = [torch.zeros(x.shape, dtype=x.dtype) for x in as_tuple(workload.reference(*inputs))]
    found = [x.clone() for x in expected]
    workload.kernel(*inputs, *expected)
    assert bound(workload.kernel, [*inputs, *found], tmp_path)() == OK
    assert all(map(torch.equal, found, expected))


def test_a_number_is_baked_in_although_it_was_changing(tmp_path):
    x, out = torch.randn(2, 100, 8)
    for factor in (3.0, 4.0, 5.0):
        scale(x, out, factor)
    assert function(scale, tmp_path, x[:1], out[:1], factor=7.0)(x, out, 100, 100) == OK
    assert torch.equal(out, x * 7)
    assert "factor is fixed at 7.0" in (tmp_path / "scale.h").read_text()


def test_error_codes(tmp_path):
    x, out = torch.ones(2, 10, 8)
    apart, in_place = function(scale, tmp_path, x, out), function(scale, tmp_path, x, x, symbol="in_place")
    assert [apart(x, out, -1, 10), apart(x, out, 10, 1 << 48), apart(0, out, 10, 10)] == [SIZE, SIZE, NULL]
    assert [apart(x, x, 10, 10), apart(x, x[9], 10, 1), in_place(x, out, 10, 10)] == [OVERLAP] * 3
    assert x.eq(1).all()
    assert out.eq(1).all()
    assert [apart(0, 0, 0, 0), apart(x, x[9], 1, 1), in_place(x, x, 10, 10)] == [OK] * 3
    assert x[:, 0].tolist() == [2] * 9 + [4]


def test_no_memory(tmp_path):
    @pypto.jit
    def greedy(count: Tensor, out: Tensor):
        local = pypto.tensor([count[0], 8], pypto.DT_FP32)
        local[0:1] = out + 1
        out[:] = local[count[1] : count[1] + 1]

    call = function(greedy, tmp_path, count := torch.tensor([5, 0]), out := torch.zeros(1, 8))
    assert (call(count, out), out[0, 0]) == (OK, 1)
    assert call(count.add_(torch.tensor([1 << 46, 0])), out) == NO_MEMORY


def test_no_byte_count_wraps(tmp_path):
    Vector, Matrix = Tensor([DYNAMIC]), Tensor([DYNAMIC, DYNAMIC])

    @pypto.jit
    def corner(x: Matrix, out: Tensor):
        out[:] = x[0:1, 0:1]

    @pypto.jit
    def through_local(a: Vector, b: Vector, out: Tensor):
        local = Tensor([a.shape[0] * b.shape[0]], pypto.DT_FP32)
        local[5:] = a[0:1]
        out[:] = local[5:6]

    @pypto.jit
    def as_result(a: Vector, b: Vector) -> Tensor:
        result = Tensor([a.shape[0] * b.shape[0]], pypto.DT_FP32)
        result[0:] = a[0:1]
        return result

    (out, x), large = torch.ones(2, 1), 1 << 32  # in this order, a huge `x` does not overlap `out`
    call = function(corner, tmp_path, x[None], out[None])
    assert [call(x, out, *sizes) for sizes in [(large, large), (1 << 31, 1 << 31), (1 << 47, 0)]] == [SIZE, SIZE, OK]
    assert function(as_result, tmp_path, x, x)(x, x, out, large, large) == SIZE
    assert function(through_local, tmp_path, x, x, out)(x, x, out, large, large) == NO_MEMORY
    with pytest.raises(PyptoRtError, match="could not allocate"):
        through_local(x.expand(large), x.expand(large), out)
    with pytest.raises(PyptoRtError, match="does not fit in memory"):
        as_result(x.expand(large), x.expand(large))


def test_scratch_for_many_threads_does_not_wrap(tmp_path, monkeypatch):
    plan = HostScratch.__init__
    monkeypatch.setattr(
        HostScratch, "__init__", lambda self, x: plan(self, x) or setattr(self, "worker_bytes", 1 << 64)
    )
    assert function(scale, tmp_path, *(tensors := torch.ones(2, 1, 8)))(*tensors, 1, 1) == NO_MEMORY


def test_results_follow_the_arguments(tmp_path):
    rows = pypto.symbolic_scalar("rows")
    kind = Tensor([rows, 4], pypto.DT_FP32)

    @pypto.jit
    def add(a: kind, b: kind) -> kind:
        out = pypto.tensor([rows, 4], pypto.DT_FP32)
        for i in pypto.loop(rows):
            out[i] = a[i] + b[i]
        return out

    a, b, out = torch.randn(3, 5, 4)
    call = function(add, tmp_path, a, b)
    assert (call(a, b, out, 5, 4), call(a, b, out, 5, 5)) == (SIZE, OK)
    assert torch.equal(out, a + b)


def named(name, *parameters):
    scope, annotated = {"Rows": Rows}, ", ".join(f"{x}: Rows" for x in parameters)
    exec(f"def {name}({annotated}): {parameters[-1]}[0:1] = {parameters[0]}[0:1]", scope)
    return pypto.jit(scope[name])


@pytest.mark.parametrize("compiler", ["gcc", "g++"])
def test_any_names_link_into_one_program(tmp_path, compiler):
    parameters = ["int", "int_", "new", "I", "NULL", "int64_t", "x", "x_rows", "__attribute__", "größe", "errno", "_"]
    names = ["kernel", "f0", "exp", "malloc", "main", "template", "核", "INT32_MAX", "_", "pypto_set_num_threads"]
    tensors = torch.zeros(len(parameters), 1, 2)
    exports = [named(name, *parameters).export(tmp_path, *tensors) for name in names]
    assert [each.symbol for each in exports[:3]] == ["kernel", "f0", "exp_kernel"]
    arguments = ", ".join([*(f"data[{n}]" for n in range(len(parameters))), *["1"] * len(parameters)])
    source = "".join(f"#include <{name}.h>\n" for name in ("complex", "errno", "math", "stdio", "stdlib"))
    source += "".join(f'#include "{each.header.name}"\n' for each in exports * 2)
    calls = "".join(f"data[0][0]++; sum += {each.symbol}({arguments}); sum += data[11][0];" for each in exports)
    source += f'int main(void) {{ static float data[12][2], sum; {calls} printf("%g", sum); }}\n'
    assert run_c(tmp_path, source, compiler) == "55"


@pytest.mark.parametrize("compiler", ["gcc", "g++"])
def test_no_name_in_the_c_library_can_clash(tmp_path, compiler):
    """Tries every word of its headers as a function and as a parameter, and each header's name as a file."""
    includes = f"#ifndef _GNU_SOURCE\n#define _GNU_SOURCE\n#endif\n{INCLUDES}"
    text = subprocess.check_output([compiler, "-E", "-P", "-dD", "-xc", "-"], input=includes, text=True)
    words = sorted(set(re.findall(r"\b[A-Za-z]\w*", text)) - set(keyword.kwlist))
    declarations = "".join(
        f"int32_t {names.function_name(word)}(float ***{names.parameter_names([word])[0]});\n" for word in words
    )
    for header in Path("/usr/include").glob("*.h"):
        if header.stem in HEADERS.split() or header.stem == "features":
            (tmp_path / f"{names.file_stem(header.stem)}.h").write_text("#error this hides the system's\n")
    linkage = 'extern "C" {{{}}}' if compiler == "g++" else "{}"
    (main := tmp_path / "main.c").write_text(includes + linkage.format(declarations))
    subprocess.run([compiler, "-fsyntax-only", "-Wall", "-Werror", "-I", tmp_path, main], check=True)


def test_a_kernel_with_a_name_from_the_c_library_gets_another(tmp_path):
    found = [named(name, "x", "y").export(tmp_path, *torch.zeros(2, 1, 2)) for name in ("uint", "features")]
    assert [(x.header.name, x.symbol) for x in found] == [("uint.h", "uint_kernel"), ("features_kernel.h", "features")]


THREADED = r"""
#define _GNU_SOURCE
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include "scale.h"
#include "triple.h"
enum { ROWS = 4096, SIZE = ROWS * 256 };

static void *work(void *seed) {
    float *x = malloc(SIZE * 4), *y = malloc(SIZE * 4), *z = malloc(SIZE * 4);
    for (long turn = 0; turn < 12; turn++) {
        for (long n = 0; n < SIZE; n++) x[n] = n % 1000 + turn + (long)seed;
        if (scale(x, y, ROWS, ROWS) || triple(y, z, ROWS, ROWS)) abort();
        for (long n = 0; n < SIZE; n++) if (z[n] != 6 * x[n]) abort();
        if (turn % 4 == 0) usleep(30000); /* so that the pool falls asleep */
    }
    return 0;
}

static void show_threads(void) {
    int count = -2;
    for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) count++;
    printf("%d ", count);
    fflush(stdout);
}

static volatile sig_atomic_t has_stopped;
static void stop(int number) { for (has_stopped = number;;) pause(); }
static void *read_from(void *x) { return scale(x, malloc(SIZE * 4), ROWS, ROWS), x; }

int main(void) {
    work(0), show_threads();
    pypto_set_num_threads(5);
    work(0), show_threads();
    pthread_t callers[4];
    for (long n = 0; n < 4; n++) pthread_create(callers + n, 0, work, (void *)n);
    for (long n = 0; n < 4; n++) pthread_join(callers[n], 0);
    if (!fork()) return work(0), show_threads(), 0;
    int status;
    wait(&status);

    /* A call stops where it first reads a page that it may not, and so still has the pool at the fork. */
    signal(SIGSEGV, stop);
    pthread_create(callers, 0, read_from, mmap(0, SIZE * 4, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    while (!has_stopped) usleep(1000);
    if (!status && !fork()) return signal(SIGSEGV, SIG_DFL), work(0), show_threads(), 0;
    wait(&status);
    return status != 0;
}
"""


def test_kernels_share_one_pool_among_callers_and_after_a_fork(tmp_path):
    scale.export(tmp_path, *torch.empty(2, 1, 256))
    scale.export(
        tmp_path,
        *torch.empty(2, 1, 256),
        3.0,
        symbol="triple",
        cpu=os.uname().machine.replace("_", "-"),
    )
    assert run_c(tmp_path, THREADED, OMP_NUM_THREADS="3") == "3 5 5 5"
    assert 1 < int(run_c(tmp_path, THREADED).split()[0]) <= len(os.sched_getaffinity(0))


def test_refusals_write_nothing(tmp_path):
    @pypto.jit
    def talkative(x: Tensor):
        pypto.debug_print(x)

    x, out = torch.zeros(2, 8, 8)
    export = functools.partial(scale.export, tmp_path / "build")
    for attempt, message in [
        (lambda: export(x.T, out), "`x` has strides"),
        (lambda: export(x, out, cpu="abacus"), "cpu must be None or one of"),
        (lambda: export(x, out, symbol="../x"), "symbol must be"),
        (lambda: export(x, out, symbol="free"), "symbol must be"),
        (lambda: talkative.export(tmp_path / "build", x), r"(?s)debug_print needs Python.*pypto.debug_print\(x\)"),
    ]:
        with pytest.raises(FeError, match=message):
            attempt()
    assert not list(tmp_path.iterdir())


def test_only_its_own_files_are_replaced(tmp_path):
    tensors = torch.zeros(2, 1, 8)
    for factor in (3.0, 4.0):
        own = scale.export(tmp_path / "own", *tensors, factor)
    assert "fixed at 4.0" in own.header.read_text() and len(list(own.header.parent.iterdir())) == 2
    strangers = [
        ("scale.h", lambda path: path.write_text("float scale(float);")),
        ("scale.h", lambda path: path.write_text(own.header.read_text() + "int added_by_hand(void);")),
        ("scale.h", lambda path: path.symlink_to(own.header)),
        ("scale.o", lambda path: path.symlink_to(tmp_path / "missing")),
        ("scale.o", Path.mkdir),
        ("scale.o", Path.touch),
        ("scale.o", lambda path: subprocess.run(["gcc", "-xc", "-c", "-", "-o", path], input=b"int x;", check=True)),
        ("scale.o", lambda path: subprocess.run(["ld", "-r", own.object_file, "-o", path], check=True)),
    ]
    for number, (name, make) in enumerate(strangers):
        (folder := tmp_path / str(number)).mkdir()
        make(path := folder / name)
        before = path.lstat()
        with pytest.raises(FeError, match=f"{name} is there already"):
            scale.export(folder, *tensors)
        after = path.lstat()
        assert list(folder.iterdir()) == [path] and (after.st_ino, after.st_mtime) == (before.st_ino, before.st_mtime)


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", [])
    command = ["export", "-o", str(tmp_path), __file__]
    assert cli.main([*command, "scale", "float32[3,8]", "@1", "factor=-0.5"]) == 0
    scale.export(tmp_path / "direct", x := torch.empty(3, 8), x, factor=-0.5)
    for name in ("scale.h", "scale.o"):
        assert (tmp_path / name).read_bytes() == (tmp_path / "direct" / name).read_bytes()
    assert [cli.main([*command, "scal"]), cli.main([*command, "scale", "float33[3]"])] == [1, 1]
    assert "no kernel `scal`. It has: scale" in (errors := capsys.readouterr().err)
    assert "'float33[3]' is not a tensor" in errors


def test_the_example():
    script = Path(__file__).parents[2] / "examples/export/classify.py"
    rows = subprocess.check_output([sys.executable, script], text=True).splitlines()[-5:]
    expected = (4 * torch.eye(3)).softmax(-1)[[0, 1, 2, 0, 1]]
    assert rows == [" ".join(f"{x:.3f}" for x in row) for row in expected]


def test_a_failed_check_is_a_status(tmp_path):
    @pypto.jit
    def pick(table: Tensor, ids: Tensor, out: Tensor):
        out[:] = table[ids]

    table, ids, out = torch.arange(3.0), torch.tensor([2, -3]), torch.zeros(2)
    native = function(pick, tmp_path, table, ids, out)
    assert native(table, ids, out) == OK and out.tolist() == [2, 0]
    assert native(table, ids + 1, out) == CHECK
