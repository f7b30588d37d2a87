"""A session on the rank's own GPU. The library falls back to the CPU silently, so this checks."""

import contextlib
import ctypes
import io

import onnx

from mpiinfer.backends.onnxruntime.graph import Graph
from mpiinfer.backends.onnxruntime.lookups import Lookup, show_lookups
from mpiinfer.backends.onnxruntime.session import (
    CPU_PROVIDER,
    ONLY_FATAL,
    Failure,
    Session,
    library,
)
from mpiinfer.devices.discovery import Gpu
from mpiinfer.errors import DeviceError

CUDA_PROVIDER = "CUDAExecutionProvider"
_OPTIONS = {
    "use_tf32": "0",  # its default rounds fp32 products to 10 bits
    "cudnn_conv_algo_search": "HEURISTIC",  # by default it times them, and ranks may pick others
}
_FIRST_FOR_CUDA_13 = "1.27"
_NO_CODE_FOR = range(100, 120)  # compute capabilities, such as a B200's
# The library leaves such work on shapes to the CPU on purpose.
_BOOKKEEPING = {"Shape", "Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Cast"}
_BOOKKEEPING |= {"Identity", "Add", "Sub", "Mul", "Div", "Equal", "Where", "Range", "Constant"}


def why_no_cuda() -> str | None:
    if CUDA_PROVIDER in library().get_available_providers():
        return None
    remedy = f"run `pip uninstall onnxruntime`, then {_install()}"
    return f"this ONNX Runtime is built without CUDA; {remedy}"


def open_on_gpu(graph: Graph, gpu: Gpu) -> tuple[Session, list[str], list[Lookup]]:
    """The session, the operators that it still computes on the CPU, and the indices to check."""
    if problem := why_no_cuda():
        raise DeviceError(problem)
    model = onnx.load_model_from_string(graph.source)
    lookups = show_lookups(model.graph)
    library().set_default_logger_severity(ONLY_FATAL)  # or each rank prints why it falls back
    with contextlib.redirect_stdout(io.StringIO()):  # or each rank prints what it cannot find
        library().preload_dlls()
    provider = (CUDA_PROVIDER, {"device_id": str(gpu.index), **_OPTIONS})
    try:
        session = Session(model.SerializeToString(), [provider, CPU_PROVIDER], graph.keeps_ties)
    except Failure as failure:
        raise DeviceError(
            f"ONNX Runtime could not start on {gpu} ({failure}){explain_failure(gpu)}"
        ) from None
    if CUDA_PROVIDER not in session.providers:
        raise DeviceError(f"ONNX Runtime could not start CUDA: {_why_not_loaded()}")
    on_cpu = sorted(set(session.operators_on(CPU_PROVIDER)) - _BOOKKEEPING)
    on_gpu = {name for name in session.operators_on(CUDA_PROVIDER) if "Memcpy" not in name}
    if not on_gpu or (on_cpu and on_gpu <= _BOOKKEEPING):
        lacking = ", ".join(on_cpu[:4]) or "this model"
        raise DeviceError(f"ONNX Runtime has no CUDA kernel for {lacking}")
    return session, on_cpu, lookups


def explain_failure(gpu: Gpu) -> str:
    """What to add to the library's own words, if anything."""
    if gpu.capability not in _NO_CODE_FOR:
        return ""
    return f"; its published builds have no code for compute capability {gpu.capability / 10}"


def _own_cuda() -> int:
    """The major version of the CUDA that CuPy loaded, which the driver is known to suit."""
    import cupy

    return int(cupy.cuda.runtime.runtimeGetVersion()) // 1000


def _install() -> str:
    releases = f"{'>=' if _own_cuda() >= 13 else '<'}{_FIRST_FOR_CUDA_13}"
    return f"`pip install 'onnxruntime-gpu[cuda,cudnn]{releases}'`"


def _why_not_loaded() -> str:
    """The library says nothing of what it lacks, so look for each thing that it needs."""
    built_for = int(str(getattr(library(), "cuda_version", "")).partition(".")[0] or _own_cuda())
    if built_for != _own_cuda():
        return f"it is built for CUDA {built_for}, and CuPy for {_own_cuda()}; run {_install()}"
    needed = (f"libcudart.so.{built_for}", f"libcublasLt.so.{built_for}", "libcudnn.so.9")
    for name in (*needed, f"libcublas.so.{built_for}", "libcurand.so.10"):
        try:
            ctypes.CDLL(name)
        except OSError as error:
            return f"{error}; run {_install()}"
    return "CUDA and cuDNN are there; open the model in onnxruntime itself, to see its reason"
