"""The fused CUDA kernel beside layer-by-layer CuPy, on rows that are already on the card."""

from functools import partial

import numpy as np

from mpiinfer.devices.cards import survey
from mpiinfer.engines.placement import place
from mpiinfer.stopwatch import Stopwatch
from tests.benchmarks.common import (
    at_best_batch_size,
    cases,
    interleaved_seconds,
    layer_by_layer,
    print_rates,
    require_right_labels,
)

ROWS = 2**21  # 1.9 GB, far more than any L2 cache
ROUNDS = 15
BATCHES = (2**14, 2**16, 2**18, 2**20)


def compare(title, network, rows, xp, synchronize, rounds=ROUNDS):
    """Both sides are timed by the host's clock, from the first launch until the card is idle."""
    backend = place(network, "gpu", 1, 0, Stopwatch()).backend
    held, few = backend.hold(rows), backend.hold(rows[:52])
    labels = np.empty(len(rows), np.int32)
    backend.run(held, 0, len(rows), "labels", labels)
    require_right_labels("mpiinfer", network, rows, labels)
    contenders = {
        f"mpiinfer, {backend.kernel}": partial(backend.run, held, 0, len(rows), "labels", None),
        "mpiinfer, going round 52 rows": partial(backend.run, few, 0, len(rows), "labels", None),
    }

    def join(batches):
        joined = xp.concatenate(batches)
        synchronize()
        return joined

    peer, contenders[peer] = at_best_batch_size(
        "CuPy", layer_by_layer(network, xp), xp.asarray(rows), BATCHES, join
    )
    require_right_labels(peer, network, rows, contenders[peer]())
    print_rates(title, len(rows), interleaved_seconds(contenders, rounds), peer)


def main():
    found = survey()
    if found.problem:
        raise SystemExit(f"this benchmark needs a GPU: {found.problem}")
    import cupy

    print(f"{found.cards[0]}, fp32, {ROWS:,} rows, medians of {ROUNDS} interleaved rounds")
    print(", ".join(f"{name} {version}" for name, version in found.versions.items()))
    for case in cases(ROWS):
        compare(*case, cupy, lambda: cupy.cuda.get_current_stream().synchronize())


if __name__ == "__main__":
    main()
