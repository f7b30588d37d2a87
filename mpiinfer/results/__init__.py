"""Results out: the table of output formats. A writer is imported only by a job that needs it."""

from pathlib import Path
from typing import NamedTuple

from mpiinfer.config import FOLDER
from mpiinfer.errors import InputError
from mpiinfer.support.formatting import either


class OutputFormat(NamedTuple):
    writer: str  # a subclass of `Writer`, as "module:Class"
    can_keep_columns: bool = True
    can_rank: bool = False  # for --top, and for outputs in their own types
    needs_grid: bool = False  # of the inputs
    is_folder: bool = False


OUTPUT_FORMATS = {
    ".csv": OutputFormat("mpiinfer.results.csv:CsvWriter", can_rank=True),
    ".npy": OutputFormat("mpiinfer.results.npy:NpyWriter", can_keep_columns=False),
    ".parquet": OutputFormat("mpiinfer.results.parquet:ParquetWriter", can_rank=True),
    ".nc": OutputFormat(
        "mpiinfer.results.netcdf:NetcdfWriter", can_keep_columns=False, needs_grid=True
    ),
    ".zarr": OutputFormat(
        "mpiinfer.results.zarr:ZarrWriter", can_keep_columns=False, needs_grid=True, is_folder=True
    ),
}
PARTS = OutputFormat("mpiinfer.results.parts:PartsWriter", can_rank=True, is_folder=True)


def output_format(path: Path, suffix: str, has_kept_columns: bool, has_top: bool) -> OutputFormat:
    known = list(OUTPUT_FORMATS)
    if suffix == FOLDER:
        return PARTS
    if suffix not in known:
        raise InputError(
            f"{path}: the results' format comes from the name; use {either(known)}, "
            "or end it in / for a folder of Parquet parts"
        )
    if has_kept_columns and not OUTPUT_FORMATS[suffix].can_keep_columns:
        others = either([name for name in known if OUTPUT_FORMATS[name].can_keep_columns])
        raise InputError(
            f"{path}: a {suffix} has no room for --keep's columns or a file's path; use {others}"
        )
    if has_top and not OUTPUT_FORMATS[suffix].can_rank:
        others = either([name for name in known if OUTPUT_FORMATS[name].can_rank])
        raise InputError(f"{path}: a {suffix} has no room for --top's columns; use {others}")
    return OUTPUT_FORMATS[suffix]
