"""Run a network on one kernel, with none of the job around it."""

import ml_dtypes
import numpy as np

from mpiinfer.backends.checksum import expected_checksum
from mpiinfer.devices.discovery import discover_gpus
from mpiinfer.model.network import deciding_buffer, reference_buffers
from mpiinfer.rows.arrays import result_spec
from mpiinfer.rows.block import Rows
from tests.support.graphs import assert_close

TYPES = {"fp64": np.float64, "fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
TYPES["fp16x3"] = np.float32  # what a peer needs to be as exact


def cuda_backend(network, precision=None, shape=None):
    from mpiinfer.backends.cuda.backend import CudaBackend

    network = network.held_for(precision or network.precision)
    return CudaBackend(network, discover_gpus().gpus[0], precision, shape)


def compute(backend, rows, emit):
    wanted = result_spec(backend.network, emit)
    results = wanted.empty(len(rows))
    done = backend.run_resident(backend.upload(Rows.of(rows)), 0, len(rows), wanted, results)
    assert done.checksum == expected_checksum(results, len(rows)), "the checksum is off"
    return results


def scores_of(backend, rows):
    """From rows on the host, in any type and order."""
    scores = backend.scores.empty(len(rows))
    backend.predict(Rows.of(rows), backend.scores, scores)
    return scores


def redone(backend, rows):
    """How many of the rows a 16-bit kernel leaves to fp32."""
    return backend.run_resident(
        backend.upload(Rows.of(rows)), 0, len(rows), backend.scores, None
    ).redone


def assert_near_float64(backend, rows):
    """For a 16-bit kernel, which must not get there by redoing the rows in fp32."""
    tolerance = {"fp16": 4e-3, "bf16": 3e-2, "fp16x3": 2e-5}[backend.precision]
    exact = reference_buffers(backend.network, rows)
    assert_close(compute(backend, rows, "scores"), exact[-1], tolerance)
    deciding, labels = exact[deciding_buffer(backend.network)], compute(backend, rows, "labels")
    lead = deciding.max(axis=1) - deciding[np.arange(len(rows)), labels]
    assert labels.min() >= 0
    assert lead.max() <= tolerance * np.abs(deciding).max(), "labels are off"
    assert redone(backend, rows) == 0, "rows were redone"


def spoil_rows_and_check(backend, rows):
    """Three of 40 rows get a NaN or an infinity. They alone must lose their answers."""
    clean = {emit: compute(backend, rows, emit) for emit in ("labels", "scores")}
    bad = [0, 17, 39]
    rows[bad, [0, 3, -1]] = np.nan, np.inf, -np.inf
    clean["labels"][bad], clean["scores"][bad] = -1, np.nan
    for emit, expected in clean.items():
        np.testing.assert_array_equal(compute(backend, rows, emit), expected)


def pinned_copy(array):
    import cupyx

    copy = cupyx.empty_pinned(array.shape, array.dtype)
    copy[...] = array
    return copy
