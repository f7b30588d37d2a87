"""NumPy's `.npy` files: rows in, results out."""

import mmap
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mpiinfer.arrays import shape_problem
from mpiinfer.engines.backend import Results, as_kernel_rows
from mpiinfer.errors import InputError
from mpiinfer.network import Floats

_SAMPLE_ROWS = 16


class NpyRows:
    is_text = False

    def __init__(self, path: Path, width: int, row_shape: tuple[int, ...] = ()) -> None:
        try:
            array = np.lib.format.open_memmap(path, mode="r")  # never unpickles
        except OSError:
            raise
        except Exception as error:  # a damaged header raises whatever its parser does
            raise InputError(
                f"{path}: not a whole .npy file of numbers ({error}); "
                "save a float array again with numpy.save"
            ) from None
        if array.dtype.kind not in "biuf":
            raise InputError(f"{path}: holds {array.dtype} values; save real numbers")
        if problem := shape_problem(array.shape, width, row_shape):
            raise InputError(f"{path}: has {problem}")
        if not len(array):
            raise InputError(f"{path}: holds no rows; save at least one")
        self.numbers: list[int] | None = None
        self.count = len(array)
        self.files = [path]
        self.is_mapped = array.dtype == np.float32 and array.flags.c_contiguous
        self.notes = []
        if not np.can_cast(array.dtype, np.float32):
            self.notes.append(f"{path}: {array.dtype.name} values were rounded to fp32")
        elif array.dtype.name == "float16":
            self.notes.append(f"{path}: float16 values were converted to fp32")
        self._array = np.asarray(array)

    def digest(self) -> int:
        """Of a few rows, evenly spread: enough to tell a stale copy on another host by."""
        places = np.linspace(0, self.count - 1, _SAMPLE_ROWS).astype(np.int64)
        return zlib.crc32(as_kernel_rows(self._array[places]).data)

    def read(self, start: int, stop: int) -> Floats:
        rows = as_kernel_rows(self._array[start:stop])
        # float32 rows stay mapped. Touch each page, so that the disk's time counts as reading.
        rows.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].sum()
        return rows


def write_npy(file: BinaryIO, blocks: Iterable[Results], count: int) -> None:
    for index, block in enumerate(blocks):
        if index == 0:
            header = np.lib.format.header_data_from_array_1_0(block)
            np.lib.format.write_array_header_1_0(
                file, {**header, "shape": (count, *block.shape[1:])}
            )
        file.write(block.tobytes())
