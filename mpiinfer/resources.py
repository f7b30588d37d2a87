"""Where the CUDA sources and the bundled model are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds them inside the package, a checkout beside it.
_ROOT = _PACKAGE if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent

KERNELS = _ROOT / "kernels"
BUNDLED_MODEL = _ROOT / "weights" / "weights_and_biases.txt"
BUNDLED_INPUTS = _ROOT / "weights" / "tensors"
