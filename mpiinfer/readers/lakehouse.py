"""Tables with a log, which keep the Parquet files of old versions beside the current ones."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from mpiinfer.errors import InputError, describe

_DELTA_LOG = "_delta_log"
_UNREADABLE = {
    ".hoodie": "a Hudi table",
    "metadata/*.metadata.json*": "an Iceberg table",
    "_spark_metadata": "a Spark stream's output",
}
_EXPORT = "export its current rows as plain Parquet with its own tool"


def is_delta_table(folder: Path) -> bool:
    return (folder / _DELTA_LOG).is_dir()


def require_readable(folder: Path) -> None:
    for pattern, kind in _UNREADABLE.items():
        if any(folder.glob(pattern)):
            raise InputError(f"{folder}: it is {kind}, whose log says which files count; {_EXPORT}")


def delta_files(root: Path) -> list[Path]:
    """Those of the current version, in the order in which deltalake reads them."""
    try:
        import deltalake
    except ImportError:
        raise InputError(f"{root}: a Delta table needs `pip install deltalake`") from None
    try:
        table = deltalake.DeltaTable(root.absolute())
        # This refuses deletion vectors and renamed columns, which the files alone do not show.
        paths = [root / name for name in table.to_pyarrow_dataset().files]
    except Exception as error:
        reason = describe(error).split(". ")[0]
        raise InputError(f"{root}: this Delta table cannot be read ({reason}); {_EXPORT}") from None
    for key in table.metadata().partition_columns:
        if not all(any(part.startswith(f"{key}=") for part in path.parts) for path in paths):
            raise InputError(f"{root}: only its Delta log has the partition key {key!r}; {_EXPORT}")
    if not paths:
        raise InputError(f"{root}: this Delta table holds no rows; save at least one")
    return paths


def current_files(paths: Sequence[Path]) -> list[Path]:
    """Without the files that their own tool would not read: old, or never committed."""

    @functools.cache
    def table_around(folder: Path) -> set[str] | None:
        require_readable(folder)
        if is_delta_table(folder):
            return set(map(os.path.realpath, delta_files(folder)))
        return None if folder == folder.parent else table_around(folder.parent)

    def is_current(path: Path) -> bool:
        current = table_around(Path(os.path.realpath(path.parent)))
        return current is None or os.path.realpath(path) in current

    return list(filter(is_current, paths))
