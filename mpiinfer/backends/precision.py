"""How far a narrower precision's answers are from the model's own, on some of the user's rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.backends import open_backend
from mpiinfer.backends.base import Backend
from mpiinfer.config import Emit
from mpiinfer.devices.assignment import Binding
from mpiinfer.rows.arrays import LABELS, Results, ResultSpec
from mpiinfer.rows.block import Rows
from mpiinfer.support.formatting import counted, percent
from mpiinfer.support.timing import Stopwatch

SAMPLE_ROWS = 4096
_MANY_ANSWERS, _LARGE_DIFFERENCE = 0.01, 0.05


@dataclass(frozen=True)
class PrecisionLoss:
    """Timing records store these fields by name."""

    rows: int  # that got an answer in either precision
    changed_answers: int  # another label, or an answer in only one of the two
    largest_difference: float  # between scores
    relative_difference: float  # over that score, or over its column's usual size if that is more
    worst_column: int  # where the relative difference is

    def is_large(self, emit: Emit) -> bool:
        has_moved = emit == "scores" and self.relative_difference > _LARGE_DIFFERENCE
        return has_moved or self.changed_answers > _MANY_ANSWERS * self.rows

    def describe(self, precision: str, emit: Emit, own: str = "fp32") -> str:
        text = f"on {self.rows:,} of your rows, {precision} "
        if emit == "labels":
            text += f"changed {counted(self.changed_answers, 'label')}, and "
        text += f"moved scores by at most {percent(self.relative_difference)} of their size"
        if emit == "scores" and self.is_large(emit):
            text += f" (in output {self.worst_column}, counting from 0)"
        if emit == "scores" and self.changed_answers:
            text += f"; {counted(self.changed_answers, 'row')} got an answer in only one of the two"
        if self.is_large(emit):
            closer = "fp16 or fp32" if (precision, own) == ("bf16", "fp32") else own
            text += f". Warning: that is far from {own}; use {closer} if it matters"
        return text


def can_lose(backend: Backend) -> bool:
    """Whether it is narrower than the model, and the model's own answers can be had."""
    model = backend.model
    is_narrower = backend.precision not in ("fp64", model.own_precision)
    return is_narrower and not model.why_not_fp64


def measure_loss(backend: Backend, rows: Rows, wanted: ResultSpec) -> PrecisionLoss | None:
    """Compare with the CPU, which needs no compiling. None if no sampled row is valid."""
    chosen = np.random.default_rng(0).choice(len(rows), min(len(rows), SAMPLE_ROWS), replace=False)
    sample, model = rows[np.sort(chosen)].numbered_from(0), backend.model
    reference = open_backend(
        model.held_for(None), Binding(), "cpu", model.own_precision, 1, Stopwatch()
    )
    backends = backend, reference
    ours, exact = (_answers(each, sample, each.scores) for each in backends)
    has_ours, has_exact = ~np.isnan(ours[:, 0]), ~np.isnan(exact[:, 0])
    answered, changed = has_ours | has_exact, has_ours != has_exact
    if wanted.is_label:
        our_labels, exact_labels = (_answers(each, sample, LABELS) for each in backends)
        answered, changed = (our_labels >= 0) | (exact_labels >= 0), our_labels != exact_labels
    if not answered.any():
        return None

    ours, exact = (scores[has_ours & has_exact].astype(float) for scores in (ours, exact))
    differences, sizes = np.abs(ours - exact), np.maximum(np.abs(ours), np.abs(exact))
    if model.is_classifier or wanted.is_label:  # an unlikely class is measured by the likeliest
        sizes = sizes.max(axis=1, keepdims=True)
    ratios = (differences / np.maximum(sizes, list(map(_usual_size, sizes.T)))).max(0, initial=0)
    return PrecisionLoss(
        int(answered.sum()),
        int(changed.sum()),
        float(differences.max(initial=0)),
        float(ratios.max()),
        int(ratios.argmax()),
    )


def combine_losses(losses: list[PrecisionLoss]) -> PrecisionLoss:
    """Add up the losses of samples that share no row."""
    worst = max(losses, key=lambda loss: loss.relative_difference)
    return PrecisionLoss(
        sum(loss.rows for loss in losses),
        sum(loss.changed_answers for loss in losses),
        max(loss.largest_difference for loss in losses),
        worst.relative_difference,
        worst.worst_column,
    )


def _usual_size(sizes: NDArray[Any]) -> float:
    """A high quantile. With the largest, one wild row would make every difference look small."""
    return float(np.quantile(sizes[sizes > 0], 0.9, method="lower")) if sizes.any() else 1.0


def _answers(backend: Backend, rows: Rows, wanted: ResultSpec) -> Results:
    results, rejections = wanted.empty(len(rows)), backend.rejections
    backend.predict(rows, wanted, results)
    backend.rejections = rejections  # a sample's rows have other numbers
    return results
