"""Results out: the table of output formats. A writer is imported only by a job that needs it."""

from pathlib import Path
from typing import NamedTuple

from mpiinfer.errors import InputError
from mpiinfer.formatting import either


class OutputFormat(NamedTuple):
    writer: str  # a subclass of `Writer`, as "module:Class"
    can_keep_columns: bool = True


OUTPUT_FORMATS = {
    ".csv": OutputFormat("mpiinfer.results.csv:CsvWriter"),
    ".npy": OutputFormat("mpiinfer.results.npy:NpyWriter", can_keep_columns=False),
    ".parquet": OutputFormat("mpiinfer.results.parquet:ParquetWriter"),
}


def output_format(path: Path, has_kept_columns: bool) -> OutputFormat:
    suffix, known = path.suffix.lower(), list(OUTPUT_FORMATS)
    if suffix not in known:
        raise InputError(f"{path}: the results' format comes from the name; use {either(known)}")
    if has_kept_columns and not OUTPUT_FORMATS[suffix].can_keep_columns:
        others = either([name for name in known if OUTPUT_FORMATS[name].can_keep_columns])
        raise InputError(f"{path}: a {suffix} has no room for --keep's columns; use {others}")
    return OUTPUT_FORMATS[suffix]
