"""The types of kept columns, where pyarrow's own would change their values."""

from typing import Any

import numpy as np
import pyarrow as pa

from mpiinfer.rows.arrow import as_values


class PandasType(pa.ExtensionType):  # type: ignore[misc]
    """A period or an interval. Unless pandas is loaded, pyarrow shows only its numbers."""

    def __init__(self, storage: Any, name: str, description: bytes) -> None:
        self._description = description
        super().__init__(storage, name)

    def __arrow_ext_serialize__(self) -> bytes:
        return self._description

    @classmethod
    def __arrow_ext_deserialize__(cls, storage: Any, description: bytes) -> "PandasType":
        return cls(
            storage, "pandas.interval" if storage.num_fields else "pandas.period", description
        )


def type_of(field: Any) -> Any:
    """A category counts as its values."""
    facts = field.metadata or {}
    if (name := facts.get(b"ARROW:extension:name")) in (b"pandas.period", b"pandas.interval"):
        return PandasType(field.type, name.decode(), facts[b"ARROW:extension:metadata"])
    return field.type.value_type if pa.types.is_dictionary(field.type) else field.type


def int96_columns(metadata: Any) -> set[str]:
    columns = map(metadata.schema.column, range(metadata.num_columns))
    return {column.path for column in columns if column.physical_type == "INT96"}


def int96_needs(coarse: Any, fine: Any, names: list[str]) -> set[str]:
    """The units that these timestamps need, from a file opened in microseconds and in nanoseconds.

    INT96 holds any year to the nanosecond. Arrow's nanoseconds wrap round outside 1677 to 2262.
    """
    needs = set()
    batches = (file.iter_batches(columns=names, use_threads=False) for file in (coarse, fine))
    for pair in zip(*batches, strict=True):
        for columns in zip(*(batch.columns for batch in pair), strict=True):
            micro, nano = (as_values(each.drop_null().cast(pa.int64())) for each in columns)
            needs |= {"ns"} if (micro * 1000 != nano).any() else set()
            needs |= {"us"} if (np.abs(micro) >= 2**63 // 1000).any() else set()
    return needs
