"""What the CPU kernel is measured against: one thread of each library, and the core."""

import ctypes
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from benchmarks.common import layer_by_layer, logits_model, onnx_runtime_session
from mpiinfer.model.network import dense_steps
from tests.support.samples import ROOT

sys.modules["openvino_telemetry"] = None  # or importing OpenVINO would send usage figures
import openvino  # noqa: E402

VERSIONS = {
    "ONNX Runtime": onnxruntime.__version__,
    "OpenVINO": openvino.__version__.partition("-")[0],
    "PyTorch": torch.__version__,
    "NumPy": np.__version__,
}
_TORCH_FUNCTIONS = {"relu": torch.relu_, "tanh": torch.tanh_, "gelu": torch.nn.functional.gelu}


def onnx_runtime(model):
    session = onnx_runtime_session(model)
    name = session.get_inputs()[0].name
    return lambda rows: session.run(None, {name: rows})[0]


def open_vino(model, precision="f32"):
    """It is compiled for each batch size, which is faster than a free one."""
    core, requests = openvino.Core(), {}
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": 1}
    settings["ENABLE_CPU_PINNING"] = False

    def run(rows):
        if rows.shape not in requests:
            graph = core.read_model(model.SerializeToString())
            graph.reshape(list(rows.shape))
            requests[rows.shape] = core.compile_model(graph, "CPU", settings).create_infer_request()
        return requests[rows.shape].infer([rows], share_inputs=True)[0]

    return run


def pytorch(network):
    torch.set_num_threads(1)
    layers = [
        (torch.tensor(step.weight), torch.tensor(step.bias), step.activation)
        for step in dense_steps(network)
    ]

    @torch.inference_mode()
    def run(rows):
        values = torch.from_numpy(rows)
        for weight, bias, activation in layers:
            values = torch.nn.functional.linear(values, weight, bias)
            if activation:
                values = _TORCH_FUNCTIONS[activation](values)
        return values.numpy()

    return run


def graph_runners(model):
    return {"ONNX Runtime": onnx_runtime(model), "OpenVINO": open_vino(model)}


def classifiers(network):
    """Like the kernel, they stop at the logits: a label needs no softmax."""
    runners = graph_runners(logits_model(network)) | {"PyTorch": pytorch(network)}
    found = {name: lambda rows, run=run: run(rows).argmax(axis=1) for name, run in runners.items()}
    return found | {"NumPy": layer_by_layer(network)}


def fma_loop(variant, precision="fp32"):
    """A call that keeps the core's multiply-add units full, and returns its count of operations."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("fma_peak.cpp"), Path(folder, "peak.so")
        flags = ["-std=c++17", "-O3", "-march=native", "-shared", "-fPIC", f"-DVARIANT_{variant}"]
        flags += ["-DIN_FP64"] if precision == "fp64" else []
        compiler = [os.environ.get("CXX", "c++"), *flags, f"-I{ROOT / 'kernels' / 'cpu'}"]
        subprocess.run([*compiler, source, "-o", library], check=True)
        loop = ctypes.CDLL(library).multiply_adds
    loop.restype = ctypes.c_double
    total = ctypes.pointer(ctypes.c_float())
    return partial(loop, ctypes.c_long(4_000_000), ctypes.c_float(0.7), total)
