"""Faults: smaller sizes and shorter waits."""

import math

from tests.support.faults.patching import replace_attribute


def move_no_rows():
    from mpiinfer.job import handover

    replace_attribute(handover, "LEAST_SECONDS", math.inf)


def small_pieces():
    """Chunks of 20 rows, each a piece of its own, and CSV in blocks of a few rows. No row moves."""
    from mpiinfer.backends.base import Backend
    from mpiinfer.backends.onnxruntime.backend import RuntimeBackend
    from mpiinfer.job import score
    from mpiinfer.readers.csv import rows

    replace_attribute(Backend, "chunk_rows", lambda *_: 20)
    replace_attribute(RuntimeBackend, "chunk_rows", lambda *_: 20)
    replace_attribute(score, "_MAX_READERS", 1)
    replace_attribute(score, "BATCH_BYTES", 1)
    move_no_rows()
    replace_attribute(rows, "BLOCK_BYTES", 2000)


def small_netcdf_chunks():
    """Of two latitudes, so that the last of each level sticks out past the grid."""
    from mpiinfer.results import netcdf

    small_pieces()
    replace_attribute(netcdf, "CHUNK_BYTES", 50)


def small_messages(size):
    from mpiinfer.job import benchmark, sink

    replace_attribute(sink, "MESSAGE_BYTES", size)
    replace_attribute(benchmark, "MESSAGE_BYTES", size)


def retry_gpus_quickly():
    from mpiinfer.job import assign_gpus

    replace_attribute(assign_gpus, "RETRY_SECONDS", 0.1)


def wait_for_no_lock():
    from mpiinfer.resume import output

    replace_attribute(output, "LOCK_TIMEOUT_SECONDS", 0)
