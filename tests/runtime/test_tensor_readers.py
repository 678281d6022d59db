"""The native readers give what torch's Python interface gives, and there is none where that is in doubt."""

import random
import sys

import pytest
import torch

from pypto.runtime import tensor_readers
from pypto.runtime.tensor_readers import probe, reader
from pypto.runtime.torch_tensors import span_of


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")


def place(tensor):
    return tensor.data_ptr(), tensor.data_ptr() + span_of(tensor)


def test_random_views_are_read_as_python_reads_them():
    rng, base = random.Random(0), torch.ones(6, 5, 8, dtype=torch.int16)
    dense, strided = reader(base, [None] * 3, ()), reader(base[:, :, :4], [None] * 3, (None, None, 1))
    for _ in range(300):
        key = tuple(slice(rng.choice([0, 0, 2]), rng.choice([1, 3, 8, 8]), rng.choice([1, 1, 2])) for _ in range(3))
        x = base[key].permute(rng.choice([(0, 1, 2), (0, 1, 2), (1, 0, 2), (2, 1, 0)]))
        x = x.expand(*(rng.choice([1, 3]) if size == 1 else size for size in x.shape))
        has_dense_rows = not x.is_contiguous() and 1 in (x.stride(2), x.shape[2])
        assert dense(x) == ((*place(x), x.shape) if x.is_contiguous() else ())
        assert strided(x) == ((*place(x), x.shape, x.stride()) if has_dense_rows else ())


def test_only_a_tensor_like_the_sample_is_read():
    read = reader(x := torch.ones(2, 4), [2, 4], ())
    with torch.inference_mode():
        inferred = torch.ones(2, 4)
    for like in (x, inferred, x.clone().requires_grad_(), torch.ones(3, 4)[1:]):
        assert read(like) == place(like)
    others = [x.int(), x[0], x[None], x[:1], x.view(4, 2), torch.ones(4, 2).t(), x.to("meta"), x._neg_view()]
    for other in [*others, x.to_sparse(), torch.nn.Parameter(x), x.numpy(), None, 1]:
        assert read(other) == ()
    z = torch.ones(2, dtype=torch.complex64)
    assert reader(z, [2], ())(z.conj()) == ()
    assert reader(scalar := torch.tensor(1), [], ())(scalar) == place(scalar)


def test_the_npu_is_told_from_the_cpu(npu):
    here, there = torch.ones(2), torch.ones(2, device="npu")
    assert (reader(there, [2], ())(there), reader(there, [2], ())(here)) == (place(there), ())
    assert reader(here, [2], ())(there) == ()


def test_a_tensor_is_read_anew_each_time():
    read = reader(x := torch.ones(4), [4], ())
    torch.utils.swap_tensors(x, torch.ones(4))
    assert read(x) == place(x)
    x.data = torch.ones(4)
    assert read(x) == place(x)
    x.untyped_storage().resize_(15)
    assert read(x) == ()


def test_a_storage_that_is_shared_until_written_is_copied_first():
    read = reader(x := torch.ones(4), [4], ())
    assert read(clone := torch._lazy_clone(x)) == place(clone) != place(x)


def test_no_reference_is_kept_or_lost():
    read = reader(x := torch.ones(300, 600)[:, :300], [None, None], (None, 1))
    before = sys.getrefcount(x), sys.getrefcount(torch.Tensor), sys.getallocatedblocks()
    for _ in range(1000):
        read(x), read(None)
    after = sys.getrefcount(x), sys.getrefcount(torch.Tensor), sys.getallocatedblocks()
    assert after[:2] == before[:2]
    assert after[2] < before[2] + 100


def test_a_subclass_has_no_reader():
    assert reader(torch.ones(2).as_subclass(type("Tagged", (torch.Tensor,), {})), [2], ()) is None


def absent(_):
    raise AttributeError


@pytest.mark.parametrize("keys", [absent, lambda _: 0x5EED5EED, lambda _: 0])
def test_a_torch_that_keeps_its_keys_in_another_way_fails_the_probe(monkeypatch, keys):
    monkeypatch.setattr(tensor_readers, "_keys", keys)
    assert probe.__wrapped__() is None


def test_a_reader_that_misreads_its_sample_is_not_used(monkeypatch):
    layout = probe()
    monkeypatch.setattr(tensor_readers, "probe", lambda: layout._replace(keys_offset=0))
    assert reader(torch.ones(2), [2], ()) is None
