"""Rows saved in each format, and read back through the product's readers."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from mpiinfer.readers.base import ChunkLimits, ReadSpec
from tests.support.samples import open_inputs


def table_of(rows, **first_columns):
    return pa.table(first_columns | {f"x{n}": column.copy() for n, column in enumerate(rows.T)})


def save(path, rows, **first_columns):
    """By its suffix, in several row groups or chunks."""
    if path.suffix == ".npy":
        np.save(path, rows)
    elif path.suffix == ".h5":
        import h5py

        with h5py.File(path, "w") as file:
            file.create_dataset("run/rows", data=rows, chunks=(3, 1), compression="gzip")
    elif path.suffix == ".parquet":
        size = max(1, len(rows) // 3)
        pyarrow.parquet.write_table(table_of(rows, **first_columns), path, row_group_size=size)
    else:
        options = pyarrow.csv.WriteOptions(delimiter="\t" if path.suffix == ".tsv" else ",")
        pyarrow.csv.write_csv(table_of(rows, **first_columns), path, options)
    return path.name


def opened(*paths, width=3, **table):
    return open_inputs(list(map(Path, paths)), ReadSpec(width, **table))


def read(inputs, start=0, stop=None, limits=(7, 1)):
    """The rows, and each kept column, as lists."""
    rows, kept = [], [[] for _ in inputs.kept_names]
    for chunk in inputs.read(
        [(start, inputs.count if stop is None else stop)], ChunkLimits(*limits)
    ):
        assert (chunk.first, len(chunk) <= limits[0]) == (start + len(rows), True)
        rows += [[None if v != v else v for v in row] for row in chunk.array.tolist()]
        for values, column in zip(kept, chunk.carried, strict=True):
            values += column.to_pylist()
    return rows, *kept
