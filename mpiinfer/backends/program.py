"""A network in the form that the kernels read: the steps of kernels/steps.h, and constants."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.model.network import (
    Floats,
    Network,
    buffer_widths,
    float_type,
    reader_counts,
    weight_owners,
)
from mpiinfer.model.steps import Dense, Pick, Scale, Step, step_codes

_WHOLE_NUMBERS = (
    *("operation", "function", "inputs", "source", "other_inputs", "other"),
    *("outputs", "target", "constants"),
)
STEP = np.dtype([*((name, "i4") for name in _WHOLE_NUMBERS), ("a", "f8"), ("b", "f8")], align=True)


@dataclass(frozen=True)
class Program:
    steps: NDArray[Any]  # of STEP
    constants: Floats


def lower(network: Network, offsets: list[int], pack_dense: Callable[[Dense], Floats]) -> Program:
    widths = buffer_widths(network)
    records, parts, end = [], [], 0
    starts: list[int] = []
    for step, target, owner in zip(network.steps, offsets[1:], weight_owners(network), strict=True):
        is_shared = owner < len(starts)
        starts.append(starts[owner] if is_shared else end)
        source, other = step.sources[0], step.sources[-1]
        operation, function, *parameters = step_codes(step)
        records.append(
            (
                operation,
                function,
                *(widths[source], offsets[source], widths[other], offsets[other]),
                *(step.outputs, target, starts[-1], *parameters),
            )
        )
        if is_shared:
            continue
        values = pack_dense(step).ravel() if isinstance(step, Dense) else _constants(step, offsets)
        parts += [values, np.zeros(-len(values) % 4, np.float32)]  # a GPU copies 16 bytes at once
        end += len(values) + len(parts[-1])
    steps = np.zeros(len(records), STEP)  # which clears the padding too
    steps[:] = records
    return Program(steps, np.concatenate(parts, dtype=float_type(network.precision)))


def _constants(step: Step, offsets: list[int]) -> Floats:
    if isinstance(step, Scale):
        return np.concatenate([step.centre, step.factor, step.shift])
    if isinstance(step, Pick):
        starts = np.array([offsets[source] for source in step.sources])
        return np.asarray(starts[step.choices] + step.columns, np.float32)
    return np.empty(0, np.float32)


def buffer_offsets(network: Network, *, dense_in_place: bool = False, unheld: int = 0) -> list[int]:
    """Place each buffer in the lowest gap that no live buffer uses, to keep a tile small.

    The first `unheld` buffers take no room.
    """
    widths = buffer_widths(network)
    last_reader = {source: at for at, step in enumerate(network.steps) for source in step.sources}
    offsets, live = [0], [] if unheld else [0]
    for index, step in enumerate(network.steps):
        kept = [buffer for buffer in live if last_reader.get(buffer, -1) > index]
        ending = [source for source in step.sources if source in live and source not in kept]
        same_size = [source for source in ending if widths[source] == step.outputs]
        if same_size and not isinstance(step, Dense | Pick):  # each value replaces its own input
            offset = offsets[same_size[0]]
        else:
            offset = 0
            in_the_way = kept if dense_in_place and isinstance(step, Dense) else {*kept, *ending}
            for buffer in sorted(in_the_way, key=offsets.__getitem__):
                if offset + step.outputs <= offsets[buffer]:
                    break
                offset = offsets[buffer] + widths[buffer]
        offsets.append(offset)
        live = [*kept, index + 1] if index + 1 >= unheld else kept
    return offsets


def only_readers(network: Network) -> list[bool]:
    """By step: whether it is dense, and alone reads the buffer just before it.

    That buffer then need not be held in fp32, and may go straight to the step as its operands.
    """
    readers = reader_counts(network)
    return [
        isinstance(step, Dense) and step.source == buffer and readers[buffer] == 1
        for buffer, step in enumerate(network.steps)
    ]


def tile_features(network: Network, offsets: list[int], unheld: int = 0) -> int:
    ends = [offset + width for offset, width in zip(offsets, buffer_widths(network), strict=True)]
    return max(ends[unheld:])
