"""The likeliest classes of each row, for --top."""

import numpy as np
from numpy.typing import NDArray

from mpiinfer.model.network import Floats

_MAX_PASSES = 16  # for more classes, sorting is quicker


def top_classes(scores: Floats, count: int) -> tuple[NDArray[np.int32], Floats]:
    """Their indices and scores, each shaped (rows, count). The first wins a tie."""
    if count > _MAX_PASSES:
        order = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    else:
        rest, rows = scores.copy(), np.arange(len(scores))
        order = np.empty((len(scores), count), np.intp)
        for place in range(count):
            order[:, place] = best = rest.argmax(axis=1)
            rest[rows, best] = -np.inf
    top = np.take_along_axis(scores, order, axis=1)
    return np.where(np.isnan(top), -1, order).astype(np.int32, order="C"), np.ascontiguousarray(top)
