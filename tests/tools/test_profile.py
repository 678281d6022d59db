import itertools
import json
import re
import threading

import pytest
import torch

import pypto
from pypto import DT_FP32, DYNAMIC, STATIC, Tensor
from pypto.tools import lines as line_tables

Rows = Tensor[[DYNAMIC, STATIC], DT_FP32]


@pypto.jit
def layer(x: Rows, w: Tensor(), out: Rows, label="project"):
    for row in pypto.loop(0, x.shape[0], 64):
        pypto.set_semantic_label(label)
        y = pypto.matmul(x[row : row + 64], w, DT_FP32)
        pypto.set_semantic_label("columns")
        out[row:, :] = y - pypto.amax(y, 0, keepdim=True)


@pypto.jit
def double(x: Tensor(), out: Tensor()):
    out[:] = x * 2.0


def arguments(rows=100):
    return torch.randn(rows, 128), torch.randn(128, 96), torch.empty(rows, 96)


def bars(profile, tmp_path):
    profile.save_trace(tmp_path / "trace.json")
    return [x for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if x["ph"] == "X"]


def test_counts_are_exact_and_results_are_the_same_bits():
    x, w, out = arguments()
    layer(x, w, expected := out.clone())
    with pypto.profile() as p:
        for _ in range(3):
            layer(x, w, out)
    layer(x, w, expected)
    assert torch.equal(out, expected)
    kernel = p.kernels["layer"]
    (product,) = (measure for site, measure in kernel.sites.items() if site.label == "project")
    assert (kernel.runs, product.runs, product.operations) == (3, 6, 3 * 2 * 100 * 128 * 96)
    assert product.bytes == 3 * 4 * (100 * 128 + 2 * 128 * 96 + 100 * 96)
    assert product.nanoseconds > 0
    assert re.search(r"project +test_profile.py:\d+ +6 ", str(p)) and "GFLOP/s" in str(p)


def test_work_inside_one_operation_is_timed_on_each_thread(two_threads, tmp_path):
    @pypto.jit
    def spread(a: Tensor(), product: Tensor(), exponential: Tensor()):
        pypto.set_semantic_label("product")
        product[:] = pypto.matmul(a, a, DT_FP32)
        pypto.set_semantic_label("exponential")
        exponential[:] = pypto.exp(pypto.reshape(a, [128, 2048]))

    with pypto.profile() as p:
        spread(torch.randn(512, 512), torch.empty(512, 512), torch.empty(128, 2048))
    launch, *work = bars(p, tmp_path)
    assert sorted((x["name"], x["tid"]) for x in work) == [(x, n) for x in ("exponential", "product") for n in (1, 2)]
    assert all(launch["ts"] <= x["ts"] < x["ts"] + x["dur"] <= launch["ts"] + launch["dur"] for x in work)


def test_the_bars_of_a_parallel_loop_never_overlap_on_a_thread(two_threads, tmp_path):
    with pypto.profile() as p:
        layer(*arguments(64 * 40))
    work = sorted((x["tid"], x["ts"], x["dur"], x["name"]) for x in bars(p, tmp_path)[1:])
    assert sum(name == "columns" for *_, name in work) == 80
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] + 1e-6 for a, b in itertools.pairwise(work))


def test_a_full_timeline_leaves_the_totals_whole(tmp_path):
    with pypto.profile(max_events=4) as small, pypto.profile() as whole:
        for _ in range(3):
            layer(*arguments())
    assert len(bars(small, tmp_path)) == 4 and small.dropped == len(bars(whole, tmp_path)) - 4
    assert small.kernels == whole.kernels and "raise max_events" in str(small)
    with pypto.profile(max_events=0) as none:
        layer(*arguments())
    assert not bars(none, tmp_path) and none.kernels["layer"].operations * 3 == whole.kernels["layer"].operations


def test_launches_from_other_threads_and_from_the_builder(backend):
    source, target = pypto.tensor([4], DT_FP32), pypto.tensor([4], DT_FP32)
    with pypto.function("built", source, target):
        target[:] = source + 1.0
    with pypto.profile() as p:
        pypto.runtime._device_run_once_data_from_host(*(pypto.from_torch(torch.ones(4)) for _ in range(2)))
        threads = [threading.Thread(target=double, args=(torch.ones(4), torch.ones(4))) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert {name: kernel.runs for name, kernel in p.kernels.items()} == {"built": 1, "double": 4}
    assert bool(p.kernels["double"].sites) == (backend == "cpu") and "double: 4 launches" in str(p)


def test_labels_stay_text_in_the_page(tmp_path):
    label = '</script><b>"é" __DATA__'
    with pypto.profile() as p:
        layer(*arguments(), label=label)
    p.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    assert label in [kind["name"] for kind in data["kinds"]] and data["table"] == str(p)
    assert "<b>" not in page and "http" not in page


def test_misuse_and_an_empty_profile():
    with pypto.profile() as p, pytest.raises(pypto.error.FeError, match="open already"), p:
        pass
    assert str(p) == "no kernel was launched"
    with pytest.raises(pypto.error.FeError, match="max_events"):
        pypto.profile(-1)


def test_kernels_appear_in_the_torch_profiler():
    x, out = torch.ones(4), torch.ones(4)
    double(x, out)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as p:
        for _ in range(3):
            double(x, out)
    assert {event.key: event.count for event in p.key_averages()}["pypto::double"] == 3


def squashed(tile):
    return pypto.tanh(tile)


@pypto.jit
def recurrent(x: Rows, index: Tensor(), out: Rows, last: Tensor()):
    state = pypto.zeros(64, 256)
    for row in pypto.loop(0, x.shape[0], 64):
        picked = pypto.gather(pypto.view(x, [64, 256], [row, 0]), 1, index)
        state = state + picked
        out[row:, :] = squashed(state)
    last[:] = state


@pytest.fixture
def recurrence():
    with pypto.profile() as p:
        for rows in (256, 2048):
            recurrent(torch.ones(rows, 256), torch.zeros(64, 256).int(), torch.empty(rows, 256), torch.empty(64, 256))
    return p


def test_the_lines_of_a_kernel_and_its_helpers_add_up(recurrence):
    kernel = recurrence.kernels["recurrent"]
    lines = {line.text.split(" = ")[0]: measure for line, measure in kernel.lines.items()}
    assert [line.line for line in kernel.lines] == sorted(line.line for line in kernel.lines) and len(kernel.lines) == 7
    assert sum(x.nanoseconds for x in kernel.lines.values()) == sum(x.nanoseconds for x in kernel.sites.values())
    helper, caller, alone = lines["return pypto.tanh(tile)"], lines["out[row:, :]"], lines["last[:]"]
    assert caller.with_helpers == caller.nanoseconds + helper.nanoseconds
    # They are one group, so this compares estimates, and not times.
    assert helper.is_estimate and helper.nanoseconds > 3 * lines["state"].nanoseconds > 0
    (site,) = (measure for site, measure in kernel.sites.items() if site.work == "write last")
    assert (alone.nanoseconds, alone.is_estimate) == (site.nanoseconds, False)
    assert re.search(r"py:\d+ +~[\d.]+ .s +\d+% +return pypto.tanh", str(recurrence))
    assert "~ is an estimate" in str(recurrence) and re.search(r"\n  5 more ", recurrence.table(2))


def test_lines_that_only_call_others_do_not_crowd_out_the_slowest():
    callers = {line_tables.SourceLine("model.py", number): line_tables.LineMeasure(0, 100) for number in range(1, 9)}
    text = "\n".join(
        line_tables.table({**callers, line_tables.SourceLine("model.py", 9): line_tables.LineMeasure(90, 90)}, 2)
    )
    assert re.findall(r"model.py:(\d)", text) == ["1", "9"]


def test_a_slow_row_has_its_reasons_and_another_has_none(recurrence):
    sites = recurrence.kernels["recurrent"].sites
    (fused,), (last,) = ([x for site, x in sites.items() if work in site.work] for work in ("tanh", "write last"))
    lines = {reason.kind: reason.line.text for reason in fused.reasons}
    assert lines.keys() == {"memory", "lanes", "in order"} and not last.reasons
    assert lines["lanes"].startswith("picked =") and lines["in order"].startswith("for row")
    text = str(recurrence)
    assert all(re.search(rf"\[\d\] {re.escape(str(reason))}\n", text) for reason in fused.reasons)
