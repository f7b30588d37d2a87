"""Fewer steps with the same meaning. `results` are the buffers that must survive."""

from collections import Counter
from dataclasses import replace

import numpy as np

from mpiinfer.importers.spellings import find_spelled_out
from mpiinfer.model.steps import Activate, Dense, Pick, Scale, Step

# Folded into weights, a larger shift would cancel in the sums, and cost digits.
_MAX_FOLDED_SHIFT = 8
_MAX_FOLDED_FACTOR = 1e12  # or its inverse: the products must stay well inside float32
_THRESHOLDS = ("positive", "to_float16", "to_bfloat16", "to_float32")


class ExactScale(Scale):
    """A step that must round as the file says, so it merges with no other."""


def respell(
    steps: list[Step], results: list[int], is_float64: bool
) -> tuple[list[Step], list[int]]:
    """One step for each function that the exporter spelled out."""
    steps, results = prune(steps, results)
    shorter = find_spelled_out(steps, is_float64)
    rewritten: list[Step] = []
    numbers = {0: 0}
    for buffer, step in enumerate(steps, 1):
        first, *later = shorter.get(buffer, [step])
        rewritten.append(first.renumbered(numbers))
        for follower in later:
            rewritten.append(follower.renumbered({follower.sources[0]: len(rewritten)}))
        numbers[buffer] = len(rewritten)
    return prune(rewritten, [numbers[result] for result in results])


def merge(steps: list[Step], results: list[int]) -> tuple[list[Step], list[int]]:
    """Fold neighbours into each other."""
    # A comparison may have been part of a function, as in PyTorch's softplus, and be gone now.
    if not any(isinstance(step, Activate) and step.activation in _THRESHOLDS for step in steps):
        steps = [Scale(**vars(each)) if isinstance(each, ExactScale) else each for each in steps]
    with np.errstate(all="ignore"):  # constants that are not finite are refused later
        return prune(_merge_neighbours(steps, results), results)


def prune(steps: list[Step], results: list[int]) -> tuple[list[Step], list[int]]:
    needed = set(results)
    for buffer in range(len(steps), 0, -1):
        if buffer in needed:
            needed.update(steps[buffer - 1].sources)
    numbers = {buffer: number for number, buffer in enumerate(sorted(needed | {0}))}
    kept = [steps[buffer - 1].renumbered(numbers) for buffer in numbers if buffer]
    return kept, [numbers[result] for result in results]


def _merge_neighbours(steps: list[Step], results: list[int]) -> list[Step]:
    """A merged step takes the later one's place, and leaves the earlier one unread."""
    readers = Counter([*results, *(source for step in steps for source in step.sources)])
    merged: list[Step] = []
    for step in steps:
        while len(step.sources) == 1 and (source := step.sources[0]) and readers[source] == 1:
            both = _merge(merged[source - 1], step)
            if both is None:
                break
            step = both
        merged.append(step)
    return merged


def _merge(first: Step, second: Step) -> Step | None:
    if isinstance(first, ExactScale) or isinstance(second, ExactScale):
        return None
    match first, second:
        case Dense(activation=None) as dense, Activate() as after:
            return replace(dense, activation=after.activation, parameters=after.parameters)
        case Dense(activation=None) as dense, Scale() as scale if _is_moderate(scale):
            bias = (dense.bias - scale.centre) * scale.factor + scale.shift
            is_plain = (scale.factor == 1).all()
            weight = dense.weight if is_plain else dense.weight * scale.factor[:, None]
            return replace(dense, weight=weight, bias=bias)
        case Dense() as dense, Pick() as pick if pick.outputs <= dense.outputs:
            return replace(dense, weight=dense.weight[pick.columns], bias=dense.bias[pick.columns])
        case Scale() as before, Scale() as scale if not (before.shift.any() and _adds(scale)):
            shift = (before.shift - scale.centre) * scale.factor + scale.shift
            return replace(before, factor=before.factor * scale.factor, shift=shift)
        case Scale() as scale, Dense() as dense if _is_moderate(scale) and not _centres(scale):
            bias = dense.bias + dense.weight @ scale.shift
            return replace(
                dense, source=scale.source, weight=dense.weight * scale.factor, bias=bias
            )
    return None


def _is_moderate(scale: Scale) -> bool:
    sizes = np.abs(scale.factor[scale.factor != 0])
    return bool((np.maximum(sizes, 1 / sizes) <= _MAX_FOLDED_FACTOR).all())


def _adds(scale: Scale) -> bool:
    """Two sums must stay apart: (1 - p) + 1e-8 is not (1 + 1e-8) - p in float32."""
    return bool(scale.centre.any() or scale.shift.any())


def _centres(scale: Scale) -> bool:
    return bool(scale.centre.any() or np.abs(scale.shift).max() > _MAX_FOLDED_SHIFT)
