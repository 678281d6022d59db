"""ONNX Runtime and OpenVINO as peers, on torch's number of threads. They are the extra `runtimes`."""

import os
import sys
import tempfile

import torch

from benchmarks.checking import check
from benchmarks.first_call import as_tuple


def _onnx_runtime(path, arrays):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    named = dict(zip((each.name for each in session.get_inputs()), arrays, strict=False))  # a last one may be unused
    return lambda: session.run(None, named)[0]


def _openvino(path, arrays, precision="f32"):
    sys.modules["openvino_telemetry"] = None  # so that the import sends nothing
    import openvino

    settings = {
        "ENABLE_CPU_PINNING": False,  # which would pin the other contenders' first thread too
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
    }
    model = openvino.Core().compile_model(path, "CPU", settings)
    request, arrays = model.create_infer_request(), arrays[: len(model.inputs)]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def calls_of(module, tensors, in_bf16=False):
    """For each runtime, a call that gives the module's first output on these tensors. Its weights are constants.

    The module is in FP32. Only OpenVINO can compute it in BF16.
    """
    with tempfile.TemporaryDirectory() as folder:
        path, arrays = os.path.join(folder, "module.onnx"), [each.numpy() for each in tensors]
        torch.onnx.export(module, tuple(tensors), path, verbose=False)
        if in_bf16:
            return {"OpenVINO": _openvino(path, arrays, "bf16")}
        return {"ONNX Runtime": _onnx_runtime(path, arrays), "OpenVINO": _openvino(path, arrays)}


class _Reference(torch.nn.Module):
    def __init__(self, function, inputs, weights):
        super().__init__()
        self.function, self.places = function, weights
        self.weights = torch.nn.ParameterList(torch.nn.Parameter(inputs[number], False) for number in weights)
        self.eval()

    def forward(self, *others):
        inputs = [*others]
        for number, weight in zip(self.places, self.weights, strict=True):
            inputs.insert(number, weight)
        return self.function(*inputs)


def rivals_of(workload, inputs):
    """The runtimes' calls of a workload's reference, each checked. They have no routine for our quantised layouts."""
    if any(each.element_size() == 1 or each.dtype is torch.float16 for each in inputs) or not workload.has_peer:
        return {}
    wide = [each.float() if each.is_floating_point() else each for each in inputs]
    others = [each for number, each in enumerate(wide) if number not in workload.weights]
    module = _Reference(_widened(workload.reference), wide, workload.weights)
    calls = calls_of(module, others, inputs[0].dtype is torch.bfloat16)
    for name, call in calls.items():
        check(f"{workload.name} in {name}", [torch.as_tensor(call())], module(*others)[:1], workload.tolerance)
    return calls


def _widened(function):
    return lambda *inputs: [each.float() if each.is_floating_point() else each for each in as_tuple(function(*inputs))]
