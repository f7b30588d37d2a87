"""The CUDA backend: which kernel runs a network. Its modules load only where there is a GPU."""

from mpiinfer.backends.base import (
    Backend,
    Request,
    Unsupported,
    describe_failure,
    describe_precision_failure,
)
from mpiinfer.backends.startup_check import ensure_checked
from mpiinfer.config import ON_TENSOR_CORES
from mpiinfer.devices.discovery import Discovery, Gpu
from mpiinfer.errors import DeviceError, describe
from mpiinfer.network import Network

FUSED, LAYERED, TENSOR = "fused CUDA", "cuBLAS, layer by layer", "fused tensor-core CUDA"


def create(request: Request) -> Backend | None:
    """The fastest kernel that works: on tensor cores if asked for, fused, or cuBLAS."""
    gpu, precision, reason = request.gpu, request.precision, None
    if gpu is None:
        return None
    if precision in ON_TENSOR_CORES:
        try:
            return _start(request, gpu, precision)
        except Exception as error:  # CuPy's errors have no base class of their own
            reason = describe_precision_failure(precision, error)
    backend = _start_as_held(request, gpu)
    backend.precision_reason = reason
    return backend


def preview(network: Network, found: Discovery) -> dict[str, str]:
    if not found.gpus:
        return {}
    from mpiinfer.backends.cuda.plan import make_plan
    from mpiinfer.backends.cuda.tensor_plan import plan_or_cublas

    gpu = found.gpus[0]
    remarks = {"Kernel": f"{FUSED if make_plan(network, gpu) else LAYERED} on {gpu}"}
    for precision in () if network.is_float64 else ON_TENSOR_CORES:
        try:
            is_fused = plan_or_cublas(network, precision, gpu)
            remarks[f"In {precision}"] = TENSOR if is_fused else LAYERED
        except Unsupported as reason:
            remarks[f"In {precision}"] = f"would compute in fp32: {reason}"
    return remarks


def _start_as_held(request: Request, gpu: Gpu) -> Backend:
    from mpiinfer.backends.cuda.plan import make_plan

    try:
        return _start(request, gpu, request.network.precision)
    except Exception as error:
        if not make_plan(request.network, gpu):  # that was cuBLAS already
            raise
        failure = describe_failure(gpu, error)
    try:
        backend = _start(request, gpu, request.network.precision, may_fuse=False)
    except Exception as error:
        raise DeviceError(f"{failure}; nor did cuBLAS work: {describe(error)}") from None
    backend.kernel_reason = failure
    return backend


def _start(request: Request, gpu: Gpu, precision: str, may_fuse: bool = True) -> Backend:
    from mpiinfer.backends.cuda.backend import CudaBackend

    with request.clock.phase("compile"):
        backend = CudaBackend(request.network, gpu, precision, may_fuse=may_fuse)
    return ensure_checked(backend, request.clock)
