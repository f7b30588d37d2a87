"""A stand-in for ONNX Runtime's CUDA provider: the CPU computes, with that provider's habits."""

from types import SimpleNamespace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mpiinfer.importers.onnx.nodes import attributes_of

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def pretend_cuda(patch, fault=None):
    """`patch` is a setattr. Returns a list of the options that each CUDA session was given.

    `fault` is "no libraries" or "other CUDA" (it falls back silently), "tf32" or "crash".
    """
    from mpiinfer.backends.onnxruntime.session import library

    runtime, given = library(), []

    class Session(runtime.InferenceSession):
        def __init__(self, source, options, providers, **settings):
            self.is_on_gpu = providers[0] != CPU and fault not in ("no libraries", "other CUDA")
            model = onnx.load_model_from_string(source)
            self.nodes = list(model.graph.node)
            if self.is_on_gpu:
                given.append(providers[0][1])
                _forgive_indices(model.graph)
            super().__init__(model.SerializeToString(), options, [CPU], **settings)

        def get_providers(self):
            return [CUDA, CPU] if self.is_on_gpu else [CPU]

        def get_provider_graph_assignment_info(self):
            return [
                SimpleNamespace(ep_name=CPU if node.domain else CUDA, get_nodes=lambda n=node: [n])
                for node in self.nodes
            ]

        def run(self, *arguments):
            if self.is_on_gpu and fault == "crash":
                raise RuntimeError("CUDA failure 719: unspecified launch failure")
            results = super().run(*arguments)
            return [each * 1.01 for each in results] if self.is_on_gpu and fault else results

    patch(runtime, "InferenceSession", Session)
    patch(runtime, "get_available_providers", lambda: [CUDA, CPU])
    patch(runtime, "preload_dlls", lambda: None)  # which says nothing of what is missing
    patch(runtime, "cuda_version", "12.8" if fault == "other CUDA" else "13.0")
    return given


def _forgive_indices(graph):
    """A Gather on CUDA raises no error for an index that is out of range."""
    tables = {tensor.name: tensor for tensor in graph.initializer}
    for node in list(graph.node):
        if node.op_type in ("Gather", "GatherElements") and node.input[0] in tables:
            size, inside = f"{node.output[0]}/size", f"{node.output[0]}/inside"
            entries = np.array(tables[node.input[0]].dims[attributes_of(node).get("axis", 0)])
            graph.initializer.append(numpy_helper.from_array(entries, size))
            graph.node.append(helper.make_node("Mod", [node.input[1], size], [inside]))
            node.input[1] = inside
