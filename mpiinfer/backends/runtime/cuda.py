"""A session on the rank's own GPU. The library falls back to the CPU silently, so this checks."""

import contextlib
import io

import onnx

from mpiinfer.devices.discovery import Gpu
from mpiinfer.errors import DeviceError
from mpiinfer.graph import Graph
from mpiinfer.models.runtime.session import CPU_PROVIDER, ONLY_FATAL, Failure, Session, library

CUDA_PROVIDER = "CUDAExecutionProvider"
_OPTIONS = {
    "use_tf32": "0",  # its default rounds fp32 products to 10 bits
    "cudnn_conv_algo_search": "HEURISTIC",  # by default it times them, and ranks may pick others
}
_INSTALL = "`pip install 'onnxruntime-gpu[cuda,cudnn]'`"
# The library leaves such work on shapes to the CPU on purpose.
_BOOKKEEPING = {"Shape", "Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Cast"}
_BOOKKEEPING |= {"Identity", "Add", "Sub", "Mul", "Div", "Equal", "Where", "Range", "Constant"}


def why_no_cuda() -> str | None:
    if CUDA_PROVIDER in library().get_available_providers():
        return None
    return (
        f"this ONNX Runtime is built without CUDA; run `pip uninstall onnxruntime`, then {_INSTALL}"
    )


def open_on_gpu(graph: Graph, gpu: Gpu) -> tuple[Session, list[str]]:
    """The session, and the operators that it still computes on the CPU."""
    if problem := why_no_cuda():
        raise DeviceError(problem)
    library().set_default_logger_severity(ONLY_FATAL)  # or each rank prints why it falls back
    with contextlib.redirect_stdout(io.StringIO()) as said:  # it prints what it cannot find
        library().preload_dlls()
    provider = (CUDA_PROVIDER, {"device_id": str(gpu.index), **_OPTIONS})
    try:
        session = Session(_showing_indices(graph), [provider, CPU_PROVIDER])
    except Failure as failure:
        raise DeviceError(f"ONNX Runtime could not start on {gpu} ({failure})") from None
    if CUDA_PROVIDER not in session.providers:
        cause = said.getvalue().partition("\n")[0][:200] or "it gave no reason"
        raise DeviceError(f"ONNX Runtime could not load CUDA or cuDNN ({cause}); run {_INSTALL}")
    on_cpu = sorted(set(session.operators_on(CPU_PROVIDER)) - _BOOKKEEPING)
    on_gpu = {name for name in session.operators_on(CUDA_PROVIDER) if "Memcpy" not in name}
    if not on_gpu or (on_cpu and on_gpu <= _BOOKKEEPING):
        lacking = ", ".join(on_cpu[:4]) or "this model"
        raise DeviceError(f"ONNX Runtime has no CUDA kernel for {lacking}")
    return session, on_cpu


def _showing_indices(graph: Graph) -> bytes:
    """On CUDA an index out of range reads as zeros, so the host must see those of each lookup."""
    model = onnx.load_model_from_string(graph.source)
    names = {output.name for output in model.graph.output}
    for name in sorted({lookup.indices for lookup in graph.lookups} - names):
        model.graph.output.add(name=name)
    return bytes(model.SerializeToString())
