"""Named arrays from safetensors and `.npz` files."""

import zipfile
from pathlib import Path

import numpy as np

from mpiinfer.errors import Refusal, describe
from mpiinfer.importers.limits import MAX_FILE_MIB, require_within
from mpiinfer.model.activations import Array
from mpiinfer.model.network import MAX_LAYERS

_MAX_TENSORS = 8 * MAX_LAYERS


def read_safetensors(path: Path) -> dict[str, Array]:
    import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
    from safetensors import safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            require_within(len(names := file.keys()), _MAX_TENSORS, "tensors")
            return {name: file.get_tensor(name) for name in names}
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(
            f"not a whole safetensors file of floats ({describe(error)}); save it again"
        ) from None


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            require_within(len(members), _MAX_TENSORS, "tensors")
            unpacked = sum(member.file_size for member in members)
            require_within(unpacked // 2**20, MAX_FILE_MIB, "MiB, unpacked,")
            return {  # read_array never unpickles
                member.filename.removesuffix(".npy"): np.lib.format.read_array(archive.open(member))
                for member in members
            }
    except Refusal:
        raise
    except Exception as error:  # a damaged archive raises whatever its parsers do
        raise Refusal(
            f"not a whole .npz file of plain arrays ({describe(error)}); save each weight and "
            "bias as an array of its own: np.savez(path, W0=..., b0=..., W1=...)"
        ) from None
