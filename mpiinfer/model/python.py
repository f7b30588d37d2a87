"""The user's own function or class. Its code runs only in a backend, once that has its device."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mpiinfer.errors import InputError
from mpiinfer.model.base import Description, Model
from mpiinfer.model.fields import Output, value_names


@dataclass(frozen=True, eq=False)
class PythonModel(Model):
    runtime = "python"
    takes_columns = labels_follow_scores = True
    is_classifier = False

    path: Path
    name: str
    source: bytes = field(repr=False)
    columns: tuple[str, ...] = ()
    inputs: int = 0
    neighbours: tuple[bytes, ...] = field(default=(), repr=False)  # digests of what it imports
    answered_row: tuple[int, tuple[Any, ...]] = field(default=(0, ()), repr=False)  # and its number

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"

    @property
    def outputs(self) -> int:
        return sum(self.output_sizes.values())

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(name for each in self.output_sizes.items() for name in value_names(*each))

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(map(str, range(self.outputs)))

    @property
    def own_precision(self) -> str:
        return "own"

    def for_columns(self, names: tuple[str, ...], batch_rows: int, row_values: int) -> Model:
        return replace(self, columns=names, batch_rows=batch_rows, inputs=row_values)

    def giving(self, records: tuple[Output, ...]) -> "PythonModel":
        fits = all(np.can_cast(each.dtype, np.float32) for each in records)
        sizes = {each.name: each.size for each in records}
        return replace(
            self, records=records, output_sizes=sizes, precision="fp32" if fits else "fp64"
        )

    def held_for(self, precision: str | None, name: str = "the model") -> "PythonModel":
        if precision not in (None, self.own_precision):
            raise InputError(f"{name}: its own code sets its precision; leave --precision out")
        return self

    def digest(self) -> str:
        types = [(each.name, each.type_name) for each in self.records]
        return hashlib.sha256(
            b"%a" % ([self.source, self.name, self.neighbours, types],)
        ).hexdigest()

    def describe(self) -> Description:
        return Description([("Note", "its code has not been run; a job learns its outputs")], {})
