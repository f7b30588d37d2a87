"""The fused CUDA kernel beside layer-by-layer CuPy, on rows that are already on the card."""

from functools import partial

import numpy as np

import mpiinfer
from mpiinfer.devices.cards import survey
from mpiinfer.engines.placement import place
from mpiinfer.steps import Dense, Normalise, Scale
from mpiinfer.stopwatch import Stopwatch
from tests.benchmarks.common import (
    at_best_batch_size,
    cases,
    exported_graphs,
    interleaved_seconds,
    layer_by_layer,
    print_rates,
    require_right_labels,
    require_right_scores,
)

ROWS = 2**21  # of the contest's rows 1.9 GB, far more than any L2 cache
ROUNDS = 15
BATCHES = (2**14, 2**16, 2**18, 2**20)


def joiner(xp, synchronize):
    def join(batches):
        joined = xp.concatenate(batches)
        synchronize()
        return joined

    return join


def step_by_step(network, xp, gelu):
    """The steps that the benchmark's graphs have, each as a few array operations."""
    functions = {
        None: lambda x: x,
        "relu": lambda x: xp.maximum(x, 0, out=x),
        "tanh": lambda x: xp.tanh(x, out=x),
        "gelu": gelu,
    }

    def operation(step):
        if isinstance(step, Dense):
            weight, bias = xp.asarray(step.weight.T.copy()), xp.asarray(step.bias)
            return lambda x: functions[step.activation](xp.add(y := x @ weight, bias, out=y))
        if isinstance(step, Scale):
            centre, factor, shift = map(xp.asarray, (step.centre, step.factor, step.shift))
            return lambda x: (x - centre) * factor + shift
        if isinstance(step, Normalise):  # CuPy's own sums along short rows are slower
            mean = xp.full((step.outputs, 1), 1 / step.outputs, np.float32)
            return lambda x: (gaps := x - x @ mean) / xp.sqrt(gaps * gaps @ mean + step.epsilon)
        return getattr(xp, step.operation)

    operations = [(operation(step), step.sources) for step in network.steps]

    def scores(rows):
        buffers = [rows]
        for run, sources in operations:
            buffers.append(run(*(buffers[source] for source in sources)))
        return buffers[-1]

    return scores


def compare_scores(title, network, rows, xp, synchronize, gelu, rounds=ROUNDS):
    """Through the Python interface: rows on the card in, scores on the card out."""
    import cupy

    engine, held = mpiinfer.Engine(network, "gpu"), cupy.asarray(rows)
    out = cupy.empty((len(rows), network.outputs), np.float32)

    def ours():
        engine.scores(held, out=out)
        synchronize()

    ours()
    require_right_scores("mpiinfer", network, rows, out[:500].get())
    peer, run_peer = at_best_batch_size(
        "CuPy", step_by_step(network, xp, gelu), xp.asarray(rows), BATCHES, joiner(xp, synchronize)
    )
    require_right_scores(peer, network, rows, run_peer())
    contenders = {f"mpiinfer, {engine._placement.backend.kernel}": ours, peer: run_peer}
    print_rates(title, len(rows), interleaved_seconds(contenders, rounds), peer)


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

    peer, contenders[peer] = at_best_batch_size(
        "CuPy", layer_by_layer(network, xp), xp.asarray(rows), BATCHES, joiner(xp, synchronize)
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
    cupy.cuda.Device(found.cards[0].index).use()
    synchronize = cupy.cuda.get_current_stream().synchronize
    for case in cases(ROWS):
        compare(*case, cupy, synchronize)
    gelu = cupy.ElementwiseKernel("T x", "T y", "y = x * normcdff(x)", "gelu")
    for title, graph in exported_graphs():
        rows = np.random.default_rng(1).standard_normal((ROWS, graph.shape[1]), np.float32)
        compare_scores(title, graph.network(), rows, cupy, synchronize, gelu)


if __name__ == "__main__":
    main()
