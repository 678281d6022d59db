import torch

import pypto


def test_calls_of_several_kinds_all_stay_warm(monkeypatch):
    @pypto.frontend.jit
    def add(x: pypto.Tensor, amount):
        x[:] = x + amount

    calls = [(torch.zeros(2), 1), (torch.zeros(3), 1), (torch.zeros(2), 5)]
    for call in calls:
        add(*call)
    monkeypatch.setattr(add, "_check_and_launch", None)
    for call in calls * 2:
        add(*call)
    assert [x.tolist() for x, _ in calls] == [[3, 3], [3, 3, 3], [15, 15]]
