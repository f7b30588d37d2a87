"""The compiled module: the CPU kernel, and the writer of CSV lines."""

from typing import Any

from mpiinfer.errors import DeviceError


def native() -> Any:
    try:
        import _mpiinfer_cpu
    except ImportError as error:
        raise DeviceError(
            f"the CPU kernel is not built for this Python ({error}); "
            "run `pip install .` in the checkout, or use `make run`"
        ) from None
    return _mpiinfer_cpu
