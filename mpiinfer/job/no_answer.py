"""A job in which no row got an answer has failed. This says why, from its first row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.job.setup import Job
from mpiinfer.model.fields import Field
from mpiinfer.readers.base import ChunkLimits
from mpiinfer.report.record import RankRecord
from mpiinfer.rows.block import Mask
from mpiinfer.rows.typed import finite_rows


def no_answer(job: Job, ranks: list[RankRecord]) -> InputError:
    return InputError(
        f"{job.inputs.name}: no row got an answer, so nothing was written: {_cause(job, ranks)}"
    )


def _cause(job: Job, ranks: list[RankRecord]) -> str:
    if rejected := next((row for rank in ranks for row in rank.rejected_rows), None):
        return f"the model rejects row {rejected.row:,} ({rejected.reason}); correct such values"
    if job.model.takes_columns:
        return "the model gives NaN for every row; check what it gets"
    rows = next(job.inputs.read([(0, 1)], ChunkLimits(1)))
    if rows.is_typed:
        is_bad = not finite_rows(job.model.fields, rows)[0]
        places = np.flatnonzero(np.hstack(list(map(_refused, job.model.fields, rows.values))))
    else:
        places = np.flatnonzero(~np.isfinite(rows.array))
        is_bad = bool(places.size)
    if not is_bad and job.config.jacobian:
        return (
            "on the first row, a score or a derivative is not finite, as a root's is at 0; "
            "leave --jacobian out to see which, and clamp what a root or a logarithm gets"
        )
    if not is_bad:
        return (
            "on the first row, the model computes NaN or an infinity; check the columns' order "
            "and units, and that any logarithm or root gets positive values"
        )
    names, where = job.inputs.features, ""
    if places.size:
        is_named = len(names) == job.model.inputs
        where = f" in column {names[places[0]]!r}" if is_named else f" at place {places[0]:,}"
    return (
        f"the first row has a missing or infinite value{where}, which the model does not take; "
        "fill such values in, or export the model with an imputer"
    )


def _refused(field: Field, values: NDArray[Any]) -> Mask:
    """Only floats still show which of them were missing."""
    is_bad = ~np.isfinite(values[0]) if field.dtype.kind == "f" else np.zeros(field.size, bool)
    is_bad[list(field.placeholders)] = False
    return is_bad
