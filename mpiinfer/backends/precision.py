"""How far a 16-bit backend's answers are from fp32, on a sample of the user's rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.arrays import Results, empty_results
from mpiinfer.backends.base import Backend
from mpiinfer.backends.cpu import CpuBackend
from mpiinfer.config import Emit
from mpiinfer.formatting import counted, percent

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

    def describe(self, precision: str, emit: Emit) -> str:
        text = f"on {self.rows:,} of your rows, {precision} "
        if emit == "labels":
            text += f"changed {counted(self.changed_answers, 'label')}, and "
        text += f"moved scores by at most {percent(self.relative_difference)} of their size"
        if emit == "scores" and self.is_large(emit):
            text += f" (in output {self.worst_column}, counting from 0)"
        if emit == "scores" and self.changed_answers:
            text += f"; {counted(self.changed_answers, 'row')} got an answer in only one of the two"
        if self.is_large(emit):
            closer = "fp16 or fp32" if precision == "bf16" else "fp32"
            text += f". Warning: that is far from fp32; use {closer} if it matters"
        return text


def measure_loss(backend: Backend, rows: NDArray[Any], emit: Emit) -> PrecisionLoss | None:
    """Compare with the CPU kernel, which needs no compiling. None if no sampled row is valid."""
    chosen = np.random.default_rng(0).choice(len(rows), min(len(rows), SAMPLE_ROWS), replace=False)
    sample, network = rows[np.sort(chosen)], backend.network
    backends = backend, CpuBackend(network, threads=1)
    ours, exact = (_answers(each, sample, "scores") for each in backends)
    has_ours, has_exact = ~np.isnan(ours[:, 0]), ~np.isnan(exact[:, 0])
    answered, changed = has_ours | has_exact, has_ours != has_exact
    if emit == "labels":
        our_labels, exact_labels = (_answers(each, sample, "labels") for each in backends)
        answered, changed = (our_labels >= 0) | (exact_labels >= 0), our_labels != exact_labels
    if not answered.any():
        return None

    ours, exact = (scores[has_ours & has_exact].astype(float) for scores in (ours, exact))
    differences, sizes = np.abs(ours - exact), np.maximum(np.abs(ours), np.abs(exact))
    if network.class_buffer or emit == "labels":  # an unlikely class is measured by the likeliest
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


def _answers(backend: Backend, rows: NDArray[Any], emit: Emit) -> Results:
    results = empty_results(backend.network, len(rows), emit)
    backend.predict(rows, emit, results)
    return results
