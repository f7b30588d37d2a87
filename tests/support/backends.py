"""Run a network on one kernel, with none of the job around it."""

from mpiinfer.devices.cards import survey
from mpiinfer.engines.backend import empty_results
from mpiinfer.engines.checksum import expected_checksum


def cuda_backend(network, precision="fp32", shape=None):
    from mpiinfer.engines.cuda.backend import CudaBackend

    return CudaBackend(network, survey().cards[0], precision, shape)


def compute(backend, rows, emit):
    results = empty_results(backend.network, len(rows), emit)
    done = backend.run(backend.hold(rows), 0, len(rows), emit, results)
    assert done.checksum == expected_checksum(results, len(rows)), "the checksum is off"
    return results
