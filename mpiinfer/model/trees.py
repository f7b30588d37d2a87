"""Boosted trees, which their own library runs. The categories' codes are looked up here."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from mpiinfer.model.base import Description, Model
from mpiinfer.model.fields import value_names
from mpiinfer.support.formatting import counted, first_few


@dataclass(frozen=True, eq=False)
class Trees(Model):
    """Its `fields` have each feature's categories, in the order of their codes."""

    runtime = "trees"
    keeps_types = labels_follow_scores = True

    library: str  # "XGBoost" or "LightGBM"
    content: bytes = field(repr=False)
    objective: str
    rounds: int  # that it predicts with
    outputs: int  # a binary classifier has two, though its library gives one
    is_classifier: bool

    @property
    def inputs(self) -> int:
        return sum(each.size for each in self.fields)

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(map(str, range(self.outputs)))

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.labels if self.is_classifier else tuple(value_names("prediction", self.outputs))

    @property
    def categories(self) -> dict[int, tuple[Any, ...]]:
        """By feature. Either one field has all the features, or each has its own."""
        fields = enumerate(self.fields)
        return {
            at + place: known for at, each in fields for place, known in each.categories.items()
        }

    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def describe(self) -> Description:
        remarks = [("Trees", f"{self.library}, {self.objective}, {counted(self.rounds, 'round')}")]
        known = self.categories
        table: dict[str, list[str] | list[int]] = {
            "Feature": [self.feature_names[at] if self.feature_names else str(at) for at in known],
            "Count": [len(each) for each in known.values()],
            "Categories": [first_few(list(map(str, each)), 6) for each in known.values()],
        }
        return Description(remarks, table if known else {})
