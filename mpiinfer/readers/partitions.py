"""The keys of a partitioned data set, which stand in its folders' names: set/year=2024/part-0."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from mpiinfer.errors import InputError
from mpiinfer.rows.arrow import text_column
from mpiinfer.support.textfiles import is_number

Keys = dict[str, str | None]
_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def keys_of(path: Path) -> Keys:
    """From the folders just above the file. Others, as in runs/lr=0.1/data, are no partitions."""
    pairs = []
    for folder in path.absolute().parents:
        name, is_key, text = folder.name.partition("=")
        if not (is_key and name):
            break
        pairs.append((unquote(name), None if text == _NULL else unquote(text)))
    return dict(reversed(pairs))


def may_be_a_feature(text: str | None) -> bool:
    return text is not None and (is_number(text) or text.lower() in ("true", "false"))


def key_types(each_shard: Sequence[Keys]) -> dict[str, Any]:
    """The type that each key is kept in: whole numbers if all are, and else text, as for 007."""
    types: dict[str, Any] = {}
    for keys in each_shard:
        for name, text in keys.items():
            if text is not None and not _WHOLE_NUMBER.fullmatch(text):
                types[name] = pa.string()
            types.setdefault(name, pa.int64())
    return types


def as_kept(text: str | None, kind: Any) -> Any:
    """An Arrow array of that one value."""
    return pa.nulls(1, kind) if text is None else text_column([text]).cast(kind)


def as_feature(path: Path, name: str, text: str | None, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "O":
        return as_kept(text, pa.string())
    is_float32 = dtype == np.float32
    for kind in (
        (pa.float32(), pa.bool_()) if is_float32 else (pa.int64(), pa.float64(), pa.bool_())
    ):
        with suppress(pa.ArrowInvalid):
            return as_kept(text, kind)
    raise InputError(
        f"{path}: the partition key {name!r} is {text!r}, and not a number; "
        "name it with --keep, and the features with --columns"
    )
