"""A clock, a file, a random number or a counter may go to a log or a label, and not into the program."""

import datetime
import itertools
import json
import logging
import os
import pathlib
import random
import secrets
import time
import types
import uuid

import numpy as np
import pytest
import torch

import pypto
from pypto.error import FeError
from tests.frontend.plain import assert_agrees, assert_refused, cases, compiled, loop

PYTHONS, NUMPYS, NUMBERS = random.Random(0), np.random.default_rng(0), itertools.count()


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


class Weights:
    def __new__(cls):
        return torch.nn.Linear(1, 1).bias


class Noise:
    def __new__(cls):
        return random.getrandbits(30)


class Stamp:
    def __new__(cls):
        return time.perf_counter_ns() % 2**30


class Refused:
    def a_clock(x):
        return int(time.time()) % 2  # <-

    def a_deadline(x):
        return 1 if time.monotonic() > 0 else 2  # <-

    def a_date(x):
        return datetime.date.today().year  # <-

    def a_text(x):
        return f"{datetime.datetime.now():%A}" == "Never"  # <-

    def a_file(x):
        with open(__file__) as file:  # <-
            return len(file.read())

    def a_path(x):
        return len(pathlib.Path(__file__).read_bytes())  # <-

    def whether_a_file_exists(x):
        return 1 if os.path.exists("no such file") else 0  # <-

    def a_narrow_chance(x):
        return 1 if 0.5 < random.random() < 0.5001 else 0  # <-

    def a_choice(x):
        return random.choice([abs, abs])(1)  # <-

    def a_shuffle(x):
        order = [0, 1]
        random.shuffle(order)  # <-
        return order[0]

    def an_older_generator(x):
        return PYTHONS.randrange(1)  # <-

    def numpys(x):
        return int(NUMPYS.normal() > 9)  # <-

    def an_unseeded_generator(x):
        return int(np.random.default_rng().integers(1))  # <-

    def torchs(x):
        return [0, 1][torch.nn.Linear(1, 1).bias.item() > 2]  # <-

    def an_identifier(x):
        return uuid.uuid4().int % 2  # <-

    def a_secret(x):
        return secrets.token_bytes(1)[0]  # <-

    def the_systems(x):
        return os.urandom(1)[0]  # <-

    def a_clock_for_the_next_iteration(x):
        last, total = 0, 0
        for _ in loop(x):
            total += last
            last = time.time_ns() * 0  # <-
        return total

    def an_older_iterator(x):
        return next(NUMBERS) // 1000  # <-

    def an_iterator_in_a_loop(x):
        numbers, last = itertools.count(1), 0
        for _ in loop(x):
            last = next(numbers)  # <-
        return last

    def an_iterator_that_a_loop_exhausts(x):
        numbers, total = (n for n in (1, 2)), 0
        for _ in loop(x):
            for n in numbers:  # <-
                total += n
        return total

    def an_iterator_after_a_branch(x):
        numbers = iter([1, 2])
        if x[0] > 0:
            next(numbers)
        return next(numbers)  # <-

    def a_seeded_generator_in_a_loop(x):
        generator, total = random.Random(1), 0
        for _ in loop(x):
            total += generator.randrange(9)  # <-
        return total


@cases(Refused)
def test_refused(body):
    assert_refused(body, "just once, while compiling")


@pytest.mark.parametrize(
    "body",
    [
        lambda x: Noise(),
        lambda x: Stamp(),
        lambda x: int(Weights().item() * 2**30),
        lambda x: (pypto.ones([1]) * Weights())[0] > 0,
    ],
)
def test_a_draw_in_code_that_is_not_rewritten(body):
    with pytest.raises(FeError, match="a clock, a file or a random number"):
        compiled(body)([1])


@pytest.mark.parametrize("use", [lambda step: step, lambda step: 1 if step > 100 else 0])
def test_a_counter_that_reaches_the_program(use):
    state = types.SimpleNamespace(step=0)

    def body(x):
        state.step += 1
        return use(state.step)

    with pytest.raises(FeError, match=r"`state\.step` is changed just once"):
        compiled(body)([1])


def test_a_change_that_settles_is_no_counter():
    config = types.SimpleNamespace(tile=64)

    def body(x):
        config.tile = min(config.tile, 8)
        return config.tile

    assert compiled(body)([1]) == 8


class Right:
    def its_own_generators(x):
        torchs = torch.randint(99, [1], generator=torch.Generator().manual_seed(1)).item()
        return random.Random(1).randrange(99) + int(np.random.default_rng(1).integers(99)) + torchs

    def the_shared_generators_seeded(x):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return random.randrange(99) + int(np.random.randint(99)) + torch.randint(99, [1]).item()

    def made_afresh_in_each_iteration(x):
        total = 0
        for _ in loop(x):
            total += random.Random(1).randrange(99) + next(iter([4]))
        return total


@cases(Right)
def test_right(body):
    assert_agrees(body)


def test_a_kernel_may_time_log_and_label_its_compilation(tmp_path, caplog):
    log, state = [], types.SimpleNamespace(traces=0, is_slow=False, spent=0.0)

    def body(x):
        began, total, spent = time.perf_counter(), 0, 0.0
        state.traces += 1
        for i in pypto.loop(x.shape[0], name=f"loop_{uuid.uuid4().hex}", idx_name="i" + str(state.traces)):
            for _ in pypto.loop(2, name=f"inner_{next(NUMBERS)}"):
                total += x[i]
            spent += time.time() - began
            state.spent += time.time() - began
        took = time.perf_counter() - began
        if took > 1000:
            state.is_slow = True
            logging.getLogger("host").warning("slow")
        log.append({"took": round(took, 3), "text": f"{took:.2f} s" + " at %d" % time.time()})  # noqa: UP031
        with open(tmp_path / "log.json", "w") as file:
            json.dump({"when": datetime.datetime.now().isoformat()}, file)
        return total

    call = compiled(body)
    assert call([1, 2]) == 6
    count = len(log)
    assert call([4]) == 8 and len(log) == count
    assert all(type(each["took"]) is float for each in log) and (state.traces, state.is_slow) == (1, False)
    assert "when" in json.loads((tmp_path / "log.json").read_text()) and not caplog.records
