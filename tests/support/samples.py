"""The sample models: the bundled one, and the contest's where its data is at hand."""

import os
from pathlib import Path

from mpiinfer.readers import inputs
from mpiinfer.readers.base import ReadSpec
from mpiinfer.readers.inputs import in_turn
from mpiinfer.readers.locate import locate
from mpiinfer.support.resources import BUNDLED_INPUTS, BUNDLED_MODEL

ROOT = Path(__file__).resolve().parents[2]
_REFERENCE_DATA = os.environ.get("MPIINFER_REFERENCE_DATA")
CONTEST = Path(_REFERENCE_DATA).resolve() / "contest" if _REFERENCE_DATA else None


def sample_files():
    contest = {"contest": (CONTEST / BUNDLED_MODEL.name, CONTEST / "tensors")} if CONTEST else {}
    return {**contest, "bundled": (BUNDLED_MODEL, BUNDLED_INPUTS)}


def open_inputs(names, spec):
    locations, notes = locate(names)
    return inputs.open_inputs(locations, spec, in_turn, notes)


def all_rows(path, width):
    opened = open_inputs([path], ReadSpec(width))
    return opened.read_all([(0, opened.count)], width, lambda: None).array


def exported_models():
    """Folders with a model, `inputs.npy`, `expected.npy` and `case.json`."""
    return (
        sorted(path.parent for path in CONTEST.parent.glob("models/*/case.json")) if CONTEST else []
    )
