"""The names of a classifier's classes."""

import string
from pathlib import Path

from mpiinfer.errors import InputError
from mpiinfer.textfiles import read_lines

LETTERS = tuple(case for upper in string.ascii_uppercase for case in (upper, upper.lower()))
MAX_FILE_MIB = 16


def default_labels(classes: int) -> tuple[str, ...]:
    return LETTERS if classes == len(LETTERS) else tuple(map(str, range(classes)))


def read_labels(path: Path, classes: int) -> tuple[str, ...]:
    labels = tuple(line for _, line in read_lines(path, MAX_FILE_MIB))
    if len(labels) != classes:
        raise InputError(
            f"{path}: holds {len(labels)} labels, but the model has {classes} outputs; "
            "give one label a line, with no title or header"
        )
    return labels
