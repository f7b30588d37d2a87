"""What XGBoost's and LightGBM's files share: their features, and loading their library."""

import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mpiinfer.errors import Refusal
from mpiinfer.model.fields import Field

OR_WRAP = "or call it from a Python model, FILE.py:NAME"
NO_CLASS_NAMES = "its file numbers the classes from 0, in sorted order; --labels names them"
_LONE_INPUT = "features"


def library(name: str) -> Any:
    try:
        return importlib.import_module(name.lower())
    except ImportError as error:
        raise Refusal(
            f"it holds boosted trees, which need {name} ({error}); "
            f"install it with: pip install 'mpiinfer[{name.lower()}]'"
        ) from None


def as_inputs(
    names: Sequence[str], count: int, categories: Mapping[int, Sequence[Any]], dtype: type
) -> dict[str, Any]:
    """The arguments that give a `Trees` these features. Any value may be missing."""
    texts = {at for at, known in categories.items() if any(isinstance(c, str) for c in known)}
    for at, known in categories.items():
        if not all(isinstance(c, str) if at in texts else _is_exact_number(c) for c in known):
            raise Refusal(
                f"the categories of {names[at] if names else at!r} are neither all text nor all "
                f"numbers below 2^53; train it on text, {OR_WRAP}"
            )

    def field(name: str, places: Sequence[int]) -> Field:
        is_text = places[0] in texts
        known = {n: tuple(categories[at]) for n, at in enumerate(places) if at in categories}
        gaps = dict.fromkeys(range(len(places)), None if is_text else math.nan)
        kind = np.dtype(object if is_text else np.float64 if known else dtype)
        return Field(name, kind, (len(places),), 0, gaps, known, frozenset(known))

    if texts:
        fields = [field(names[at] if names else f"column{at + 1}", [at]) for at in range(count)]
    else:
        fields = [field(_LONE_INPUT, range(count))]
    sizes = {each.name: each.size for each in fields}
    return {"fields": tuple(fields), "tensor_sizes": sizes, "feature_names": tuple(names)}


def _is_exact_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**53
