"""Open a NetCDF file or a Zarr store, with its values as they are stored."""

import base64
import fcntl
import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mpiinfer.errors import InputError, ReadError
from mpiinfer.readers.hdf5 import filters_in
from mpiinfer.rows.grid import import_library

_DECODERS = ("mask_and_scale", "decode_times", "decode_timedelta", "decode_coords")
_FILTERS = ("zlib", "szip", "zstd", "bzip2", "blosc", "shuffle", "fletcher32")


def load_libraries(path: Path) -> Any:
    """Returns xarray."""
    xarray = import_library("xarray", path)
    library = import_library("zarr" if path.is_dir() else "netCDF4", path)
    if not path.is_dir():
        library.set_chunk_cache(0)  # `TiledVariable` holds the chunks that are still needed
    return xarray


def open_group(path: Path, group: str = "") -> Any:
    """An xarray Dataset that has read and decoded nothing. Close it after use."""
    xarray = load_libraries(path)
    backends = xarray.backends  # an engine's name would start a search of all installed packages
    if not path.is_dir():
        path.open("rb").close()  # for the system's own error
    with refusing_damage(path, f" or has no group {group!r}" if group else ""):
        if path.is_dir():  # consolidated metadata may be older than the arrays
            store = backends.ZarrStore.open_group(
                str(path.absolute()), group=group or None, consolidated=False
            )
            for _, array in store.arrays():
                _encode_fill_value(array)
        else:
            store = backends.NetCDF4DataStore.open(str(path.absolute()), group=group or None)
        return xarray.open_dataset(
            store,
            engine=backends.StoreBackendEntrypoint,
            **dict.fromkeys(_DECODERS, False),
            concat_characters=False,
            cache=False,
            create_default_indexes=False,
        )


def _encode_fill_value(array: Any) -> None:
    """In Zarr 3, xarray takes a float's _FillValue only in its own base64. This is in memory."""
    attributes = array.metadata.attributes
    if array.metadata.zarr_format == 3 and array.dtype.kind == "f" and "_FillValue" in attributes:
        with suppress(ValueError, TypeError):
            number = struct.pack("<d", float(attributes["_FillValue"]))
            attributes["_FillValue"] = base64.standard_b64encode(number).decode()


def _is_locked(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextmanager
def refusing_damage(path: Path, alternative: str = "") -> Iterator[None]:
    """Turn whatever the libraries and their codecs raise into a message about the file."""
    try:
        yield
    except (InputError, ReadError, MemoryError):
        raise
    except Exception as error:
        number = getattr(error, "errno", None)
        if isinstance(number, int) and number > 0:  # NetCDF's own numbers are negative
            raise
        text = " ".join(str(getattr(error, "strerror", None) or error).split())[:200]
        if _is_locked(path):
            raise ReadError(f"{path}: another program is writing it; close it there") from None
        if "filter" in text.lower() and not path.is_dir():
            raise InputError(
                f"{path}: it needs an HDF5 filter that netCDF4 lacks here, among "
                f"{filters_in(path)}; set HDF5_PLUGIN_PATH to a folder with that plugin, or save "
                "the file with zlib"
            ) from None
        if "array already exists" in text.lower():
            raise InputError(
                f"{path}: it is one Zarr array; name its store and itself, as in STORE.zarr:NAME"
            ) from None
        kind = "Zarr store with named dimensions" if path.is_dir() else "NetCDF file"
        raise InputError(
            f"{path}: not a whole {kind}{alternative} ({text}); save it again, as with xarray"
        ) from None


@contextmanager
def quietly() -> Iterator[None]:
    """The libraries warn about files that they read rightly, and would do so on every rank."""
    with warnings.catch_warnings(action="ignore"):
        yield


def compressed_chunks(variable: Any) -> tuple[int, ...] | None:
    """The shape of the chunks, if each can only be decoded whole."""
    encoding = variable.encoding
    is_filtered = any(map(encoding.get, _FILTERS))
    chunks = encoding.get("chunksizes") if is_filtered else encoding.get("chunks")
    return tuple(chunks) if chunks else None


def require_whole_classic(path: Path, dataset: Any) -> None:
    """The library reads zeros past the end of a classic file, so compare it with its header."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic[:3] != b"CDF":
        return
    word, offset = (8 if magic[3] == 5 else 4), (4 if magic[3] == 1 else 8)

    def padded(size: int) -> int:
        return -(-size // 4) * 4

    def named(name: str) -> int:
        return word + padded(len(name.encode()))

    def listed(attributes: Mapping[str, Any]) -> int:
        sizes = (
            len(v) if isinstance(v, str) else np.asarray(v).nbytes for v in attributes.values()
        )
        return 4 + word + sum(map(named, attributes)) + sum(4 + word + padded(n) for n in sizes)

    needed = 12 + 3 * word + sum(named(name) + word for name in dataset.sizes)
    needed += listed(dataset.attrs)
    for name, variable in dataset.variables.items():
        needed += named(name) + word * (2 + variable.ndim) + listed(variable.attrs) + 4 + offset
        needed += variable.size * variable.dtype.itemsize
    if (size := path.stat().st_size) < needed:
        raise InputError(
            f"{path}: not a whole NetCDF file, with {size:,} of at least {needed:,} bytes; "
            "copy or save it again"
        )
