"""Check a device's answers against the float64 reference before it is trusted."""

import zlib
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mpiinfer.backends.base import NetworkBackend
from mpiinfer.backends.checksum import expected_checksum
from mpiinfer.config import IN_FP16, ON_TENSOR_CORES
from mpiinfer.errors import DeviceError, Refusal
from mpiinfer.importers.exported import Probe
from mpiinfer.model.activations import ACTIVATIONS, Array
from mpiinfer.model.network import (
    Floats,
    Network,
    deciding_buffer,
    float_type,
    in_fp32,
    reference_buffers,
)
from mpiinfer.model.steps import Dense, Normalise, Scale, Softmax
from mpiinfer.rows.arrays import LABELS, Results, ResultSpec
from mpiinfer.rows.block import Rows
from mpiinfer.support.timing import Stopwatch

_SIGNIFICANT_BITS = {"fp16": 11, "bf16": 8}
# Softmax hides errors when it saturates, and ReLU when it is off, so no one scale will do.
_SCALES = (0.01, 1.0, 100.0)
_PAST_FP16 = 1e6
_ROWS_PER_SCALE = 15
_MAX_VALUES = 2**24
_ALL_ROUNDING = 0.1  # of a row's largest score
_TRIALS = 16  # ways to round the reference
_PROBES_PER_SCALE = 2
_KINK_MARGIN = 1000  # times a step's rounding


class _Rounding(NamedTuple):
    """What to allow a kernel that holds its values in one type."""

    tolerance: float  # of the largest value
    step_error: float  # relative, of one step
    near_overflow: float  # and its inverse is near underflow
    flushed: float  # the kernels may take anything smaller as 0


# By the network's precision. fp32's holds for fp16x3 too.
_ROUNDINGS = {
    "fp64": _Rounding(1e-13, 2e-16, 1e300, 4e-308),
    "fp32": _Rounding(2e-5, 5e-8, 1e33, 2e-38),
}


class _Expected(NamedTuple):
    """What a correct kernel may give for some test rows."""

    is_telling: Array  # by row: whether its type can compute it; the other fields hold those rows
    scores: Array  # in float64
    allowed_errors: Array
    may_win: Array  # by class


def ensure_checked(backend: NetworkBackend, clock: Stopwatch) -> NetworkBackend:
    """Return the backend once it has passed the check."""
    with clock.phase("warmup"):
        backend.startup_digest = startup_check(backend)
    return backend


def startup_check(backend: NetworkBackend) -> int:
    """Return a digest of its answers, for other devices to match. Wrong ones raise an error."""
    network = backend.network
    groups = _test_rows(network, backend.precision)
    invalid = np.zeros((1, network.inputs))
    invalid[0, -1] = np.nan
    buffers = reference_buffers(network, invalid)
    if not all(np.isnan(buffers[each]).any() for each in (-1, deciding_buffer(network))):
        invalid[:] = np.nan  # the model does not read that column
    rows = np.concatenate([*groups.values(), invalid], dtype=backend.dtype)
    resident = backend.upload(Rows.of(rows))
    scores, labels = (
        _answers(backend, resident, len(rows), wanted) for wanted in (backend.scores, LABELS)
    )
    if labels[-1] != -1 or not np.isnan(scores[-1]).all():
        raise _mismatch(backend, "a row that holds NaN got an answer")
    streamed = np.empty_like(scores)
    backend.predict(Rows.of(rows), backend.scores, streamed)
    if streamed.tobytes() != scores.tobytes():
        raise _mismatch(backend, "rows from the host gave other results than held ones")
    if not backend.gpu:  # the CPU kernel has a path of its own for a few rows
        backend.predict(Rows.of(rows[_ROWS_PER_SCALE:][:1]), backend.scores, streamed[:1])
        if streamed[0].tobytes() != scores[_ROWS_PER_SCALE].tobytes():
            raise _mismatch(backend, "a row gave another result alone than in a batch")
    for index, name in enumerate(groups):
        group = slice(index * _ROWS_PER_SCALE, (index + 1) * _ROWS_PER_SCALE)
        answers = rows[group], scores[group], labels[group]
        # One rounded reference may be exact by luck, so look at more before blaming the device.
        if not any(_agrees(backend, *answers, trials) for trials in (1, _TRIALS)):
            raise _mismatch(backend, f"rows of {name} differ from the float64 reference")
    answered = len(rows) - backend.scores.count_missing(scores)
    is_short = backend.precision in ON_TENSOR_CORES
    if (
        is_short
        and backend.run_resident(resident, 0, len(rows), backend.scores, None).redone == answered
    ):
        raise _mismatch(backend, f"no test row stayed within the range of {backend.precision}")
    return zlib.crc32(scores.data)


def choose_probes(network: Network) -> list[Probe]:
    """A few of this check's rows, with what it would allow, for the C library to check itself."""
    probes = []
    groups = _test_rows(network, "fp16")  # that precision gets the most kinds of row
    del groups[f"scale {_PAST_FP16:g}"]  # these test only its overflow
    # In the order of the file. fp64's comes last, and only for a network that is held in it.
    held: dict[str, Network | None] = {"fp32": None, "bf16": None, network.precision: network}
    with suppress(Refusal):
        held |= dict.fromkeys(["fp32"] if network.jacobian else ["fp32", "bf16"], in_fp32(network))
    for group in groups.values():
        rows = group.astype(np.float32)
        found = {
            name: _expected(each, rows, name, _TRIALS) if each else None
            for name, each in held.items()
        }
        own = found[network.precision]
        assert own
        for place, index in enumerate(np.flatnonzero(own.is_telling)[:_PROBES_PER_SCALE]):
            allowances = (_allowance(each, index, own.scores[place]) for each in found.values())
            probes.append(Probe(rows[index], own.scores[place], *zip(*allowances, strict=True)))
    return probes


def _allowance(expected: _Expected | None, index: int, scores: Array) -> tuple[Array, int]:
    """How far one row's answers may be from `scores`, and its label if only one may win."""
    if not expected or not expected.is_telling[index]:
        return np.full(len(scores), np.inf), -1
    place = np.count_nonzero(expected.is_telling[:index])
    winners = np.flatnonzero(expected.may_win[place])
    errors = expected.allowed_errors[place] + np.abs(expected.scores[place] - scores)
    return errors, int(winners[0]) if len(winners) == 1 else -1


def _test_rows(network: Network, precision: str) -> dict[str, Array]:
    rng, shape = np.random.default_rng(0), (_ROWS_PER_SCALE, network.inputs)
    scales = (*_SCALES, _PAST_FP16) if precision in IN_FP16 else _SCALES
    groups = {f"scale {scale:g}": rng.normal(0, scale, shape) for scale in scales}
    if precision != "fp32":  # some row must get past any root or logarithm
        groups["positive values"] = rng.uniform(0.1, 1, shape)
    if precision in (*IN_FP16, "fp64"):
        groups["the model's own scale"] = _fitted(network, rng.normal(0, 1, shape))
    return groups


def _fitted(network: Network, rows: Array) -> Array:
    """Undo the scaling that a network starts with, and any that lies in its first weights."""
    first = network.steps[0]
    scaling = first if isinstance(first, Scale) else None
    layer = network.steps[1] if scaling and len(network.steps) > 1 else first
    if isinstance(layer, Dense) and layer.source == (scaling is not None):
        sizes = np.abs(layer.weight).max(axis=0) * network.inputs**0.5
        rows = rows / np.where(sizes, sizes, 1)
    if scaling:
        rows = (rows - scaling.shift) / np.where(scaling.factor, scaling.factor, 1) + scaling.centre
    return np.asarray(rows.clip(-1e30, 1e30))


def _answers(
    backend: NetworkBackend, resident: object, row_count: int, wanted: ResultSpec
) -> Results:
    # The whole device twice, so that every lane and block takes part, and then a partial tile.
    count = min(2 * backend.full_load + row_count, _MAX_VALUES // backend.network.outputs)
    results = wanted.empty(count)
    checksum = backend.run_resident(resident, 0, count, wanted, results).checksum
    distinct = results[:row_count]
    if results.tobytes() != np.resize(distinct, results.shape).tobytes():
        raise _mismatch(backend, "one row gave different results at different positions")
    if checksum != expected_checksum(distinct, count):
        raise _mismatch(backend, "its checksum does not match its results")
    return distinct


def _agrees(
    backend: NetworkBackend, rows: Floats, scores: Results, labels: Results, trials: int
) -> bool:
    """Whether the answers are as near to the reference as the backend's rounding allows."""
    expected = _expected(backend.network, rows, backend.precision, trials)
    chosen = labels[expected.is_telling, None] == np.arange(expected.may_win.shape[1])
    is_near = np.abs(scores[expected.is_telling] - expected.scores) <= expected.allowed_errors
    return bool(is_near.all() and (expected.may_win & chosen).any(axis=1).all())


def _expected(network: Network, rows: Floats, precision: str, trials: int) -> _Expected:
    exact = reference_buffers(network, rows)
    roughs = [_rough_buffers(network, rows, trial) for trial in range(trials)]
    limits = _ROUNDINGS[network.precision]
    rounded, tolerance = exact, limits.tolerance
    if bits := _SIGNIFICANT_BITS.get(precision):
        rounded, tolerance = _rounded_buffers(network, rows, bits), 2.0**-bits
    # A row that is beyond its type in this model, or outside its domain, proves nothing.
    telling = np.all([_within_range(network, each) for each in (exact, rounded, *roughs)], axis=0)
    with np.errstate(invalid="ignore"):  # nor does one whose answer is all rounding, as 0 / 0 is
        for rough in roughs[1:]:
            error = np.abs(rough[-1] - exact[-1]).max(axis=1)
            telling &= error <= _ALL_ROUNDING * np.abs(exact[-1]).max(axis=1)
    if network.jacobian:  # nor one so near a kink that rounding may pick the slope
        telling &= _is_clear_of_kinks(network, rows, exact)
    deciding = deciding_buffer(network)
    expected, values = exact[-1][telling], exact[deciding][telling]
    if not telling.any():
        return _Expected(telling, expected, expected, values.astype(bool))

    def slack(buffer: int) -> float:
        # An ill-conditioned model is not the device's fault: allow for NumPy's own error.
        values = exact[buffer][telling]
        noise = max(np.abs(rough[buffer][telling] - values).max() for rough in roughs)
        rounding = np.abs(rounded[buffer][telling] - values).max()
        allowed = tolerance * np.abs(values).max()
        return float(allowed + 32 * noise + 4 * rounding + 1 / limits.near_overflow)

    last = network.steps[-1]
    allowed: float | Array = slack(-1)
    if isinstance(last, Softmax):  # its error follows from that of its inputs
        spread = 2 * slack(last.source)
        if last.is_log:
            allowed += spread
        else:
            floor = limits.tolerance * expected.max()
            allowed = expected * np.expm1(spread) + floor if spread < 2 else 1
    may_win = values >= values.max(axis=1, keepdims=True) - 2 * slack(deciding)
    return _Expected(telling, expected, np.broadcast_to(allowed, expected.shape), may_win)


def _is_clear_of_kinks(network: Network, rows: Floats, exact: list[Array]) -> Array:
    """By row: whether every slope stays on its side, if the row moves a little either way."""
    steps = enumerate(network.steps, 1)
    sides = [buffer for buffer, step in steps if getattr(step, "activation", "") == "positive"]
    size = _KINK_MARGIN * _ROUNDINGS[network.precision].step_error
    move = size * np.random.default_rng(0).normal(size=rows.shape) * np.maximum(np.abs(rows), 1)
    is_clear = np.ones(len(rows), bool)
    for moved in (rows + move, rows - move) if sides else ():
        buffers = reference_buffers(network, moved)
        for buffer in sides:
            is_clear &= (buffers[buffer] == exact[buffer]).all(axis=1)
    return is_clear


def _within_range(network: Network, buffers: list[Array]) -> Array:
    """By row: whether every value stays well inside its type, and LayerNorm's variance too."""
    limit = _ROUNDINGS[network.precision].near_overflow
    is_within = np.max([np.abs(buffer).max(axis=1) for buffer in buffers], axis=0) < limit
    with np.errstate(all="ignore"):
        for step in network.steps:
            if isinstance(step, Normalise):
                variance = buffers[step.source].var(axis=1, dtype=float) + step.epsilon
                is_within &= (variance > 1 / limit) & (variance < limit)
    return np.asarray(is_within)


def _rough_buffers(network: Network, rows: Floats, trial: int) -> list[Array]:
    """The buffers in their own type, with each curve a little off; after trial 0, every step."""
    rng, limits = np.random.default_rng(trial), _ROUNDINGS[network.precision]

    def nudged(values: Array) -> Array:
        return np.asarray(values + values * rng.normal(0, limits.step_error, values.shape))

    buffers = [rows.astype(float_type(network.precision))]
    with np.errstate(all="ignore"):
        for step in network.steps:
            operands = {source: buffers[source] for source in step.sources}
            if network.precision == "fp64":  # or it would round just as the reference does
                operands = {source: nudged(values) for source, values in operands.items()}
                step = replace(step, bias=nudged(step.bias)) if isinstance(step, Dense) else step
            values = step.evaluate(operands)
            curve = ACTIVATIONS.get(getattr(step, "activation", ""))
            kind, size = (curve.error, curve.error_size) if curve else (None, 0)
            if trial or kind:
                error = max(size, limits.step_error) * rng.standard_normal(values.shape, np.float32)
                values = values + error * np.maximum(np.abs(values), kind == "absolute")
            buffers.append(values * (np.abs(values) > limits.flushed))
    return buffers


def _rounded_buffers(network: Network, rows: Floats, bits: int) -> list[Array]:
    """The buffers in float64, with dense steps' operands rounded and tanh as on tensor cores."""

    def shortened(values: Array) -> Array:
        fractions, exponents = np.frexp(values)
        return np.asarray(np.ldexp(np.rint(fractions * 2**bits), exponents - bits))

    rng = np.random.default_rng(0)
    buffers = [rows.astype(float)]
    with np.errstate(all="ignore"):
        for step in network.steps:
            if isinstance(step, Dense):
                operands = {step.source: shortened(buffers[step.source])}
                values = replace(step, weight=shortened(step.weight)).evaluate(operands)
            else:
                values = step.evaluate(buffers)
            if getattr(step, "activation", None) == "tanh":
                values = values * rng.normal(1, 2.0**-11, values.shape)
            buffers.append(values)
    return buffers


def _mismatch(backend: NetworkBackend, what: str) -> DeviceError:
    return DeviceError(f"{backend.device} failed the start-up check ({backend.kernel}): {what}")
