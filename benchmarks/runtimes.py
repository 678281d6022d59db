"""ONNX Runtime and OpenVINO as peers, in FP32 and on torch's number of threads. They are the extra `runtimes`."""

import os
import sys
import tempfile

import torch


def _onnx_runtime(path, arrays):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    named = dict(zip((each.name for each in session.get_inputs()), arrays, strict=True))
    return lambda: session.run(None, named)[0]


def _openvino(path, arrays):
    sys.modules["openvino_telemetry"] = None  # so that the import sends nothing
    import openvino

    settings = {
        "ENABLE_CPU_PINNING": False,  # which would pin the other contenders' first thread too
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


RUNTIMES = {"ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}


def calls_of(module, tensors):
    """For each runtime, a call that gives the module's first output on these tensors. Its weights are constants."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "module.onnx")
        torch.onnx.export(module, tensors, path, verbose=False)
        return {name: load(path, [each.numpy() for each in tensors]) for name, load in RUNTIMES.items()}
