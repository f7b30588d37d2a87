"""Row sources and result writers."""

from pathlib import Path

from mpiinfer.data.npy import NpyRows
from mpiinfer.data.tensors import TensorFolder
from mpiinfer.errors import InputError, unreadable

RowSource = TensorFolder | NpyRows


def open_rows(path: Path, width: int, row_shape: tuple[int, ...] = ()) -> RowSource:
    """`width` is the number of values that the model takes, in `row_shape` if it says so."""
    try:
        if path.is_dir():
            return TensorFolder(path, width)
        if path.suffix.lower() == ".npy":
            return NpyRows(path, width, row_shape)
        path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    raise InputError(f"{path}: inputs must be a folder of NNout.txt files, or a .npy file")
