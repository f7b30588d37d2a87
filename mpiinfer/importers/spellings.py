"""Finds activations and LayerNorm where an exporter spelled them out in small steps.

Each exporter has its own spelling, so none is matched by its shape. Instead, the steps that
depend on one buffer alone are run on samples in float64, and compared with the known function.
That is sound because only smooth steps take part: nothing can hide between the samples.
"""

from collections.abc import Callable, Iterator

import numpy as np

from mpiinfer.model.activations import ACTIVATIONS, Array
from mpiinfer.model.steps import Activate, Combine, Normalise, Pick, Reduce, Scale, Step

_WINDOW = 32  # steps after a buffer in which a spelling may lie
_KNOWN = ("gelu", "gelu_tanh", "silu", "softplus", "sigmoid")
_SMOOTH = ("erf", "tanh", "sigmoid", "softplus", "exp", "reciprocal")
_ARITHMETIC = ("add", "subtract", "multiply", "divide")
_SIZES = np.concatenate([np.geomspace(1e-6, 1e38, 60), np.linspace(0, 24, 97)])
_SAMPLES = np.concatenate([_SIZES, -_SIZES])[:, None]
# For activations, and for LayerNorm. In float32, constants such as the root of 2 come rounded.
_FLOAT32_TOLERANCES, _FLOAT64_TOLERANCES = (1e-7, 1e-10), (1e-14, 1e-13)


def find_spelled_out(steps: list[Step], is_float64: bool) -> dict[int, list[Step]]:
    """For a buffer, the shorter chain of steps that can give it."""
    found: dict[int, list[Step]] = {}
    for_curves, for_norms = _FLOAT64_TOLERANCES if is_float64 else _FLOAT32_TOLERANCES
    with np.errstate(all="ignore"):
        known = {name: ACTIVATIONS[name](_SAMPLES, 0, 0) for name in _KNOWN}
        for root in reversed(range(len(steps))):  # so that the longest spelling wins
            found.update(_activations(steps, root, known, for_curves))
            found.update(_layer_norms(steps, root, for_norms))
    return found


def _follow(
    steps: list[Step], root: int, samples: Array, admit: Callable[[Step], Step | None]
) -> Iterator[tuple[int, Array]]:
    buffers = {root: samples}
    for buffer, step in enumerate(steps[root : root + _WINDOW], root + 1):
        if all(source in buffers for source in step.sources) and (admitted := admit(step)):
            buffers[buffer] = admitted.evaluate(buffers)
            yield buffer, buffers[buffer]


def _activations(
    steps: list[Step], root: int, known: dict[str, Array], tolerance: float
) -> Iterator[tuple[int, list[Step]]]:
    thresholds = 0

    def admit(step: Step) -> Step | None:
        """The step as it acts on a single column, if it acts on all alike."""
        nonlocal thresholds
        if isinstance(step, Scale):
            constants = (step.centre, step.factor, step.shift)
            if any((values != values[0]).any() for values in constants):
                return None
            return Scale(step.source, *(values[:1] for values in constants))
        if isinstance(step, Activate):
            thresholds += step.activation == "positive"  # PyTorch's softplus has one
            is_plain = step.activation in (_SMOOTH if thresholds > 1 else (*_SMOOTH, "positive"))
        else:
            is_plain = isinstance(step, Combine) and step.operation in (*_ARITHMETIC, "mask")
        return step if is_plain else None

    for buffer, values in _follow(steps, root, _SAMPLES, admit):
        for name, exact in known.items():
            if _agree(values, exact, tolerance):
                yield buffer, [Activate(root, steps[buffer - 1].outputs, name)]


def _agree(values: Array, exact: Array, tolerance: float) -> bool:
    """Also where the function dies out: a 1e-8 added there may be what keeps a log finite."""
    size = np.abs(exact)
    in_the_tail = 1e-4 * size + 1e-14 * (size > 0)  # 1 + erf(x) cancels even in float64
    allowed = np.minimum(tolerance * np.maximum(size, 1), in_the_tail)
    return bool((np.abs(values - exact) <= allowed).all())


def _layer_norms(
    steps: list[Step], root: int, tolerance: float
) -> Iterator[tuple[int, list[Step]]]:
    near = steps[root : root + _WINDOW]
    if not any(isinstance(step, Reduce) and step.source == root for step in near):
        return
    readers = (step for step in near if isinstance(step, Combine) and root in step.sources)
    width = next((step.outputs for step in readers), 1)
    if width < 2:
        return
    epsilons = []

    def admit(step: Step) -> Step | None:
        if isinstance(step, Scale) and step.outputs == 1 and step.centre[0] < 0:
            epsilons.append(-float(step.centre[0]))
        if isinstance(step, Activate):  # Keras keeps the variance from rounding to below 0
            is_floor = (step.outputs, step.activation, step.parameters) == (1, "clip", (0, np.inf))
            return step if is_floor or step.activation in ("sqrt", "reciprocal") else None
        if isinstance(step, Combine | Reduce):
            return step if step.operation in (*_ARITHMETIC, "sum") else None
        return step if isinstance(step, Scale | Pick) else None

    rows = np.random.default_rng(0).normal(0.5, 1, (12, width)) * np.logspace(-6, 5, 12)[:, None]
    for buffer, values in _follow(steps, root, rows, admit):
        if epsilons and values.shape == rows.shape:
            normalise = Normalise(root, width, epsilons[0])
            if scale := _scale_between(normalise.evaluate({root: rows}), values, tolerance):
                yield buffer, [normalise, scale]
                return  # what follows is scaling, which merges anyway


def _scale_between(before: Array, after: Array, tolerance: float) -> Scale | None:
    centred = before - before.mean(axis=0)
    factor = (centred * after).sum(axis=0) / (centred * centred).sum(axis=0)
    shift = (after - factor * before).mean(axis=0)
    if not np.abs(before * factor + shift - after).max() <= tolerance * np.abs(factor).max():
        return None
    shift[np.abs(shift) < 1e-14 * np.abs(factor)] = 0  # the fit's own rounding
    return Scale(0, np.zeros_like(factor), factor, shift)
