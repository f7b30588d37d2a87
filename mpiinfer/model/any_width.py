"""A model that takes rows of any width. Until it has seen some, its sizes are unknown."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mpiinfer.model.base import Description, Model, RowShape


@dataclass(frozen=True, eq=False)
class AnyWidth(Model):
    """Its `tensor_sizes` have 0 for an input that is free."""

    takes: str  # its inputs, in words
    bind: Callable[[RowShape], Model] = field(repr=False)
    inputs = outputs = 0
    labels = output_names = ()
    is_classifier = False

    def fitted(self, peek: Callable[[], RowShape]) -> Model:
        return self.bind(peek())

    def digest(self) -> str:
        raise NotImplementedError("only the fitted model runs")

    def describe(self) -> Description:
        rest = "a job takes the free sizes from its rows, and its report says how the model ran"
        return Description([("Input", self.takes), ("Note", rest)], {})
