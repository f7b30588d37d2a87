"""Fit the fp32 kernel to a network and a GPU. kernels/cuda/dense.cuh explains the layout.

The tensor-core kernel's plan starts from the same `Shape` and `streamed_steps`.
"""

from dataclasses import dataclass

import numpy as np

from mpiinfer.backends.cuda.source import step_list, with_settings
from mpiinfer.backends.program import buffer_offsets, lower, tile_features
from mpiinfer.devices.discovery import Gpu
from mpiinfer.model.network import Floats, Network, deciding_buffer, dense_steps, reader_counts
from mpiinfer.model.steps import Dense, Scale

_RESERVED_BYTES = 1024  # the driver's own shared memory in each block
_REGISTERS = 65_536  # a multiprocessor's
MAX_FUSED_LAYERS = 64  # each takes about 0.3 s to compile
MAX_FUSED_STEPS = 192
_MAX_INLINED_LAYERS, _MAX_INLINED_STEPS = 8, 16  # in a longer network each step is a call
_INPUT_CHUNK = 32
_MIN_CHUNK = 8  # a barrier every few lines would cost more than cuBLAS does
_SPARE_REGISTERS = 76  # a thread needs these beside its sums
_MAX_SUMS = 128
_LOAD_COST = 3  # of 16 bytes from shared memory, in multiply-adds


@dataclass(frozen=True)
class Shape:
    threads: int
    tile_rows: int
    blocks: int  # on a multiprocessor

    @property
    def registers(self) -> int:
        """The most that a thread may use."""
        return min(_REGISTERS // (self.threads * self.blocks) // 8 * 8, 256)

    def fits(self, shared_bytes: int, gpu: Gpu) -> bool:
        has_room = _blocks_that_fit(shared_bytes, gpu) >= self.blocks
        return has_room and shared_bytes <= gpu.shared_per_block

    def resident_blocks(self, shared_bytes: int, registers: int, gpu: Gpu) -> int:
        """The size of the persistent grid: as many blocks as the GPU runs at once."""
        each = min(
            _blocks_that_fit(shared_bytes, gpu),
            _REGISTERS // (-(-registers // 8) * 8 * self.threads),
            gpu.threads_per_multiprocessor // self.threads,
        )
        return gpu.multiprocessors * max(each, 1)


# In order of preference. A second block works while the first waits at a barrier.
SHAPES = (
    *(Shape(256, 128, 2), Shape(256, 128, 1)),
    *(Shape(256, 64, 2), Shape(256, 64, 1), Shape(256, 32, 1)),
)
STAGE_FLOATS = (8192, 4096, 2048, 1024)


def streamed_steps(network: Network) -> int:
    """How many first steps read rows straight from memory: a dense one, perhaps after a scaling.

    Such rows need no room in the tile, and may have any width.
    """
    readers = reader_counts(network)
    for buffer, step in enumerate(network.steps[:2]):
        if step.sources != (buffer,) or readers[buffer] > 1:
            break
        if not isinstance(step, Scale):
            return buffer + 1 if isinstance(step, Dense) else 0
    return 0


def _blocks_that_fit(shared_bytes: int, gpu: Gpu) -> int:
    return gpu.shared_per_multiprocessor // (shared_bytes + _RESERVED_BYTES)


@dataclass(frozen=True)
class Plan:
    shape: Shape
    stage_floats: int
    splits: dict[Dense, tuple[int, int]]  # groups of threads; inputs in a chunk of weights
    streamed_steps: int
    offsets: list[int]
    shared_bytes: int


def make_plan(network: Network, gpu: Gpu, shapes: tuple[Shape, ...] = SHAPES) -> Plan | None:
    """The best plan that fits the GPU, or None if the network cannot be fused on it."""
    if network.precision == "fp64":
        return None
    if len(dense_steps(network)) > MAX_FUSED_LAYERS or len(network.steps) > MAX_FUSED_STEPS:
        return None
    plans = (plan_for(network, shape, floats) for shape in shapes for floats in STAGE_FLOATS)
    return next((plan for plan in plans if plan and plan.shape.fits(plan.shared_bytes, gpu)), None)


def plan_for(network: Network, shape: Shape, stage_floats: int) -> Plan | None:
    streamed = streamed_steps(network)
    offsets = buffer_offsets(network, dense_in_place=True, unheld=streamed)
    features = tile_features(network, offsets, streamed)
    splits: dict[Dense, tuple[int, int]] = {}
    for layer in dense_steps(network):
        groups = _best_groups(layer.outputs, shape)
        if groups is None:
            return None
        chunk = min(stage_floats // _line_floats(layer.outputs, groups), layer.inputs + _MIN_CHUNK)
        if streamed and not splits:
            chunk = min(chunk // 8 * 8, _INPUT_CHUNK)
            features = max(features, min(2 * chunk, layer.inputs))
        if chunk < _MIN_CHUNK:
            return None
        splits[layer] = (groups, chunk)
    shared_bytes = 4 * (2 * stage_floats + features * (shape.tile_rows + 4))
    return Plan(shape, stage_floats, splits, streamed, offsets, shared_bytes)


def _best_groups(outputs: int, shape: Shape) -> int | None:
    """The split with the fewest cycles for each input, among those whose sums fit in registers."""
    costs = {}
    for rows in (8, 4, 2, 1):
        groups = shape.threads * rows // shape.tile_rows
        each = -(-outputs // max(groups, 1))
        if groups and rows * each <= min(shape.registers - _SPARE_REGISTERS, _MAX_SUMS):
            loads = -(-rows // 4) + -(-each // 4)
            costs[groups] = rows * each + _LOAD_COST * loads
    return min(costs, key=costs.__getitem__, default=None)


def fused_kernel(network: Network, plan: Plan) -> tuple[str, Floats]:
    """The source, and the constants that it reads."""
    program = lower(network, plan.offsets, lambda layer: _pack(layer, plan.splits[layer][0]))
    dense = [index for index, step in enumerate(network.steps) if isinstance(step, Dense)]
    following = dict(zip(dense, [*dense[1:], 0], strict=False))
    plans = (
        "{{{}, {}, {}}}".format(*plan.splits[step], following[at])
        if isinstance(step, Dense)
        else "{}"
        for at, step in enumerate(network.steps)
    )
    source = with_settings(
        "fused.cu",
        THREADS=plan.shape.threads,
        TILE_ROWS=plan.shape.tile_rows,
        MIN_BLOCKS=plan.shape.blocks,
        STAGE_FLOATS=plan.stage_floats,
        INPUTS=network.inputs,
        STREAMED_STEPS=plan.streamed_steps,
        LABEL_STEPS=deciding_buffer(network),
        FIRST_DENSE_STEP=dense[0] if dense else -1,
        IS_DEEP=len(dense) > _MAX_INLINED_LAYERS or len(network.steps) > _MAX_INLINED_STEPS,
        STEP_LIST=step_list(program),
        PLAN_LIST=", ".join(plans),
    )
    return source, program.constants


def _pack(layer: Dense, groups: int) -> Floats:
    group, place = np.divmod(np.arange(layer.outputs), -(-layer.outputs // groups))
    lines = np.zeros((layer.inputs + 1, _line_floats(layer.outputs, groups)), np.float32)
    lines[:, (place // 4 * groups + group) * 4 + place % 4] = np.vstack(
        [layer.weight.T, layer.bias]
    )
    return lines


def _line_floats(outputs: int, groups: int) -> int:
    return -(-outputs // (4 * groups)) * 4 * groups
