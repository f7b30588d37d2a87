"""The names of a model's classes and outputs."""

import string
from pathlib import Path

from mpiinfer.errors import InputError
from mpiinfer.model.fields import value_names
from mpiinfer.support.textfiles import read_lines

LETTERS = tuple(case for upper in string.ascii_uppercase for case in (upper, upper.lower()))
MAX_FILE_MIB = 16


def default_labels(classes: int) -> tuple[str, ...]:
    return LETTERS if classes == len(LETTERS) else tuple(map(str, range(classes)))


def column_names(output: str, width: int, own: tuple[str, ...] | None) -> tuple[str, ...]:
    return own if own and len(own) == width > 1 else tuple(value_names(output, width))


def name_outputs(
    parts: list[tuple[str, ...]], classes: tuple[str, ...] | None, is_classifier: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The labels and the scores' names, from the column names of each output."""
    names = tuple(name for part in parts for name in part)
    labels = classes or tuple(map(str, range(len(names))))
    if not is_classifier:
        return names if len(parts) > 1 else labels, names
    return labels, labels if len(parts) == 1 and len(labels) == len(names) else names


def read_labels(path: Path, classes: int) -> tuple[str, ...]:
    labels = tuple(line for _, line in read_lines(path, MAX_FILE_MIB))
    if len(labels) != classes:
        raise InputError(
            f"{path}: holds {len(labels)} labels, but the model has {classes} outputs; "
            "give one label a line, with no title or header"
        )
    return labels
