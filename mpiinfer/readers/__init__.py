"""Rows in: the table of input formats. A reader is imported only by a job that needs it."""

from typing import NamedTuple

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}  # of text


class InputFormat(NamedTuple):
    reader: str  # a subclass of `Shard`, as "module:Class"
    suffixes: tuple[str, ...] = ()  # that --help and messages name
    other_suffixes: tuple[str, ...] = ()
    has_columns: bool = False  # with names, for --columns, --keep and --truth
    has_datasets: bool = False  # FILE:NAME picks one
    is_grid: bool = False  # with named dimensions, for --feature-dims


CSV = InputFormat(
    "mpiinfer.readers.csv.reader:CsvShard",
    (".csv", ".tsv"),
    (".tab", ".txt", ".dat", ".data"),
    has_columns=True,
)
PARQUET = InputFormat(
    "mpiinfer.readers.parquet.reader:ParquetShard", (".parquet",), (".pq",), has_columns=True
)
JSON_LINES = InputFormat(
    "mpiinfer.readers.jsonl:JsonLinesShard", (".jsonl",), (".ndjson",), has_columns=True
)
ZARR = InputFormat(
    "mpiinfer.readers.grid.reader:GridShard", (".zarr",), has_datasets=True, is_grid=True
)
NETCDF = ZARR._replace(suffixes=(".nc",), other_suffixes=(".nc4", ".cdf", ".netcdf"))
TENSOR_FOLDER = InputFormat("mpiinfer.readers.tensor_folder:TensorFolder")
INPUT_FORMATS = (
    InputFormat("mpiinfer.readers.npy:NpyShard", (".npy",)),
    CSV,
    JSON_LINES,
    PARQUET,
    InputFormat(
        "mpiinfer.readers.hdf5:Hdf5Shard", (".h5",), (".hdf5", ".hdf", ".he5"), has_datasets=True
    ),
    NETCDF,
    ZARR,
)
