"""LightGBM's text file."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpiinfer.config import ModelFile
from mpiinfer.errors import Refusal
from mpiinfer.importers.limits import require_small_file
from mpiinfer.importers.trees import NO_CLASS_NAMES, OR_WRAP, as_inputs, library
from mpiinfer.model.activations import Array
from mpiinfer.model.trees import Trees

_CLASSIFYING = ("binary", "multiclass", "multiclassova")


def read_lightgbm(file: ModelFile) -> Trees:
    require_small_file(file.path)
    content = file.path.read_bytes().replace(b"\r\n", b"\n")
    _require_whole(content)
    booster = _booster(content)
    head = content.partition(b"\nTree=")[0].decode().splitlines()
    facts = dict(line.split("=", 1) for line in head if "=" in line)
    objective = facts.get("objective", "custom").split()[0]
    names = booster.feature_name()
    inputs = as_inputs(
        () if names == [f"Column_{at}" for at in range(len(names))] else names,
        len(names),
        _categories(booster, facts["feature_infos"].split()),
        np.float64,
    )
    is_classifier = objective in _CLASSIFYING
    return Trees(
        "LightGBM",
        content,
        objective,
        booster.current_iteration(),
        2 if objective == "binary" else booster.num_model_per_iteration(),
        is_classifier,
        precision="fp64",
        is_float64=True,
        notes=(NO_CLASS_NAMES,) * is_classifier,
        **inputs,
    )


def predictor(model: Trees, threads: int) -> Callable[[Array], Array]:
    booster = _booster(model.content)
    return lambda rows: booster.predict(rows, num_threads=threads)


def _require_whole(content: bytes) -> None:
    """The library goes by the stated sizes, and would read past the end. Categories come last."""
    sizes = re.search(rb"\ntree_sizes=([0-9 ]*)\n", content)
    start, end = (content.find(mark) for mark in (b"\nTree=", b"\nend of trees"))
    has_trees = 0 < start < end and (not sizes or sum(map(int, sizes[1].split())) == end - start)
    last = content.rstrip().rpartition(b"\n")[2]
    if not (has_trees and re.fullmatch(rb"pandas_categorical:.*(\]|null)|end of parameters", last)):
        raise Refusal("this model of LightGBM's is cut short or edited; save it again")


def _booster(content: bytes) -> Any:
    lightgbm = library("LightGBM")
    try:
        return lightgbm.Booster(model_str=content.decode())
    except (lightgbm.basic.LightGBMError, ValueError) as error:
        raise Refusal(f"LightGBM cannot read it ({str(error)[:200]}); save it again") from None


def _categories(booster: Any, ranges: Sequence[str]) -> dict[int, list[Any]]:
    """The file lists a DataFrame's categories in the order of their columns, but names none.

    Those are the categorical features, and any that LightGBM takes as numbers, such as ordered
    ones. Integer columns may be categorical features too. So the features' ranges must settle it.
    """
    if not (lists := booster.pandas_categorical):
        return {}
    declared = set(booster.params.get("categorical_feature") or ())
    declared |= {at for at, text in enumerate(ranges) if text != "none" and text[0] != "["}
    codes = [list(map(float, t.strip("[]").split(":"))) if t != "none" else [] for t in ranges]

    def fit(at: int, known: list[Any]) -> int:
        """2 if its codes reach the list's end, 1 if they lie within it, and else 0."""
        is_within = all(code % 1 == 0 and -1 <= code < len(known) for code in codes[at])
        return is_within * (1 + (len(known) - 1 in codes[at]))

    ways: dict[int, list[tuple[int, tuple[int, ...]]]] = {0: [(0, ())]}  # by the lists placed
    for at in range(len(ranges)):
        must = at in declared and len(lists) >= len(declared)
        may = at in declared or len(lists) > len(declared)
        following = {} if must else dict(ways)
        for used, found in ways.items() if may else ():
            if used < len(lists) and (points := fit(at, lists[used])):
                longer = [(total + points, (*way, at)) for total, way in found]
                following[used + 1] = sorted([*following.get(used + 1, ()), *longer])[-2:]
        ways = following
    *others, (best, places) = ways.get(len(lists)) or [(0, ())]
    # Text in the wrong place would not be read at all. Numbers would be, so they need certainty.
    numeric = [known for known in lists if not all(isinstance(each, str) for each in known)]
    rest = [at for at in range(len(ranges)) if at not in declared and at not in places]
    has_rival = any(
        fit(at, known) == 2 and 0 in codes[at]
        for known in numeric
        if known != list(range(len(known)))
        for at in rest
    )
    if not places or has_rival or any(numeric or total == best for total, _ in others):
        raise Refusal(
            "it does not say which features its lists of categories belong to; train it with "
            f"unordered categories of text for just the categorical columns, {OR_WRAP}"
        )
    return dict(zip(places, lists, strict=True))
