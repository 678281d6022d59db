"""Runs PyTorch's operator database (OpInfo) in kernels, and compares with eager torch.

    python tools/opinfo.py --samples 20 [--gradients] [--seed N] [--only NAME ...]

It prints each sample that is not right, and fails if one is wrong, crashes, or gives a result where torch raises.
An operator passes if its `plain` and `0-d result` samples are all right. A kernel may give shape [1] for torch's [].
Left out are the operators that match LEFT_OUT, samples that are random, complex or sparse, and ties whose order torch
leaves open. Importing the database changes torch's global state, so run this in a process of its own.
"""

import argparse
import copy
import dis
import functools
import linecache
import multiprocessing
import re
import signal
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_utils import set_rng_seed
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import pypto
from pypto.error import PyptoError, PyptoGeneralError

LEFT_OUT = (  # uninitialised, sparse, complex, FFT, and the decompositions with all that is solved by them
    r"empty|resize_|sparse|complex|fft|stft|cholesky|svd|\.eig|qrf?$|ldl|\blu(\b|_)|pca|householder|solve(\b|_)|lstsq|"
    r"det$|pinv|linalg\.(inv|tensorinv|cond|matrix_rank)"
)
OPEN_TIES = r"sort$|topk|kthvalue|median|^mode"
DTYPES = [torch.float32, torch.int64, torch.bool, torch.bfloat16]
TOLERANCES = {torch.bfloat16: 1.6e-2, torch.float16: 2e-3, torch.float32: 1e-4, torch.float64: 1e-4}
COUNTED_GROUPS = "plain", "0-d result"
FAILURES = "wrong", "crashed", "accepted"
SECONDS_A_SAMPLE = 300

PACKAGE = Path(pypto.__file__).parent
# Their frames call the kernel's own functions and torch's, so what those raise seems to start there.
CALLERS = set((PACKAGE / "tracing" / "hooks").glob("*.py"))


class Case(NamedTuple):
    group: str
    label: str
    function: Callable
    tensors: list[torch.Tensor]
    expected: dict[str, torch.Tensor]  # empty if torch raises


def as_written(op):
    """Returns `op` as a user would call it: `torch.Tensor.f(x)` becomes `x.f()`."""
    if getattr(torch.Tensor, name := getattr(op, "__name__", ""), None) is op:
        return lambda x, *args, **kwargs: getattr(x, name.replace("rdiv", "rtruediv"))(*args, **kwargs)
    return op


def observe(function, tensors):
    """Calls `function` on copies of `tensors`, and returns its results, the copies afterwards, and their gradients."""
    given = [copy.deepcopy(x.detach()).requires_grad_(x.requires_grad) for x in tensors]
    results = [torch.as_tensor(x) for x in tree_leaves(function(*given))]
    if terms := [x.flatten() * torch.arange(x.numel()).mul(2.4).cos().bfloat16() for x in results if x.requires_grad]:
        torch.cat(terms).sum().backward()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in given if x.requires_grad]
    parts = {"result": results, "argument": given, "gradient": gradients}
    return {f"{part} {n}": x.detach() for part, values in parts.items() for n, x in enumerate(values)}


def as_case(op, sample, must_raise=False):
    """Returns the sample as a function of its tensors alone, with torch's outcome. None if it is left out."""
    call, (leaves, layout) = as_written(op), tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [n for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    shown = {n: f"{x.dtype}{list(x.shape)}".removeprefix("torch.") if n in places else x for n, x in enumerate(leaves)}

    def function(*given):
        args, kwargs = tree_unflatten(list((shown | dict(zip(places, given, strict=True))).values()), layout)
        return [x for x in tree_leaves(call(*args, **kwargs)) if x is not None]

    state, tensors, expected = torch.get_rng_state(), [leaves[n] for n in places], {}
    with suppress(Exception):
        expected = observe(function, tensors)
    every = [*tensors, *expected.values()]
    is_foreign = any(x.is_complex() or x.layout != torch.strided or not x.is_cpu for x in every)
    if is_foreign or not torch.get_rng_state().equal(state) or bool(expected) == must_raise:
        return None
    groups = {
        "error input": must_raise,
        "empty": any(not x.numel() for x in every),
        "0-d argument": any(not x.dim() for x in tensors),
        "0-d result": any(not x.dim() for x in every),
    }
    label = str(tree_unflatten(shown.values(), layout)).replace("'", "")
    return Case(next(filter(groups.get, groups), "plain"), label, function, tensors, expected)


@functools.lru_cache(maxsize=1)
def cases_of(number):
    """Returns the cases of one operator. The worker makes them again from the seed, since they cannot be pickled."""
    op, cases, most = database.op_db[number], [], options.samples
    dtypes = op.supported_backward_dtypes("cpu") if options.gradients else op.supported_dtypes("cpu")
    for dtype in filter(dtypes.__contains__, DTYPES):
        set_rng_seed(options.seed)
        samples, taken = list(op.sample_inputs("cpu", dtype, options.gradients, set_seed=False)), Counter()
        if re.search(OPEN_TIES, op.name):
            samples = [x for x in samples if x.kwargs.get("stable") or x.input.unique().numel() == x.input.numel()]
        for case in filter(None, (as_case(op.op, samples[n]) for n in torch.randperm(len(samples))[: 10 * most])):
            step = 1 if dtype is torch.float32 and case.group in COUNTED_GROUPS else 3
            taken[case.group] += step
            if taken[case.group] <= max(most, step):
                cases.append(case)
    if op.error_inputs_func and not options.gradients and not options.compile:
        cases += filter(None, (as_case(op.op, x.sample_input, must_raise=True) for x in op.error_inputs("cpu")))
    return cases


def as_kernel(function, count, dtypes):
    """Returns a kernel of `count` tensors, with a result for each of `dtypes`. Where torch raises it has one."""

    def body(*given):
        results, dtype = (function(*given), dtypes[0]) if dtypes else (function(*given)[:1], torch.float32)
        return [x if isinstance(x, pypto.Tensor | torch.Tensor) else pypto.full([1], x, dtype) for x in results]

    parameters, names = ("".join(f"x{n}{suffix}, " for n in range(count)) for suffix in (": T", ""))
    lines = [f"def kernel({parameters}) -> ({'T, ' * max(len(dtypes), 1)}):\n", f"    return body({names})\n"]
    linecache.cache["<kernel>"] = 0, None, lines, "<kernel>"
    exec(compile("".join(lines), "<kernel>", "exec"), scope := {"T": pypto.Tensor, "body": body})
    return pypto.differentiable(pypto.jit(scope["kernel"])) if options.gradients else pypto.jit(scope["kernel"])


def is_accident(error):
    """Returns whether `error` wraps one of Python's own that the package's code met, and did not `raise`."""
    cause = error.__cause__
    if cause is None or cause.__traceback__ is None:
        return False
    if isinstance(cause, PyptoError):
        return is_accident(cause)
    last = cause.__traceback__
    while last.tb_next:
        last = last.tb_next
    path, bytecode = Path(last.tb_frame.f_code.co_filename), last.tb_frame.f_code.co_code
    is_raised = dis.opname[bytecode[last.tb_lasti]] == "RAISE_VARARGS" and not isinstance(cause, AssertionError)
    is_explained = isinstance(cause, TypeError) and "Call it as" in str(cause)  # arguments that fit no parameters
    return path.is_relative_to(PACKAGE) and path not in CALLERS and not (is_raised or is_explained)


def verdict_on(error):
    text = f"{type(error).__name__}: {error}".splitlines()[0]
    if "the return annotation has" in str(error):  # another number of results than torch gives
        return "wrong", text
    if is_accident(error):
        place = traceback.extract_tb(error.__cause__.__traceback__)[-1]
        return "crashed", f"{text}, at {place.filename}:{place.lineno}"
    return "refused" if isinstance(error, PyptoGeneralError | torch._dynamo.exc.Unsupported) else "crashed", text


def difference(case, name, got):
    """Describes how `got` differs from torch's. A float may be near eager's, or near what torch computes in FP64."""
    want = case.expected[name]
    got = got if want.dim() or options.compile else got.squeeze(0)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{name} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    rtol = TOLERANCES.get(got.dtype, 0)
    atol = rtol * max(1, want.double().nan_to_num(0, 0, 0).abs().median().item())  # for sums that cancel
    near = got.isclose(want, rtol, atol, equal_nan=True) if rtol else got == want
    if rtol and not near.all():
        with suppress(Exception):
            precise = observe(case.function, [x.double() if x.is_floating_point() else x for x in case.tensors])
            near |= got.isclose(precise[name].to(got), rtol, atol, equal_nan=True)
    return "" if near.all() else f"{name} has {got[~near][:3].tolist()}, not {want[~near][:3].tolist()}"


def judge(case):
    """Returns the verdict on one case, and its reason."""
    try:
        if options.compile:
            torch.compiler.reset()
            found = observe(torch.compile(case.function, backend=options.compile, fullgraph=True), case.tensors)
        else:
            dtypes = [x.dtype for name, x in case.expected.items() if name.startswith("result")]
            found = observe(as_kernel(case.function, len(case.tensors), dtypes), case.tensors)
    except Exception as raised:
        return verdict_on(getattr(raised, "inner_exception", raised))  # a backend's own, under torch.compile
    if not case.expected:
        return "accepted", "torch raises"
    fault = next(filter(None, (difference(case, name, found[name]) for name in case.expected)), "")
    return "wrong" if fault else "right", fault


def judge_in_worker(number, index):
    signal.alarm(SECONDS_A_SAMPLE)  # ends a worker that hangs
    return judge(cases_of(number)[index])


def chosen_operators():
    """Returns their positions in the database."""
    return [
        number
        for number, op in enumerate(database.op_db)
        if not re.search(LEFT_OUT, op.full_name) and (not options.only or {op.name, op.full_name} & {*options.only})
    ]


def main():
    """Returns whether the run passes."""
    new_worker = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("fork"))
    worker, counts, passes = new_worker(), defaultdict(Counter), {}
    for number in chosen_operators():
        for index, case in enumerate(cases_of(number)):
            try:
                verdict, detail = worker.submit(judge_in_worker, number, index).result()
            except BrokenProcessPool:
                worker, verdict, detail = new_worker(), "crashed", "the process died"
            counts[case.group][verdict] += 1
            if case.group in COUNTED_GROUPS:
                passes[number] = passes.get(number, True) and verdict == "right"
            if verdict != "right":
                print(verdict, case.group, database.op_db[number].full_name, case.label, detail, sep="\t", flush=True)
    worker.shutdown()
    rate = sum(passes.values()) / max(len(passes), 1)
    totals = (f"{group}: {', '.join(f'{n} {x}' for x, n in counts[group].most_common())}" for group in sorted(counts))
    print(f"{sum(passes.values())} of {len(passes)} operators pass ({rate:.1%})", *totals, sep="; ")
    has_failure = any(verdicts[failure] for verdicts in counts.values() for failure in FAILURES)
    return bool(passes) and rate >= options.min_pass and not has_failure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--samples", type=int, default=3, help="for FP32; a third as many for each other kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--min-pass", type=float, default=0.0, metavar="RATE", help="exit with 1 below it, as in 0.5")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--compile", metavar="BACKEND", help="run torch.compile with this backend in place of kernels")
    options = parser.parse_args()
    database.wrapper_set_seed = lambda op, *args, **kwargs: as_written(op)(*args, **kwargs)  # it hides randomness
    torch.set_num_threads(1)  # torch's pool does not survive a fork
    warnings.simplefilter("ignore")
    raise SystemExit(not main())
