"""Rows in, results out: the table of backends, and the choice among them. No files, and no MPI."""

from typing import Any, Protocol

from mpiinfer.backends import cpu, cuda, runtime
from mpiinfer.backends.base import Backend, Request, describe_failure
from mpiinfer.backends.startup_check import ensure_checked
from mpiinfer.devices.assignment import Binding
from mpiinfer.devices.discovery import Discovery
from mpiinfer.errors import DeviceError
from mpiinfer.graph import Model
from mpiinfer.timing import Stopwatch


class BackendModule(Protocol):
    """What each module in `BACKENDS` defines."""

    def create(self, request: Request) -> Backend | None:
        """A backend for the request, or None to leave it to the next module."""

    def preview(self, model: Any, found: Discovery, /) -> dict[str, str]:
        """What `mpiinfer inspect` says of it by label, or nothing if it would not be chosen."""


BACKENDS: list[BackendModule] = [runtime, cuda, cpu]  # the first that takes a request runs it


def open_backend(
    model: Model, binding: Binding, device: str, precision: str, threads: int, clock: Stopwatch
) -> Backend:
    """Load the model on the rank's GPU, or failing that on the CPU, and check its answers."""
    request, reason = Request(model, binding.gpu, precision, threads, clock), binding.reason
    if binding.gpu and binding.discovery:
        try:
            backend = _first_backend(request)
        except Exception as error:  # CuPy's errors have no base class of their own
            reason = describe_failure(binding.gpu, error)
        else:
            backend.versions = binding.discovery.versions | backend.versions
            return backend
    if device == "gpu":
        raise no_usable_gpu(reason)
    backend = _first_backend(request._replace(gpu=None))
    backend.fallback_reason = reason
    return backend


def preview_backend(model: Model, found: Discovery) -> dict[str, str]:
    return next(filter(None, (module.preview(model, found) for module in BACKENDS)))


def no_usable_gpu(reason: str | None) -> DeviceError:
    return DeviceError(f"no usable GPU: {reason}. Device 'auto' or 'cpu' runs without one")


def _first_backend(request: Request) -> Backend:
    backend = next(filter(None, (module.create(request) for module in BACKENDS)))
    if backend.precision != request.precision and not backend.precision_reason:
        lack = (
            f"is not offered by {backend.kernel}" if request.gpu else "needs a GPU's tensor cores"
        )
        backend.precision_reason = f"{request.precision} {lack}"
    return ensure_checked(backend, request.clock)
