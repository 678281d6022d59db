"""The module paths that programs import through."""

import functools
import importlib
import importlib.util

import pytest
import torch

import pypto
from pypto.compat.modules import MODULES


@pytest.mark.parametrize("path", MODULES)
def test_a_path_gives_the_same_objects_by_import_and_by_attribute(path):
    module, attribute = importlib.import_module(f"pypto.{path}"), functools.reduce(getattr, path.split("."), pypto)
    assert importlib.util.find_spec(f"pypto.{path}").name == f"pypto.{path}"
    for name in MODULES[path].split():
        assert getattr(module, name) is getattr(attribute, name) is getattr(pypto, name, getattr(module, name))


def test_op_has_its_childrens_names_but_not_the_distributed_ones():
    import pypto.op as op
    from pypto.op.matmul import scaled_mm

    assert (op.add, op.matmul, op.conv, op.scaled_mm) == (pypto.add, pypto.matmul, pypto.conv, scaled_mm)
    assert op.distributed.shmem_put is pypto.distributed.shmem_put and not hasattr(op, "shmem_put")


def test_a_star_import_hides_no_standard_module():
    namespace = {}
    exec("from pypto import *\nfrom pypto.op import *", namespace)
    assert namespace.keys().isdisjoint({"enum", "operator", "math", "random", "config"}) and "converter" in namespace


def test_tensor_annotations():
    from pypto.tensor import TensorAnnotation

    annotation = pypto.Tensor[[2, 3], pypto.DT_FP16]
    tensor = annotation.to_tensor("t")
    assert type(annotation) is TensorAnnotation is pypto.tensor.TensorAnnotation and pypto.tensor is type(tensor)
    assert (tensor.shape, tensor.dtype, tensor.name, tensor.format.name) == ([2, 3], pypto.DT_FP16, "t", "TILEOP_ND")

    @pypto.runtime.jit
    def k(x: TensorAnnotation([pypto.DYNAMIC], pypto.DT_FP32), y: TensorAnnotation) -> TensorAnnotation([1]):
        return pypto.op.add(x[0:1], y)

    assert k(torch.ones(3), torch.ones(1)).item() == 2


@pytest.mark.parametrize(
    ("statement", "error", "nearest"),
    [
        ("pypto.matmull", AttributeError, "pypto.matmul"),
        ("pypto.op.math.softmax", AttributeError, "pypto.softmax"),
        ("pypto.experimental.shmem_lod", AttributeError, "pypto.experimental.shmem_load"),
        ("from pypto import tenser", ImportError, "pypto.tensor"),
        ("from pypto.op import expp", ImportError, "pypto.op.exp"),
        ("from pypto.error import FeErr", ImportError, "pypto.error.FeError"),
        ("import pypto.op.maths", ModuleNotFoundError, "pypto.op.math"),
    ],
)
def test_what_is_missing_says_so_and_names_the_nearest(statement, error, nearest):
    with pytest.raises(error, match=f"OpenPTO has no `pypto.*The nearest is `{nearest}`"):
        exec(statement, {"pypto": pypto})


def test_probing_for_what_is_missing_raises_nothing():
    assert not hasattr(pypto, "nonsense") and importlib.util.find_spec("pypto.nonsense") is None
