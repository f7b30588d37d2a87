"""A dataset in an HDF5 file."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpiinfer.errors import InputError, ReadError
from mpiinfer.formatting import some_of
from mpiinfer.readers.base import Chunk, ChunkLimits, ReadSpec, Shard

_MAX_BAND_BYTES = 2**27


class Hdf5Shard(Shard):
    def __init__(self, path: Path, spec: ReadSpec) -> None:
        super().__init__(path, spec)
        dataset = spec.dataset
        with _opened(path) as file:
            self.part = dataset if _is_dataset(file.get(dataset or "/")) else _find(file, dataset)
            self.name = f"{path}:{self.part}"
            found = file[self.part]
            if found.is_virtual or found.external:  # a source that is missing would read as zeros
                raise InputError(
                    f"{self.name}: its values lie in other files; name those files as shards"
                )
            self.check_array(found.shape or (), found.dtype, spec)
            if found.size and not found.id.get_storage_size():
                raise InputError(f"{self.name}: nothing was ever written to it; save it again")
            if found.chunks and found.id.get_num_chunks() < _chunks_in(found):
                self.notes.append(f"parts were never written, and read as {found.fillvalue}")
            self.count = len(found)
            self.files = list(dict.fromkeys([path, Path(found.file.filename)]))  # past any link
            row_bytes = found.dtype.itemsize * math.prod(found.shape[1:])
            # HDF5 unpacks its chunks whole, so a read should take all the rows of those it meets.
            band = found.chunks[0] if found.chunks else 1
            self._band = max(1, min(band, _MAX_BAND_BYTES // row_bytes))

    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Chunk]:
        size = max(1, limits.rows // self._band) * self._band
        with _opened(self.path) as file:
            dataset = file[self.part]
            for edge in range(start - start % size, stop, size):
                rows = dataset[max(edge, start) : min(edge + size, stop)]
                yield Chunk(rows.reshape(len(rows), -1), [])


def _opened(path: Path) -> Any:
    try:
        import h5py
    except ImportError:
        raise InputError(f"{path}: reading HDF5 needs h5py; run `pip install h5py`") from None
    path.open("rb").close()  # for the system's own error
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if isinstance(error, BlockingIOError):
            raise ReadError(f"{path}: another program is writing it; close it there") from None
        if error.errno:
            raise
        raise InputError(f"{path}: not a whole HDF5 file ({error}); save it again") from None


def _chunks_in(dataset: Any) -> int:
    return math.prod(
        -(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True)
    )


def _is_dataset(item: Any) -> bool:
    return hasattr(item, "shape")


def _find(file: Any, given: str) -> str:
    """Return the file's only dataset if none was named, and otherwise refuse."""
    names: list[str] = []
    file.visititems(lambda name, item: names.append(name) if _is_dataset(item) else None)
    if len(names) == 1 and not given:
        return names[0]
    if not names:
        raise InputError(f"{file.filename}: holds no dataset; save the rows in one")
    problem = f"has no dataset {given!r}" if given else "has several datasets"
    raise InputError(
        f"{file.filename}: {problem}; name one of {some_of(names, 8)}, "
        f"as in {file.filename}:{names[0]}"
    )
