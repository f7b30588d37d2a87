"""A model's inputs and outputs: their types, and which odd values the model itself deals with."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

# With no leading zero, which marks a code such as 007.
_PLAIN_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,14})(\.[0-9]*)?")
_TRUTHS = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True, eq=False)
class Field:
    """Its values in a row are numbered in C order, and the mappings go by those numbers."""

    name: str
    dtype: np.dtype[Any]  # object, for text
    shape: tuple[int, ...]  # of one row
    axis: int | None  # of the batch; one that takes a single row may have none
    placeholders: Mapping[int, Any] = field(default_factory=dict)  # for a missing value
    categories: Mapping[int, tuple[Any, ...]] = field(default_factory=dict)
    encoded: frozenset[int] = frozenset()  # the values that reach an encoder as they are
    # The values that may be minus infinity, and those that may be infinity.
    infinities: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_text(self) -> bool:
        return self.dtype.kind == "O"

    @property
    def type_name(self) -> str:
        return "text" if self.is_text else self.dtype.name

    def spelled(self, place: int, text: str) -> str:
        """As the model spells it, if its categories there are all numbers or truth values.

        An exporter writes those as Python prints them, such as True and 1.0. A file may not.
        """
        return self._by_value[place].get(_value_of(text), text) if place in self._by_value else text

    @cached_property
    def _by_value(self) -> dict[int, dict[float | None, str]]:
        found = {}
        for place, known in self.categories.items() if self.is_text else ():
            texts = [text for text in known if text != self.placeholders.get(place)]
            by_value = {_value_of(text): text for text in texts}
            if None not in by_value and len(by_value) == len(texts):
                found[place] = by_value
        return found


class Output(NamedTuple):
    """One that keeps its own type in the results."""

    name: str
    dtype: np.dtype[Any]  # object, for text and for an `arrow_type`
    shape: tuple[int, ...]  # of one row
    arrow_type: Any = None  # of any other objects, such as bytes or lists of several lengths

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_text(self) -> bool:
        return self.dtype.kind == "O" and self.arrow_type is None

    @property
    def type_name(self) -> str:
        objects = "text" if self.is_text else f"objects of the type {self.arrow_type}"
        name = objects if self.dtype.kind == "O" else str(self.dtype)
        return f"{name} of shape {self.shape}" if self.shape else name


def _value_of(text: str) -> float | None:
    return float(text) if _PLAIN_NUMBER.fullmatch(text) else _TRUTHS.get(text.lower())


def value_names(tensor: str, size: int) -> list[str]:
    """The names of a table's columns that hold an input's or an output's values."""
    return [tensor] if size == 1 else [f"{tensor}_{place}" for place in range(size)]
