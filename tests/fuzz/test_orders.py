"""The fuzzer sees a wrong proof of independence every time, on any number of cores."""

import pytest
import torch

import pypto
from pypto import Tensor
from tests.fuzz import orders, programs
from tests.fuzz.mutations import Fault


def overlapping(x: Tensor, table: Tensor, out: Tensor):
    for i in pypto.loop(6):
        out[i * 2 :, :] = x[i : i + 3, :]


def overlapping_through_a_table(x: Tensor, table: Tensor, out: Tensor):
    for i in pypto.loop(6):
        out[table[i] :, :] = x[i : i + 3, :]


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (overlapping, Fault("passes/disjointness.py", "min(lows) < abs", "min(lows) <= abs")),
        (overlapping_through_a_table, Fault("schedule/nests.py", "if memory in doubts and", "if False and")),
    ],
    ids=["proof", "inspector"],
)
def test_a_wrong_verdict_shows_in_every_order(function, fault, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")

    def arguments():
        return [torch.arange(32.0).view(8, 4), torch.arange(6) * 2, torch.zeros(13, 4)]

    with orders.dealing() as dealer:
        programs.compare(pypto.frontend.jit(function), arguments, "cpu", dealer)
        assert dealer.reordered_loops == 0
        with fault.made():
            broken = pypto.frontend.jit(function)
            for order in orders.ORDERS:
                with pytest.raises(programs.Mismatch, match=order):
                    programs.compare(broken, arguments, "cpu", dealer, [order])
