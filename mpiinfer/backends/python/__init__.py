"""The backend for FILE.py:NAME. Its modules load only for such a model."""

from mpiinfer.backends.base import Backend, Request
from mpiinfer.devices.discovery import Discovery
from mpiinfer.model.base import Model


def create(request: Request) -> Backend | None:
    if not request.model.takes_columns:
        return None
    from mpiinfer.backends.python.backend import PythonBackend

    return PythonBackend(request)


def preview(model: Model, found: Discovery) -> dict[str, str]:
    return {}
