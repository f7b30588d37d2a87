"""Rows in: the table of input formats. A reader is imported only by a job that needs it."""

from typing import NamedTuple


class InputFormat(NamedTuple):
    reader: str  # a subclass of `Shard`, as "module:Class"
    suffixes: tuple[str, ...] = ()  # that --help and messages name
    other_suffixes: tuple[str, ...] = ()
    has_columns: bool = False  # with names, for --columns, --keep and --truth
    has_datasets: bool = False  # FILE:NAME picks one


CSV = InputFormat(
    "mpiinfer.readers.csv.reader:CsvShard", (".csv", ".tsv"), (".tab", ".txt"), has_columns=True
)
TENSOR_FOLDER = InputFormat("mpiinfer.readers.tensor_folder:TensorFolder")
INPUT_FORMATS = (
    InputFormat("mpiinfer.readers.npy:NpyShard", (".npy",)),
    CSV,
    InputFormat("mpiinfer.readers.parquet:ParquetShard", (".parquet",), (".pq",), has_columns=True),
    InputFormat(
        "mpiinfer.readers.hdf5:Hdf5Shard", (".h5",), (".hdf5", ".hdf", ".he5"), has_datasets=True
    ),
)
