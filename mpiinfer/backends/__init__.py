"""Rows in, results out: the table of backends, and the choice among them. No files, and no MPI."""

from collections.abc import Collection
from typing import Protocol

from mpiinfer.backends import cpu, cuda, onnxruntime, python, trees
from mpiinfer.backends.base import Backend, Request, describe_failure
from mpiinfer.devices.assignment import Binding
from mpiinfer.devices.discovery import Discovery
from mpiinfer.errors import DeviceError, InputError, ModelError
from mpiinfer.model.base import Model
from mpiinfer.support.timing import Stopwatch


class BackendModule(Protocol):
    """What each module in `BACKENDS` defines."""

    def create(self, request: Request) -> Backend | None:
        """A backend that has passed its start-up check, or None to leave it to the next module."""

    def preview(self, model: Model, found: Discovery, /) -> dict[str, str]:
        """What `mpiinfer inspect` says of it by label, or nothing if it would not be chosen."""


# The first that takes a request runs it.
BACKENDS: list[BackendModule] = [python, trees, onnxruntime, cuda, cpu]


def open_backend(
    model: Model,
    binding: Binding,
    device: str,
    precision: str,
    threads: int,
    clock: Stopwatch,
    resumed_in_fp32: Collection[str] = (),
) -> Backend:
    """Load the model on the rank's GPU, or failing that on the CPU, and check its answers.

    The model is as `held_for` gives it for `precision`.
    `resumed_in_fp32` has "cpu" or "cuda" where an interrupted job computed in fp32 on those.
    """
    request, reason = Request(model, binding.gpu, precision, threads, clock), binding.reason
    if binding.gpu and binding.discovery:
        try:
            backend = _first_backend(request, "cuda" in resumed_in_fp32)
        except (ModelError, InputError):  # the CPU would only hide these
            raise
        except Exception as error:  # CuPy's errors have no base class of their own
            reason = describe_failure(binding.gpu, error)
        else:
            backend.versions = binding.discovery.versions | backend.versions
            return backend
    if device == "gpu":
        raise no_usable_gpu(reason)
    backend = _first_backend(request._replace(gpu=None), "cpu" in resumed_in_fp32)
    backend.fallback_reason = reason
    return backend


def preview_backend(model: Model, found: Discovery) -> dict[str, str]:
    return next(filter(None, (module.preview(model, found) for module in BACKENDS)))


def no_usable_gpu(reason: str | None) -> DeviceError:
    return DeviceError(f"no usable GPU: {reason}. Device 'auto' or 'cpu' runs without one")


def _first_backend(request: Request, keeps_to_fp32: bool) -> Backend:
    asked = request.precision
    if keeps_to_fp32:
        request = request._replace(precision="fp32")
    backend = next(filter(None, (module.create(request) for module in BACKENDS)))
    if backend.precision != asked and not backend.precision_reason:
        backend.precision_reason = (
            "the interrupted job did, and all its rows must be computed alike"
            if keeps_to_fp32
            else f"{asked} is not offered by {backend.kernel}"
        )
    return backend
