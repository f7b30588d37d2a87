"""A dataset in an HDF5 file."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpiinfer.errors import InputError, ReadError
from mpiinfer.readers.base import ChunkLimits, ReadSpec, Shard, require_decodable
from mpiinfer.readers.conventions import Coding, decoding_notes
from mpiinfer.rows.block import Rows
from mpiinfer.support.formatting import some_of

_MAX_BAND_BYTES = 2**27
_NETCDF_MARKS = ("_NCProperties", "_Netcdf4Coordinates", "_Netcdf4Dimid")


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
            is_netcdf = any(key in item.attrs for key in _NETCDF_MARKS for item in (file, found))
            self._coding = Coding(self.name, found.attrs, found.dtype, is_netcdf)
            self.notes += decoding_notes({self.part: self._coding})
            self.check_array(found.shape or (), self._coding.dtype, spec)
            require_decodable(self.name, found.chunks if _filters_of(found) else None, found.dtype)
            _require_filters(self.name, found)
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

    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Rows]:
        size = max(1, limits.rows // self._band) * self._band
        with _opened(self.path) as file:
            dataset = file[self.part]
            _require_filters(self.name, dataset)
            for edge in range(start - start % size, stop, size):
                rows = self._coding.decode(dataset[max(edge, start) : min(edge + size, stop)])
                yield Rows.of(rows.reshape(len(rows), -1))


def filters_in(path: Path) -> str:
    """The filters of all the file's datasets, for a message."""
    found: dict[int, str] = {}
    with _opened(path) as file:
        file.visititems(
            lambda _, item: found.update(_filters_of(item) if _is_dataset(item) else {})
        )
    return ", ".join(found.values())


def _filters_of(dataset: Any) -> dict[int, str]:
    settings = dataset.id.get_create_plist()
    filters = map(settings.get_filter, range(settings.get_nfilters()))
    return {
        number: f"{name.decode(errors='replace')[:40] or 'an unnamed one'} (number {number})"
        for number, _, _, name in filters
    }


def _require_filters(name: str, dataset: Any) -> None:
    from h5py.h5z import filter_avail

    filters = _filters_of(dataset)
    if all(map(filter_avail, filters)) or not dataset.size:
        return
    with suppress(ImportError):
        import hdf5plugin  # noqa: F401 (importing it registers its filters)
    try:
        dataset[(0,) * dataset.ndim]  # a filter may be optional, and unused
    except OSError:
        if lacking := [text for number, text in filters.items() if not filter_avail(number)]:
            raise InputError(
                f"{name}: it needs the HDF5 filter {lacking[0]}; run `pip install hdf5plugin`, "
                "or set HDF5_PLUGIN_PATH to a folder with that plugin"
            ) from None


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
    if "," in given:
        raise InputError(
            f"{file.filename}: has no dataset {given!r}; name only one or, if this is NetCDF, "
            "end its name in .nc to join several"
        )
    problem = f"has no dataset {given!r}" if given else "has several datasets"
    raise InputError(
        f"{file.filename}: {problem}; name one of {some_of(names, 8)}, "
        f"as in {file.filename}:{names[0]}"
    )
