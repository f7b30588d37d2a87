"""How far a 16-bit backend's answers are from fp32, on a sample of the user's rows."""

from dataclasses import dataclass

import numpy as np

from mpiinfer.engines.backend import Backend, Emit, Results, empty_results
from mpiinfer.engines.cpu import CpuBackend
from mpiinfer.network import Floats

SAMPLE_ROWS = 4096


@dataclass(frozen=True)
class Gap:
    rows: int
    changed_answers: int  # another label; for scores, an answer in only one of the two
    largest_difference: float  # between scores
    relative_difference: float  # over the largest score; for a regression, its own column's


def gap_from_fp32(backend: Backend, rows: Floats, emit: Emit) -> Gap:
    """fp32 comes from the CPU kernel, which needs no compiling."""
    chosen = np.random.default_rng(0).choice(len(rows), min(len(rows), SAMPLE_ROWS), replace=False)
    sample, network = rows[np.sort(chosen)], backend.network
    backends = backend, CpuBackend(network, threads=1)
    ours, exact = (_answers(each, sample, "scores") for each in backends)
    has_ours, has_exact = ~np.isnan(ours[:, 0]), ~np.isnan(exact[:, 0])
    changed = has_ours != has_exact
    if emit == "labels":
        changed = np.not_equal(*(_answers(each, sample, "labels") for each in backends))

    ours, exact = (scores[has_ours & has_exact].astype(float) for scores in (ours, exact))
    differences = np.abs(ours - exact).max(axis=0, initial=0)
    sizes = np.maximum(np.abs(ours), np.abs(exact)).max(axis=0, initial=np.finfo(float).tiny)
    # A class that no sampled row has would make a large ratio out of nothing.
    ratios = differences / (sizes.max() if network.class_buffer or emit == "labels" else sizes)
    return Gap(len(sample), int(changed.sum()), float(differences.max()), float(ratios.max()))


def _answers(backend: Backend, rows: Floats, emit: Emit) -> Results:
    results = empty_results(backend.network, len(rows), emit)
    backend.compute(rows, emit, results)
    return results
