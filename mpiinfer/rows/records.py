"""Results whose outputs keep their own types: as scores, and compared to within rounding."""

import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.model.fields import Output
from mpiinfer.rows.arrays import IS_ANSWERED, Results

_ROUNDING, _HALF_ROUNDING = 1e-4, 1e-2  # of an output's largest value
_STORED_FLOATS = 2048  # of an output
_PRIME = 2_654_435_761


def as_scores(records: Results, outputs: tuple[Output, ...], dtype: np.dtype[Any]) -> Results:
    """Numbers side by side, with NaN throughout a row that has no answer."""
    parts = [records[str(place)].reshape(len(records), -1) for place in range(len(outputs))]
    for part, output in zip(parts, outputs, strict=True):
        if part.dtype.kind in "iu" and max(int(part.max()), -int(part.min())) > 2**53:
            raise InputError(
                f"the model's output {output.name[:60]!r} holds whole numbers that floats would "
                "round; write .parquet or .csv"
            )
    scores = np.concatenate(parts, axis=1, dtype=dtype, casting="unsafe")
    scores[~records[IS_ANSWERED]] = np.nan
    return scores


class _Summary(NamedTuple):
    """Of one output."""

    digest: int  # of everything but the finite floats
    floats: Any
    tolerance: float


def are_near(results: Results, others: Results) -> bool:
    """For records, scores or labels."""
    return _agree(_summaries(results), _summaries(others))


def stored_form(records: Results) -> str:
    """A bounded sample, as JSON. Resume state and timing records hold it."""
    return json.dumps(
        [
            (digest, _sample(floats).tolist(), tolerance)
            for digest, floats, tolerance in _summaries(records)
        ]
    )


def _sample(floats: NDArray[Any]) -> NDArray[Any]:
    """A prime stride reaches every place in a vector, whatever its length."""
    return floats[np.arange(min(len(floats), _STORED_FLOATS)) * _PRIME % max(1, len(floats))]


def are_stored_forms_near(one: str, other: str) -> bool:
    return _agree(*([_Summary(*each) for each in json.loads(text)] for text in (one, other)))


def _agree(ours: list[_Summary], theirs: list[_Summary]) -> bool:
    return len(ours) == len(theirs) and all(
        (a.digest, len(a.floats)) == (b.digest, len(b.floats))
        and np.allclose(a.floats, b.floats, 0, a.tolerance * np.abs(a.floats).max(initial=0))
        for a, b in zip(ours, theirs, strict=True)
    )


def _summaries(results: Results) -> list[_Summary]:
    if not results.dtype.names:
        return [_summary(results)]
    answered = results[results[IS_ANSWERED]]
    return [
        *(_summary(answered[name]) for name in results.dtype.names),
        _summary(results[IS_ANSWERED]),
    ]


def _summary(values: NDArray[Any]) -> _Summary:
    digest, floats = 0, [np.empty(0)]
    for leaf in _leaves(values):
        if leaf.dtype.kind == "f":
            is_finite = np.isfinite(leaf)
            floats.append(leaf[is_finite])
            leaf = np.where(is_finite, 0, np.nan_to_num(leaf, nan=1, posinf=2, neginf=3))
        digest = zlib.crc32(leaf.tobytes(), digest)
    tolerance = _HALF_ROUNDING if values.dtype == np.float16 else _ROUNDING
    return _Summary(digest, np.concatenate(floats), tolerance)


def _leaves(value: Any) -> Iterator[NDArray[Any]]:
    if isinstance(value, np.ndarray | np.number | float) and np.asarray(value).dtype.kind != "O":
        yield np.ravel(value)
    elif isinstance(value, np.ndarray | list | tuple | dict):
        yield np.array([len(value)])
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield np.array([repr(value)])
