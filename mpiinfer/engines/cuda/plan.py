"""Fit the fused kernel to a network and a card. fused.cu explains the layout."""

from dataclasses import dataclass

import numpy as np

from mpiinfer.devices.cards import Card
from mpiinfer.engines.cuda.source import THREADS, read_source
from mpiinfer.network import Dense, Floats, Network, dense_steps, ends_in_softmax

MAX_FUSED_LAYERS = 16  # 16 layers compile in 4 s, and 32 in half a minute
_WARPS = THREADS // 32
_MAX_SUMS = 64  # a lane's accumulators
_MAX_SUMS_FOR_TWO_BLOCKS = 52  # two blocks leave a thread 128 registers
_INPUT_CHUNK = 32
_STAGE_FLOATS = (4096, 2048, 1024)
_RESERVED_BYTES = 1024  # the driver's own shared memory in each block
_REGISTERS = 65_536  # a multiprocessor's


@dataclass(frozen=True)
class Plan:
    rows_per_lane: int
    stage_floats: int
    chunks: tuple[int, ...]  # for each layer, the inputs whose weights are staged at once
    shared_bytes: int
    min_blocks: int

    @property
    def tile_rows(self) -> int:
        return 32 * self.rows_per_lane


def make_plan(network: Network, card: Card) -> Plan | None:
    """The best plan that fits the card, or None if the network cannot be fused on it."""
    layers = dense_steps(network)
    if len(layers) > MAX_FUSED_LAYERS:
        return None
    widest = max(layer.outputs for layer in layers)
    for rows_per_lane in (4, 2, 1):
        sums = _per_warp(widest) * rows_per_lane
        if sums > _MAX_SUMS:
            continue
        plans = []
        for stage_floats in _STAGE_FLOATS:
            chunks = [stage_floats // _line_floats(layer.outputs) for layer in layers]
            if min(chunks) < 8:  # a barrier every few lines would cost more than cuBLAS does
                continue
            chunks[0] = min(chunks[0] // 8 * 8, _INPUT_CHUNK)
            activations = max(widest, 2 * chunks[0]) * (32 * rows_per_lane + 4)
            shared = 4 * (2 * stage_floats + activations)
            two_blocks = _blocks_that_fit(shared, card) >= 2 and sums <= _MAX_SUMS_FOR_TWO_BLOCKS
            if shared <= card.shared_per_block:
                plans.append(
                    Plan(rows_per_lane, stage_floats, tuple(chunks), shared, 1 + two_blocks)
                )
        if plans:
            # A second block works while the first waits at a barrier.
            return max(plans, key=lambda plan: (plan.min_blocks, plan.stage_floats))
    return None


def resident_blocks(plan: Plan, card: Card, registers_per_thread: int) -> int:
    """The size of the persistent grid: as many blocks as the card runs at once."""
    allocated = -(-registers_per_thread // 8) * 8 * THREADS
    each = min(
        _blocks_that_fit(plan.shared_bytes, card),
        _REGISTERS // allocated,
        card.threads_per_multiprocessor // THREADS,
    )
    return card.multiprocessors * max(each, 1)


def fused_source(network: Network, plan: Plan) -> str:
    layers = ", ".join(
        f"Layer<{layer.inputs}, {layer.outputs}, {int(layer.activation == 'relu')}, {chunk}>"
        for layer, chunk in zip(dense_steps(network), plan.chunks, strict=True)
    )
    settings = {
        "ROWS_PER_LANE": plan.rows_per_lane,
        "STAGE_FLOATS": plan.stage_floats,
        "MIN_BLOCKS": plan.min_blocks,
        "OUTPUTS": network.outputs,
        "SOFTMAX": int(ends_in_softmax(network)),
        "LAYERS": layers,
    }
    defines = "".join(f"#define {name} {value}\n" for name, value in settings.items())
    return defines + read_source("fused.cu")


def pack_weights(network: Network) -> Floats:
    return np.concatenate([_pack_layer(layer).ravel() for layer in dense_steps(network)])


def _pack_layer(layer: Dense) -> Floats:
    warp, place = np.divmod(np.arange(layer.outputs), _per_warp(layer.outputs))
    lines = np.zeros((layer.inputs + 1, _line_floats(layer.outputs)), np.float32)
    lines[:, warp * (lines.shape[1] // _WARPS) + place] = np.vstack([layer.weight.T, layer.bias])
    return lines


def _per_warp(outputs: int) -> int:
    return -(-outputs // _WARPS)


def _line_floats(outputs: int) -> int:
    return -(-_per_warp(outputs) // 4) * 4 * _WARPS


def _blocks_that_fit(shared_bytes: int, card: Card) -> int:
    return card.shared_per_multiprocessor // (shared_bytes + _RESERVED_BYTES)
