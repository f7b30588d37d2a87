"""Check a device's answers against the float64 reference before it is trusted."""

import numpy as np

from mpiinfer.engines.backend import Backend, Emit, Results, empty_results
from mpiinfer.engines.checksum import expected_checksum
from mpiinfer.errors import DeviceError
from mpiinfer.network import Floats, Network, ends_in_softmax, reference_buffers

TOLERANCE = 2e-5
# Softmax hides errors when it saturates, and ReLU when it is off, so no one scale will do.
_SCALES = (0.01, 1.0, 100.0)
_ROWS_A_SCALE = 15
_MAX_VALUES = 2**24
_NEAR_OVERFLOW, _NEAR_UNDERFLOW = 1e33, 1e-33


def probe(backend: Backend) -> None:
    """Raises `DeviceError` on any mismatch."""
    network = backend.network
    rows = _probe_rows(network.inputs)
    held = backend.hold(rows)
    scores, labels = (_answers(backend, held, len(rows), emit) for emit in ("scores", "labels"))
    if labels[-1] != -1 or not np.isnan(scores[-1]).all():
        raise _mismatch(backend, "a row that holds NaN got an answer")
    for index, scale in enumerate(_SCALES):
        group = slice(index * _ROWS_A_SCALE, (index + 1) * _ROWS_A_SCALE)
        if not _agrees(network, rows[group], scores[group], labels[group]):
            raise _mismatch(backend, f"rows of scale {scale:g} differ from the float64 reference")


def _probe_rows(width: int) -> Floats:
    """A group of rows at each scale, then one row that holds NaN."""
    rng = np.random.default_rng(0)
    groups = [rng.normal(0, scale, (_ROWS_A_SCALE, width)) for scale in _SCALES]
    invalid = np.zeros((1, width))
    invalid[0, -1] = np.nan
    return np.concatenate([*groups, invalid], dtype=np.float32)


def _answers(backend: Backend, held: object, row_count: int, emit: Emit) -> Results:
    # The whole device twice, so that every lane and block takes part, and then a partial tile.
    count = min(2 * backend.full_load + row_count, _MAX_VALUES // backend.network.outputs)
    results = empty_results(backend.network, count, emit)
    checksum = backend.run(held, 0, count, emit, results).checksum
    distinct = results[:row_count]
    if results.tobytes() != np.resize(distinct, results.shape).tobytes():
        raise _mismatch(backend, "one row gave different results at different positions")
    if checksum != expected_checksum(distinct, count):
        raise _mismatch(backend, "its checksum does not match its results")
    return distinct


def _agrees(network: Network, rows: Floats, scores: Results, labels: Results) -> bool:
    """Whether the answers are as near to float64 as fp32 rounding allows."""
    exact = reference_buffers(network, rows)
    if not all(np.abs(buffer).max() < _NEAR_OVERFLOW for buffer in exact):
        return True  # rows of this scale are beyond fp32 in this model, and prove nothing
    has_softmax = ends_in_softmax(network)
    logits, expected = exact[-1 - has_softmax], exact[-1]
    # An ill-conditioned model is not the device's fault: allow for NumPy's own fp32 error.
    noise = np.abs(reference_buffers(network, rows, np.float32)[-1 - has_softmax] - logits).max()
    slack = TOLERANCE * np.abs(logits).max() + 32 * noise + _NEAR_UNDERFLOW
    allowed = slack
    if has_softmax:
        allowed = expected * np.expm1(2 * slack) + TOLERANCE * expected.max() if slack < 1 else 1
    may_win = logits >= logits.max(axis=1, keepdims=True) - 2 * slack
    chosen = labels[:, None] == np.arange(network.outputs)
    return bool((np.abs(scores - expected) <= allowed).all() and (may_win & chosen).any(1).all())


def _mismatch(backend: Backend, what: str) -> DeviceError:
    return DeviceError(f"{backend.device} failed the start-up check ({backend.kernel}): {what}")
