"""XGBoost's .json and .ubj."""

import json
import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from mpiinfer.config import ModelFile
from mpiinfer.errors import Refusal
from mpiinfer.importers.limits import require_small_file
from mpiinfer.importers.trees import NO_CLASS_NAMES, OR_WRAP, as_inputs, library
from mpiinfer.model.activations import Array
from mpiinfer.model.trees import Trees

_BINARY = ("binary:logistic", "binary:hinge")
_SAVE_AGAIN = 'save it with save_model("model.ubj")'


def read_xgboost(file: ModelFile) -> Trees:
    require_small_file(file.path)
    content = file.path.read_bytes()
    if content.startswith(b"binf"):
        raise Refusal(f"XGBoost no longer reads this format; load it in 3.0, and {_SAVE_AGAIN}")
    if not (content.lstrip().startswith(b"{") and b"learner" in content):
        raise Refusal(
            "it is no model of XGBoost's, and a dump of trees cannot be run; give the file that "
            "save_model writes, which for LightGBM is text"
        )
    booster = _booster(content)
    learner = json.loads(booster.save_config())["learner"]
    objective, sizes = learner["objective"]["name"], learner["learner_model_param"]
    classes, targets = int(sizes["num_class"]), int(sizes["num_target"])
    if objective in _BINARY and targets == 1:
        classes = 2
    is_classifier = classes > 1
    names = booster.feature_names or ()
    return Trees(
        "XGBoost",
        content,
        objective,
        _rounds(booster),
        classes if is_classifier else targets,
        is_classifier,
        notes=(NO_CLASS_NAMES,) * is_classifier,
        **as_inputs(names, booster.num_features(), _categories(booster), np.float32),
    )


def predictor(model: Trees, threads: int) -> Callable[[Array], Array]:
    booster = _booster(model.content)
    booster.set_param({"nthread": threads, "device": "cpu", "verbosity": 0})
    if model.objective == "multi:softmax":  # which would give only the class
        booster.set_param({"objective": "multi:softprob"})
    if json.loads(booster.save_config())["learner"]["gradient_booster"]["name"] == "gblinear":
        matrix = library("XGBoost").DMatrix
        return lambda rows: booster.predict(matrix(rows, nthread=threads), validate_features=False)
    return partial(
        booster.inplace_predict, iteration_range=(0, model.rounds), validate_features=False
    )


def _booster(content: bytes) -> Any:
    xgboost = library("XGBoost")
    try:
        with xgboost.config_context(verbosity=0):
            return xgboost.Booster(model_file=bytearray(content))
    except (xgboost.core.XGBoostError, UnicodeDecodeError) as error:
        cause = re.sub(r"^\[.*?\] \S+ ", "", str(error).partition("\n")[0])[:200]
        raise Refusal(f"XGBoost cannot read it ({cause}); {_SAVE_AGAIN}") from None


def _rounds(booster: Any) -> int:
    """After early stopping, its scikit-learn classes use the best round, and a Booster all."""
    rounds: int = booster.num_boosted_rounds()
    best = int(booster.attr("best_iteration") or rounds - 1) + 1
    if best < rounds and not booster.attr("scikit_learn"):
        raise Refusal(
            f"it stopped early, so it may predict with its best {best:,} rounds or with all "
            f"{rounds:,}; before saving, call booster.set_attr(scikit_learn='{{}}') for the best, "
            "or booster.set_attr(best_iteration=None) for all"
        )
    return min(best, rounds)


def _categories(booster: Any) -> dict[int, list[Any]]:
    places = [at for at, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    if not places:
        return {}
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    stored = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc")
    names = booster.feature_names
    if not stored:
        if not names:  # it was trained on an array, whose values are the codes
            return {}
        raise Refusal(
            f"it has the codes of {names[places[0]]!r}, but not the categories that they stand "
            f"for; train it on a DataFrame with XGBoost 3.1 or later, {OR_WRAP}"
        )
    found = {}
    for at in places:
        values, offsets = stored[at]["values"], stored[at].get("offsets")
        if offsets and not all(0 <= byte < 128 for byte in values):
            raise Refusal(  # from pandas it counts letters where it should count bytes
                f"XGBoost cuts category names that are not ASCII short, as those of "
                f"{names[at] if names else at!r}; train it on ASCII names, {OR_WRAP}"
            )
        text = bytes(values).decode() if offsets else ""
        found[at] = [text[a:b] for a, b in pairwise(offsets)] if offsets else values
    return found
