"""What the user said about inputs whose columns have names."""

from typing import Literal, NamedTuple


class TableOptions(NamedTuple):
    columns: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    header: Literal["yes", "no"] | None = None
    empty_rows: Literal["skip", "invalid"] | None = None
