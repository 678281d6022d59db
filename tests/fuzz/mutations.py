"""Breaks the compiler on purpose, to see the fuzzer catch it: `python -m tests.fuzz.mutations [count] [TEXT...]`.

Each fault of `faults.py`, or each that mentions a TEXT, meets up to `count` programs in a forked process. Of the near
misses, only those run whose code it changes. No real threads are used, so the outcome is the same every time.
"""

import contextlib
import functools
import gc
import importlib
import io
import itertools
import os
import re
import signal
import sys
import tempfile
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import pypto
from pypto.backends.cpu import compiler
from pypto.backends.cpu.codegen import memory
from pypto.backends.cpu.processor import host
from pypto.backends.cpu.scheduling import target_for
from pypto.ir.fingerprint import fingerprint
from pypto.ir.nodes import walk
from pypto.passes import pipeline
from pypto.schedule.nodes import Group
from pypto.schedule.pipeline import schedule as scheduled
from pypto.schedule.printer import print_schedule
from tests.fuzz import gradients, orders, programs
from tests.fuzz.faults import FAULTS

SOURCES = Path(pypto.__file__).parent
OPTIMISING = {"copies", "dead_code", "liveness", "registers", "simplify"}
BATCH = 20
PATIENCE = 60  # seconds of CPU time, after which a program is taken to hang


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    test: str = ""  # that must catch it, where no small program's result would show it

    def __str__(self):
        return f"{self.file}: `{self.right.strip()}` -> `{self.wrong}`"

    def sources(self):
        source = (SOURCES / self.file).read_text()
        assert source.count(self.right) == 1, f"the text of this fault must stand once in its file: {self}"
        return source, source.replace(self.right, self.wrong)

    def functions(self):
        """Each function or method that it changes, with its new code."""
        path = SOURCES / self.file
        importlib.import_module(".".join(["pypto", *Path(self.file).with_suffix("").parts]))
        right, wrong = (_codes(compile(source, path, "exec")) for source in self.sources())
        gc.unfreeze()  # or it would not list them
        own = (x for x in gc.get_objects() if type(x) is types.FunctionType and x.__code__.co_filename == str(path))
        keys = {function: _key(function.__code__) for function in own if "<" not in function.__qualname__}
        return {function: wrong[key] for function, key in keys.items() if right[key] != wrong[key]}

    @contextlib.contextmanager
    def made(self):
        """Code is replaced in place, since other modules hold the functions. Kernels get other keys in the cache."""
        wrong = self.functions()
        assert wrong, f"this fault changes no function: {self}"
        right = {function: function.__code__ for function in wrong}
        try:
            for function, code in wrong.items():
                function.__code__ = code
            with mock.patch.object(compiler, "fingerprint", lambda program: f"{self}\n{fingerprint(program)}"):
                yield
        finally:
            for function, code in right.items():
                function.__code__ = code


def _key(code):
    return code.co_qualname, code.co_firstlineno


def _codes(code):
    inner = (_codes(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return {_key(code): code} | {key: each for codes in inner for key, each in codes.items()}


class Trial:
    """One random program, traced once for all the faults."""

    def __init__(self, seed):
        self.seed, self._generator = seed, programs.generator_for(seed)
        self._kernel, tensors = programs.kernel_of(self._generator, seed), self._arguments()
        os.environ["PYPTO_BACKEND"] = "interpreter"
        self._kernel(*tensors)
        recorded = pypto.get_last_function().kernel
        self._input = recorded.program, recorded.pattern(tensors)
        self._optimised = pipeline.optimise(*self._input)
        self._right = self._decisions(self._optimised)

    def _arguments(self):
        return programs.arguments(self._generator.parameters, self.seed)

    def _decisions(self, optimised):
        schedule = scheduled(optimised, target_for(host()))
        layout = memory.HostScratch(schedule)
        groups = (node for node in walk(schedule.program.body) if isinstance(node, Group))
        flags = [(group.rows_are_independent, group.columns_are_independent) for group in groups]
        return print_schedule(schedule), flags, [*layout.shared.offsets.values()], [*layout.private.offsets.values()]

    def run(self, fault, dealer):
        optimised = pipeline.optimise(*self._input) if Path(fault.file).stem in OPTIMISING else self._optimised
        if self._decisions(optimised) != self._right:
            with mock.patch.object(pipeline, "VERIFY_EACH_PASS", True):
                programs.compare(self._kernel, self._arguments, "cpu", dealer, orders.ORDERS)

    def require_agreement(self, dealer):
        programs.check(self.seed, "cpu", dealer=dealer)


class Rerun(NamedTuple):
    """A program of another fuzzer, which is run whole for each fault."""

    seed: int
    check: Callable[[int], object]

    def run(self, fault, dealer):
        self.check(self.seed)

    def require_agreement(self, dealer):
        self.check(self.seed)


def on_triton(seed):
    with programs.shuffled_grids():
        programs.check(seed, "triton")


def derived(seed):
    os.environ["PYPTO_BACKEND"] = "interpreter"
    gradients.check(seed)


def trials_of(motif, trial):
    """`motif` is one of the near misses', or names a fuzzer."""
    if motif == "strides":
        return (Rerun(seed, functools.partial(programs.check, compiler="cpu")) for seed in itertools.count(4, 5))
    if check := {"gradients": derived, "triton": on_triton}.get(motif):
        return (Rerun(seed, check) for seed in itertools.count())
    return (trial(seed) for seed in itertools.count(1, 2) if programs.generator_for(seed).motif == motif)


def first_to_catch(fault, trials, dealer):
    """The program that catches the fault, and how; or None."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with fault.made():
                if fault.test:
                    os.write(writing, fault.test.encode())
                    os.environ["PYPTO_BACKEND"] = "cpu"
                    with contextlib.redirect_stdout(io.StringIO()):
                        os._exit(pytest.main([fault.test]) == pytest.ExitCode.TESTS_FAILED)
                for trial in trials:
                    os.write(writing, f"\nprogram {trial.seed}, through ".encode())
                    signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
                    trial.run(fault, dealer)
            os._exit(0)
        except BaseException as error:
            os.write(writing, ("its result" if isinstance(error, programs.Mismatch) else type(error).__name__).encode())
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading) as pipe:
        last = pipe.read().rpartition("\n")[2]
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert last.startswith(fault.test or "program"), f"this fault could not be made: {fault}"
    return last + (signal.Signals(-status).name if status < 0 else "") if status else None


def survivors(faults, motifs, count, trial, dealer):
    sources = itertools.cycle([trials_of(motif, trial) for motif in motifs])
    for first in range(0, count, BATCH):
        trials = {x.seed: x for x in itertools.islice(next(sources), min(BATCH, count - first) if faults else 0)}
        for fault in list(faults):
            if verdict := first_to_catch(fault, trials.values(), dealer):
                if not fault.test:  # a program that fails without the fault has caught nothing
                    trials[int(re.findall(r"\d+", verdict)[0])].require_agreement(dealer)
                print(f"caught by {verdict}: {fault}", flush=True)
                faults.remove(fault)
    print(*(f"SURVIVED {fault}\n" for fault in faults), sep="", end="", flush=True)
    return len(faults)


def main(count="1000", *texts):
    warnings.simplefilter("ignore")
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    gc.disable()  # in a forked process it would copy every page
    trial, made, survived = functools.cache(Trial), 0, 0
    with tempfile.TemporaryDirectory() as os.environ["PYPTO_CACHE_DIR"], orders.dealing() as dealer:
        compiler.prepare()
        for (file, motifs), changes in FAULTS.items():
            faults = [Fault(file, *change) for change in changes]
            faults = [fault for fault in faults if not texts or any(text in str(fault) for text in texts)]
            made += len(faults)
            survived += survivors(faults, motifs.split(), int(count), trial, dealer) if faults else 0
    print(f"{made - survived} of {made} faults were caught")
    return bool(survived)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
