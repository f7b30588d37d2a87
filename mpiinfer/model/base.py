"""The interface of a model: all that a job, `Engine` and `inspect` know of any kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from mpiinfer.errors import InputError
from mpiinfer.model.fields import Field, Output


class RowShape(NamedTuple):
    """What the data says to a model whose width is free."""

    shape: tuple[int, ...]
    lists: Mapping[str, int] = {}  # the length of each named column of lists
    texts: tuple[str, ...] = ()  # the columns that hold text


class Description(NamedTuple):
    """What `inspect` shows of one kind of model."""

    remarks: list[tuple[str, str]]  # each with its label
    table: dict[str, list[str] | list[int]]  # by column


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Model(ABC):
    """A kind of model is plain data, and a backend takes it by its class."""

    runtime: ClassVar[str]  # its name in the timing record
    keeps_types: ClassVar[bool] = False  # whether rows come as its `fields` ask, or as one array
    # Whether it takes any named columns, and its outputs are known only once a backend has run it.
    takes_columns: ClassVar[bool] = False
    labels_follow_scores: ClassVar[bool] = False  # whether a label is just the first largest score

    if TYPE_CHECKING:  # a subclass has each as a field or a property

        @property
        def inputs(self) -> int: ...  # values in a row

        @property
        def outputs(self) -> int: ...  # scores for a row

        @property
        def labels(self) -> tuple[str, ...]: ...  # a name for each class

        @property
        def output_names(self) -> tuple[str, ...]: ...  # and for each score

        @property
        def is_classifier(self) -> bool: ...

    row_shape: tuple[int, ...] = ()  # where the file states it
    tensor_sizes: dict[str, int] = field(default_factory=dict)  # of its inputs, if they have names
    feature_names: tuple[str, ...] = ()  # of a lone input's values
    fields: tuple[Field, ...] = ()  # its inputs, if their types matter
    output_sizes: dict[str, int] = field(default_factory=dict)  # of its outputs, by name
    output_axes: dict[str, str] = field(default_factory=dict)  # where an output's axis has a name
    records: tuple[Output, ...] = ()  # its outputs, if they have types of their own
    first_answers: str | None = None  # which stand for weights that `digest` cannot see
    batch_rows: int = 1  # shares are cut at multiples of this
    precision: str = "fp32"  # or "fp64": of its scores
    is_float64: bool = False  # whether the model itself is
    why_not_fp64: str = ""  # if it is, and can be computed only in fp32
    runtime_reason: str | None = None  # where its format leaves a choice
    notes: tuple[str, ...] = ()
    other_files: tuple[Path, ...] = ()  # that hold its weights

    @abstractmethod
    def digest(self) -> str:
        """Ranks compare this. For a model from a pipe, resume state holds it too."""

    @abstractmethod
    def describe(self) -> Description: ...

    def fitted(self, peek: Callable[[], RowShape]) -> "Model":
        """The model for rows of that shape. Only one with a free width calls `peek`."""
        return self

    def for_columns(self, names: tuple[str, ...], batch_rows: int, row_values: int) -> "Model":
        """For one that `takes_columns`. `row_values` is about how many floats a row weighs."""
        raise NotImplementedError

    def held_for(self, precision: str | None, name: str = "the model") -> Self:
        """With its constants and scores in the type that `precision` computes with."""
        return self

    def ranks_classes(self) -> bool:
        """Whether a row's likeliest class has its highest score, as a distance does not."""
        return True

    @property
    def own_precision(self) -> str:
        return "fp64" if self.is_float64 else "fp32"

    @property
    def widths(self) -> list[int]:
        """The input's, and then each dense layer's, where those are known."""
        return []

    @property
    def multiply_adds(self) -> int:
        """For a row, or 0 if that is not known."""
        return 0


def require_classes(model: Model, name: str, remedy: str) -> None:
    if not model.is_classifier and model.outputs == 1:
        raise InputError(
            f"{name} has one output, so every row would get the same label; "
            f"{remedy}, and compare them with your threshold"
        )
