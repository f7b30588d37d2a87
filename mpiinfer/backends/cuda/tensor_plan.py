"""Fit the tensor-core kernel to a network and a GPU, and make its source and constants."""

import math
from dataclasses import dataclass, replace

import numpy as np

from mpiinfer.backends.base import Unsupported, require_a_dense_step
from mpiinfer.backends.cuda.plan import Shape, streamed_steps
from mpiinfer.backends.cuda.source import CHECKSUM_PARTS, step_list, with_settings
from mpiinfer.backends.cuda.tensor_balance import balanced, needs_tiny_operands
from mpiinfer.backends.program import buffer_offsets, lower, tile_features
from mpiinfer.config import IN_FP16
from mpiinfer.devices.discovery import Gpu
from mpiinfer.model.activations import Array
from mpiinfer.model.network import Floats, Network, buffer_widths, deciding_buffer, dense_steps
from mpiinfer.model.steps import Dense, Pick, Step

MAX_STEPS = 96
MAX_VALUES = 4096  # in all buffers together: the code is unrolled, and compiling it takes time
# Of all layers together. Tensor cores cut each sum short, and that error grows with the inputs.
MAX_SPLIT_INPUTS = 1024
_STAGED_FLOATS = 272  # 8 rows of a slice, and a gap between their halves
_SPARE_REGISTERS = 40  # a thread needs these beside its buffers
_PIECE_SUMS = 32  # enough multiplications in flight to hide the wait for each

# In order of preference. A warp of 32 rows loads each weight half as often as one of 16.
# Fewer warps need less shared memory for the rows that they redo.
SHAPES = (Shape(256, 256, 2), Shape(256, 256, 1), Shape(256, 128, 1), Shape(128, 128, 1))


class TooLarge(Unsupported):
    """The GPU has the tensor cores, but the kernel cannot hold the network."""


@dataclass(frozen=True)
class TensorPlan:
    precision: str
    shape: Shape
    network: Network  # as the tensor cores run it
    streamed_steps: int
    piece_strips: int
    constant_words: int
    redo_features: int
    is_staged: bool  # whether fp32 rows pass through shared memory

    @property
    def warp_floats(self) -> int:
        """Each warp's own shared memory."""
        if self.is_staged:
            return max(-(-self.redo_features // 4) * 4, _STAGED_FLOATS)
        return self.redo_features

    @property
    def shared_bytes(self) -> int:
        return 4 * (self.constant_words + self.shape.threads // 32 * self.warp_floats)

    @property
    def rounded_words(self) -> int:
        """The size of a row that is held in 16 bits, or 0 if rows are better held as they are."""
        slices, rest = divmod(self.network.inputs, 32)
        words = 16 * slices + (0, 4, 8, 16, 16)[strips_of(rest)]
        # Scaling comes before rounding, and is work that each inference has to do.
        may_round = self.streamed_steps == 1 and self.precision != "fp16x3"
        return words if may_round and words < self.network.inputs else 0


def plan_or_cublas(
    network: Network, precision: str, gpu: Gpu, shape: Shape | None = None
) -> TensorPlan | None:
    """As `make_tensor_plan`, but None for a network that cuBLAS should run in that precision."""
    try:
        return make_tensor_plan(network, precision, gpu, shape)
    except TooLarge:
        if shape or precision == "fp16x3":
            raise
        return None


def make_tensor_plan(
    network: Network, precision: str, gpu: Gpu, shape: Shape | None = None
) -> TensorPlan:
    """The best plan that fits. Only a benchmark or a test gives a `shape`."""
    if gpu.capability < 80:
        raise Unsupported(
            f"{precision} needs compute capability 8.0 or later, "
            f"and {gpu} has {gpu.capability / 10:.1f}"
        )
    require_a_dense_step(network, precision)
    own = balanced(network) if precision in IN_FP16 else network
    values = sum(buffer_widths(own)[max(streamed_steps(own), 1) :])
    if len(own.steps) > MAX_STEPS or values > MAX_VALUES:
        raise TooLarge(
            f"the network takes {len(own.steps):,} steps and {values:,} values a row, and the "
            f"{precision} kernel at most {MAX_STEPS} and {MAX_VALUES:,}"
        )
    inputs = sum(layer.inputs for layer in dense_steps(own))
    if precision == "fp16x3" and inputs > MAX_SPLIT_INPUTS:
        raise TooLarge(
            f"the layers have {inputs:,} inputs in all, "
            f"and fp16x3 stays close to fp32 only up to {MAX_SPLIT_INPUTS:,}"
        )
    shapes = [shape] if shape else SHAPES
    redo_features = tile_features(network, buffer_offsets(network))
    plans = [plan for each in shapes for plan in _plans_for(own, precision, each, redo_features)]
    if not plans:
        raise TooLarge(f"the network is too wide for the registers of the {precision} kernel")
    for plan in plans:
        if plan.shape.fits(plan.shared_bytes, gpu):
            return plan
    least = min(plan.shared_bytes for plan in plans)
    raise TooLarge(
        f"the {precision} kernel needs {-(-least // 1024):,} KiB of shared memory "
        f"for this network, and {gpu} has {gpu.shared_per_block // 1024}"
    )


def _plans_for(
    network: Network, precision: str, shape: Shape, redo_features: int
) -> list[TensorPlan]:
    """The faster first, or none if the registers are too few."""
    lane_rows, parts = 4 * shape.tile_rows // shape.threads, _parts(precision)
    piece_strips = _PIECE_SUMS // (2 * lane_rows)
    for streamed in (streamed_steps(network), 0):  # streaming holds all of a layer's sums at once
        registers = lane_rows * _registers_a_row(network, streamed, piece_strips, parts)
        if registers + _SPARE_REGISTERS <= shape.registers:
            words = _constant_words(network, streamed, piece_strips, parts)
            plan = TensorPlan(
                precision, shape, network, streamed, piece_strips, words, redo_features, False
            )
            # A lane loads four inputs at once from aligned rows, and short rows share cache lines.
            gains_by_staging = streamed and network.inputs % 4 and network.inputs > 8
            return [replace(plan, is_staged=True), plan] if gains_by_staging else [plan]
    return []


def _parts(precision: str) -> int:
    """The 16-bit numbers that stand for one value."""
    return 2 if precision == "fp16x3" else 1


def _registers_a_row(network: Network, streamed: int, piece_strips: int, parts: int) -> int:
    """Registers at the fullest step. A strip takes `parts` as operands, and two as values."""
    strips = list(map(strips_of, buffer_widths(network)))
    last_reader = {(len(network.steps), False): len(network.steps)}
    for index, step in enumerate(network.steps):
        for source in step.sources:
            last_reader[source, isinstance(step, Dense)] = index

    def held(made: int, read_from: int) -> int:
        return sum(
            (parts if is_operand else 2) * strips[buffer]
            for (buffer, is_operand), reader in last_reader.items()
            if streamed <= buffer <= made and reader >= read_from
        )

    needs = [2 * strips[streamed] + 8 * parts] if streamed else []
    for index, step in enumerate(network.steps[streamed:], streamed):
        if isinstance(step, Dense):
            needs.append(held(index + 1, index) + 2 * min(piece_strips, strips[index + 1]))
        else:  # each value replaces its own input
            needs.append(max(held(index, index), held(index + 1, index + 1)))
    return max(needs)


def tensor_kernel(network: Network, plan: TensorPlan) -> tuple[str, Floats, Floats]:
    """The source, the constants for the tensor cores, and those for rows redone in fp32."""
    own = plan.network
    first_dense = dense_steps(own)[0]

    def pack(layer: Dense) -> Floats:
        is_streamed = plan.streamed_steps > 0 and layer is first_dense
        return pack_dense(layer, plan.precision, is_streamed, plan.piece_strips)

    program = lower(own, list(range(len(own.steps) + 1)), pack)
    picks: list[str] = []
    for index, step in enumerate(own.steps):
        if isinstance(step, Pick):  # a register cannot be chosen at run time
            program.steps["constants"][index] = len(picks)
            cells = zip(step.choices, step.columns, strict=True)
            picks += [f"{{{step.sources[choice]}, {column}}}" for choice, column in cells]
    redo = lower(
        network, buffer_offsets(network), lambda layer: np.vstack([layer.weight.T, layer.bias])
    )
    source = with_settings(
        "tensor/tensor.cu",
        IS_BF16=plan.precision == "bf16",
        IS_SPLIT=plan.precision == "fp16x3",
        THREADS=plan.shape.threads,
        TILE_ROWS=plan.shape.tile_rows,
        MIN_BLOCKS=plan.shape.blocks,
        INPUTS=own.inputs,
        STREAMED_STEPS=plan.streamed_steps,
        HAS_ROUNDED_ROWS=plan.rounded_words > 0,
        STAGED_FLOATS=_STAGED_FLOATS if plan.is_staged else 0,
        PIECE_STRIPS=plan.piece_strips,
        SHARED_FLOATS=len(program.constants),
        MINDING_LIST=", ".join(str(int(needs_tiny_operands(step))) for step in own.steps),
        SUM_FACTOR_LIST=", ".join(f"{1 / _headroom(step, plan.precision)}f" for step in own.steps),
        LABEL_STEPS=deciding_buffer(own),
        STEP_LIST=step_list(program),
        PICK_LIST=", ".join(picks) or "{}",
        REDONE_SLOT=CHECKSUM_PARTS,
        WARP_FLOATS=plan.warp_floats,
        REDO_LABEL_STEPS=deciding_buffer(network),
        REDO_STEP_LIST=step_list(redo),
    )
    return source, program.constants, redo.constants


def _headroom(step: Step, precision: str) -> float:
    """The power of two that takes the largest weight to just under 2^15, for fp16x3."""
    if precision != "fp16x3" or not isinstance(step, Dense):
        return 1.0
    return 2.0 ** min(15 - math.frexp(np.abs(step.weight).max())[1], 40)


def strips_of(width: int) -> int:
    return -(-width // 8)


def pack_dense(layer: Dense, precision: str, is_streamed: bool, piece_strips: int) -> Floats:
    """A dense step's constants, in the order that kernels/cuda/tensor/dense.cuh reads them."""
    ins, outs = strips_of(layer.inputs), strips_of(layer.outputs)
    weight = layer.weight * _headroom(layer, precision)
    padded = np.pad(weight, ((0, -layer.outputs % 8), (0, -layer.inputs % 8)))
    if is_streamed:
        paired = ins // 2 * 16  # of these columns a lane loads four side by side, not two
        order = np.arange(paired).reshape(-1, 4, 2, 2).swapaxes(1, 2).ravel()
        padded[:, :paired] = padded[:, order]
    halves = [rounded_weights(padded, precision)]
    if precision == "fp16x3":
        halves.append(rounded_weights(padded - halves[0], precision))
    # As [input strip][output strip][part][lane]: lane 4g + t has inputs 2t and 2t + 1 of output g.
    pairs = np.stack(halves).view(np.uint32).reshape(-1, outs, 8, ins, 4)
    blocks = pairs.transpose(3, 1, 0, 2, 4).reshape(ins, outs, -1)
    pieces = [_in_order_of_use(blocks[part]) for part in _pieces(layer, is_streamed, piece_strips)]
    biases = np.tile(np.pad(layer.bias, (0, -layer.outputs % 8)).reshape(-1, 2), 2)
    return np.concatenate([biases.ravel().view(np.uint32), *pieces]).view(np.float32)


def rounded_weights(weight: Array, precision: str) -> Array:
    import ml_dtypes

    return weight.astype(np.float16 if precision in IN_FP16 else ml_dtypes.bfloat16, order="C")


def _constant_words(network: Network, streamed: int, piece_strips: int, parts: int) -> int:
    """The size of all that a block keeps in shared memory, with no weight rounded."""

    def blank(layer: Dense) -> Floats:
        is_streamed = streamed > 0 and layer is network.steps[streamed - 1]
        grid = np.empty((strips_of(layer.inputs), strips_of(layer.outputs), parts), bool)
        loads = sum(-(-grid[part].size // 4) for part in _pieces(layer, is_streamed, piece_strips))
        return np.zeros(16 * grid.shape[1] + 128 * loads, np.float32)

    return len(lower(network, list(range(len(network.steps) + 1)), blank).constants)


def _pieces(layer: Dense, is_streamed: bool, piece_strips: int) -> list[tuple[slice, slice]]:
    """The input strips and the output strips of each piece."""
    if is_streamed:
        return [np.s_[at : at + 4, :] for at in range(0, strips_of(layer.inputs), 4)]
    starts = range(0, strips_of(layer.outputs), piece_strips)
    return [np.s_[:, at : at + piece_strips] for at in starts]


def _in_order_of_use(blocks: Array) -> Array:
    ins, outs, words = blocks.shape
    paired = blocks[: ins // 2 * 2].reshape(-1, 2, outs, words).swapaxes(1, 2)
    used = np.concatenate([paired.reshape(-1, 32), blocks[ins // 2 * 2 :].reshape(-1, 32)])
    return np.pad(used, ((0, -len(used) % 4), (0, 0))).reshape(-1, 4, 32).swapaxes(1, 2).ravel()
