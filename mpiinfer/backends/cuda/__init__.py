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
from mpiinfer.model.base import Model
from mpiinfer.model.network import Network
from mpiinfer.support.timing import Stopwatch

FUSED, LAYERED, TENSOR = "fused CUDA", "cuBLAS, layer by layer", "fused tensor-core CUDA"


def create(request: Request) -> Backend | None:
    """The fastest kernel that works: on tensor cores if asked for, fused, or cuBLAS."""
    network, gpu, precision, reason = request.model, request.gpu, request.precision, None
    if gpu is None or not isinstance(network, Network):
        return None
    if precision in ON_TENSOR_CORES:
        try:
            return _start(network, request.clock, gpu, precision)
        except Exception as error:  # CuPy's errors have no base class of their own
            reason = describe_precision_failure(precision, error)
    backend = _start_as_held(network, request.clock, gpu)
    backend.precision_reason = reason
    return backend


def preview(network: Model, found: Discovery) -> dict[str, str]:
    if not found.gpus or not isinstance(network, Network):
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


def _start_as_held(network: Network, clock: Stopwatch, gpu: Gpu) -> Backend:
    from mpiinfer.backends.cuda.plan import make_plan

    try:
        return _start(network, clock, gpu, network.precision)
    except Exception as error:
        if not make_plan(network, gpu):  # that was cuBLAS already
            raise
        failure = describe_failure(gpu, error)
    try:
        backend = _start(network, clock, gpu, network.precision, may_fuse=False)
    except Exception as error:
        raise DeviceError(f"{failure}; nor did cuBLAS work: {describe(error)}") from None
    backend.kernel_reason = failure
    return backend


def _start(
    network: Network, clock: Stopwatch, gpu: Gpu, precision: str, may_fuse: bool = True
) -> Backend:
    from mpiinfer.backends.cuda.backend import CudaBackend

    with clock.phase("compile"):
        backend = CudaBackend(network, gpu, precision, may_fuse=may_fuse)
    return ensure_checked(backend, clock)
