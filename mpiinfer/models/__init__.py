"""Model files in, networks out."""

import os
from pathlib import Path

from mpiinfer.errors import InputError
from mpiinfer.models.text import read_text_model
from mpiinfer.network import Network

_OTHER_FORMATS = {".onnx", ".safetensors", ".npz", ".pt", ".pth", ".pkl", ".h5", ".keras"}


def load(path: str | os.PathLike[str], *, activation: str | None = None) -> Network:
    """Read a model file. Raises `InputError` if it is not a valid model.

    `activation` names the function between layers. Text weights always use "relu".
    """
    path = Path(path)
    if os.path.isdir(path) or path.suffix.lower() == ".npy":  # noqa: PTH112 (this never raises)
        raise InputError(f"{path}: this looks like inputs; give the weights file first, as MODEL")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"{path}: {path.suffix} files cannot be read as models; save the weights as text, "
            "with 'name.weight:' and 'name.bias:' lines, each followed by its values"
        )
    if activation is not None and activation.lower() != "relu":
        raise InputError(f"{path}: text weights use relu, not {activation!r}; leave activation out")
    return read_text_model(path)
