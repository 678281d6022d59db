"""The hidden arguments of an exported kernel, in a file that its header loads."""

import copy
import ctypes

import pytest
import torch
from torch import nn

import pypto
from benchmarks.exported import as_library
from pypto import DYNAMIC, STATIC, Tensor
from pypto.error import FeError
from tests.export.test_export import run_c

OK, NULL, WEIGHTS, FILE = 0, 5, 7, 8
X = torch.arange(12.0).reshape(3, 4) / 8

MAIN = """
#include "predict.h"
int main(void) {
    const char *paths[] = {%s};
    float x[12], y[6], total[2];
    for (int i = 0; i < 12; i++) x[i] = i / 8.0f;
    for (unsigned i = 0; i < sizeof paths / sizeof *paths; i++) {
        void *weights;
        int32_t status = predict_load(paths[i], &weights);
        for (int call = 0; call < 2 && status == PYPTO_OK; call++) status = predict(weights, x, y, total, 3);
        printf("%%d", status);
        if (status == PYPTO_OK) printf(" %%a %%a", y[5], total[1]);
        puts("");
        free(weights);
    }
}
"""


class Model(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))
        self.layers[2].weight = nn.Parameter(torch.randn(width, 2).t())
        self.register_buffer("total", torch.ones(2))
        self.register_buffer("is_kept", torch.tensor([True, True]))

    @pypto.jit
    def predict(self, x: Tensor[[DYNAMIC, STATIC]]) -> dict[str, Tensor]:
        self.total += (y := self.layers(x) * self.is_kept).sum(0)
        return {"y": y, "total": self.total}


@torch.no_grad()
def test_the_header_loads_its_own_file_and_no_other(tmp_path):
    torch.manual_seed(0)
    models, wanted = [Model(), Model()], []
    exported = [each.predict.export(tmp_path / name, X) for each, name in zip([*models, Model(6)], ".bc", strict=True)]
    for model in models:
        _, last = model.predict(X), model.predict(X)
        wanted.append([OK, last["y"][2, 1].item(), last["total"][1].item()])
    good = exported[0].weights.read_bytes()
    damaged = [b"", good[:-1], good + b"\n", b"\xef\xbb\xbf" + good, good.replace(b'"openpto":"1"', b'"openpto":"2"')]
    damaged.append(good.replace(b'"F32"', b'"I32"', 1))
    for number, data in enumerate(damaged):
        (tmp_path / str(number)).write_bytes(data)
    paths = [*(each.weights for each in exported), *(tmp_path / str(n) for n in range(len(damaged) + 1)), tmp_path]
    for compiler in "gcc", "g++":
        lines = run_c(tmp_path, MAIN % ", ".join(f'"{path}"' for path in paths), compiler).splitlines()
        found = [[*map(float.fromhex, line.split())] for line in lines]
        assert found == [*wanted, *[[WEIGHTS]] * (1 + len(damaged)), [FILE], [FILE]]
    assert "(void *weights, const float *x, float *result_y, float *result_total, " in exported[0].header.read_text()


def test_the_file_is_safetensors_and_a_call_tests_it(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model = nn.Linear(4, 2).bfloat16()
    exported = pypto.jit(model).export(tmp_path, X.bfloat16(), symbol="linear")
    torch.testing.assert_close(safetensors.load_file(exported.weights), model.state_dict(prefix="self."))
    call, out = as_library(exported)["linear"], torch.empty(3, 2, dtype=torch.bfloat16)
    x = X.bfloat16()
    others = [ctypes.c_int64(each.data_ptr()) for each in (x, out)]
    assert [call(block, *others) for block in (None, bytes(256), exported.weights.read_bytes())] == [NULL, WEIGHTS, OK]
    torch.testing.assert_close(out, model(x))


def test_what_export_refuses(tmp_path):
    (tmp_path / "predict.safetensors").write_bytes(b"a model of the user's")
    with pytest.raises(FeError, match=r"predict\.safetensors is there already"):
        Model().predict.export(tmp_path, X)
    shared = copy.deepcopy(model := Model())
    shared.total = shared.layers[2].bias.detach()
    with pytest.raises(FeError, match="shares memory and is written"):
        shared.predict.export(tmp_path, X, symbol="shared")
    model.layers.register_forward_hook(lambda module, _, result: setattr(module, "last", result))
    with pytest.raises(FeError, match=r"leaves a tensor in .*last"):
        model.predict.export(tmp_path, X, symbol="keeping")
