"""What is installed beside the Python: CUDA sources, the bundled model, the compiled module."""

from pathlib import Path
from typing import Any

from mpiinfer.errors import DeviceError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds them inside the package, a checkout beside it.
_ROOT = _PACKAGE if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent

KERNELS = _ROOT / "kernels"
BUNDLED_MODEL = _ROOT / "weights" / "weights_and_biases.txt"
BUNDLED_INPUTS = _ROOT / "weights" / "tensors"


def native() -> Any:
    """Import the compiled module, which has the CPU kernel and the writer of CSV lines."""
    try:
        import _mpiinfer_cpu
    except ImportError as error:
        raise DeviceError(
            f"the CPU kernel is not built for this Python ({error}); "
            "run `pip install .` in the checkout, or use `make run`"
        ) from None
    return _mpiinfer_cpu


def library_prefix() -> Path:
    """The folder above libmpiinfer's lib, include and share. Only an install has them."""
    return Path(native().__file__).resolve().parent / "mpiinfer"
