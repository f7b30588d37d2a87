"""Run a network over many rows, on every GPU of an MPI job.

The names in `__all__` are the public interface; the submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING

from mpiinfer.errors import DeviceError, InputError

if TYPE_CHECKING:
    from mpiinfer.api import Engine
    from mpiinfer.loading import load

__version__ = "0.1.0"
__all__ = ["DeviceError", "Engine", "InputError", "load"]

# Loaded on first use, so that the command can limit NumPy's threads before NumPy starts them.
_LAZY = {"Engine": "mpiinfer.api", "load": "mpiinfer.loading"}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
