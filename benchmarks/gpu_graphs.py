"""Exported graphs on the GPU, through the Python interface, beside their steps in CuPy."""

import warnings
from functools import partial

import numpy as np

import mpiinfer
from benchmarks.common import at_best_batch_size, require_right_scores
from mpiinfer.model.steps import Dense, Normalise, Scale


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


def graph_contenders(network, rows, batches, xp, synchronize, gelu):
    """Rows on the GPU in, scores on the GPU out. The peer comes last."""
    import cupy

    held, out = cupy.asarray(rows), cupy.empty((len(rows), network.outputs), np.float32)

    def ours(engine):
        engine.scores(held, out=out)
        synchronize()

    def join(parts):
        joined = xp.concatenate(parts)
        synchronize()
        return joined

    contenders = {}
    for precision in ("fp32", "fp16"):
        with warnings.catch_warnings(action="ignore"):
            engine = mpiinfer.Engine(network, "gpu", precision)
        if engine.precision == precision:
            contenders[precision] = partial(ours, engine)
            contenders[precision]()
            require_right_scores("mpiinfer", network, rows, out[:500].get(), precision)
    steps = step_by_step(network, xp, gelu)
    name, contenders["CuPy"] = at_best_batch_size("CuPy", steps, xp.asarray(rows), batches, join)
    require_right_scores(name, network, rows, contenders["CuPy"]())
    return contenders
