"""The ONNX Runtime backend, for models that are not dense. Its modules load only for those."""

from mpiinfer.backends.base import Backend, Request
from mpiinfer.backends.onnxruntime.graph import Graph
from mpiinfer.devices.discovery import Discovery
from mpiinfer.devices.host import processor_name
from mpiinfer.model.base import Model


def create(request: Request) -> Backend | None:
    if not isinstance(request.model, Graph):
        return None
    from mpiinfer.backends.onnxruntime.backend import RuntimeBackend

    backend = RuntimeBackend(request.model, request.gpu, request.threads)
    if request.precision != backend.precision:
        backend.precision_reason = (
            f"ONNX Runtime keeps the model's types, and not {request.precision}"
        )
    with request.clock.phase("warmup"):
        backend.warm_up()
    return backend


def preview(model: Model, found: Discovery) -> dict[str, str]:
    if not isinstance(model, Graph):
        return {}
    from mpiinfer.backends.onnxruntime.batches import batch_size
    from mpiinfer.backends.onnxruntime.cuda import why_no_cuda

    problem = why_no_cuda() if found.gpus else found.problem
    place = f"{processor_name()} ({problem})" if problem else found.gpus[0]
    return {"Kernel": f"ONNX Runtime, batches of {batch_size(model, not problem):,} on {place}"}
