"""Fit the tensor-core kernel to a network and a card, or say why it does not fit."""

from dataclasses import dataclass

from mpiinfer.devices.cards import Card
from mpiinfer.engines.cuda.shapes import Shape, Unserved, streamed_steps
from mpiinfer.engines.cuda.tensor.balance import balanced
from mpiinfer.engines.cuda.tensor.packing import constant_words, strips_of
from mpiinfer.engines.program import buffer_offsets, tile_features
from mpiinfer.network import Network, buffer_widths, dense_steps
from mpiinfer.steps import Dense

MAX_STEPS = 96
MAX_VALUES = 4096  # in all buffers together: the code is unrolled, and compiling it takes time
_SPARE_REGISTERS = 40  # a thread needs these beside its buffers
_PIECE_SUMS = 32  # enough multiplications in flight to hide the wait for each

# In order of preference. A warp of 32 rows loads each weight half as often as one of 16.
# Fewer warps need less shared memory for the rows that they redo.
SHAPES = (Shape(256, 256, 2), Shape(256, 256, 1), Shape(256, 128, 1), Shape(128, 128, 1))


@dataclass(frozen=True)
class TensorPlan:
    precision: str
    shape: Shape
    network: Network  # as the tensor cores run it
    streamed_steps: int
    piece_strips: int
    redo_features: int
    shared_bytes: int

    @property
    def rounded_words(self) -> int:
        """The size of a row that is held in 16 bits, or 0 if rows are better held as they are."""
        slices, rest = divmod(self.network.inputs, 32)
        words = 16 * slices + (0, 4, 8, 16, 16)[strips_of(rest)]
        # Scaling comes before rounding, and is work that each inference has to do.
        return words if self.streamed_steps == 1 and words < self.network.inputs else 0


def make_tensor_plan(
    network: Network, precision: str, card: Card, shapes: tuple[Shape, ...] = SHAPES
) -> TensorPlan:
    if card.capability < 80:
        raise Unserved(
            f"{precision} needs compute capability 8.0 or later, "
            f"and {card} has {card.capability / 10:.1f}"
        )
    if not dense_steps(network):
        raise Unserved(f"the network has no dense layer for {precision} to speed up")
    own = balanced(network) if precision == "fp16" else network
    values = sum(buffer_widths(own)[max(streamed_steps(own), 1) :])
    if len(own.steps) > MAX_STEPS or values > MAX_VALUES:
        raise Unserved(
            f"the network takes {len(own.steps):,} steps and {values:,} values a row, and the "
            f"{precision} kernel at most {MAX_STEPS} and {MAX_VALUES:,}"
        )
    redo_features = tile_features(network, buffer_offsets(network))
    plans = [plan for shape in shapes if (plan := _plan_for(own, precision, shape, redo_features))]
    if not plans:
        raise Unserved(f"the network is too wide for the registers of the {precision} kernel")
    for plan in plans:
        if plan.shape.fits(plan.shared_bytes, card):
            return plan
    least = min(plan.shared_bytes for plan in plans)
    raise Unserved(
        f"the {precision} kernel needs {-(-least // 1024):,} KiB of shared memory "
        f"for this network, and {card} has {card.shared_per_block // 1024}"
    )


def _plan_for(
    network: Network, precision: str, shape: Shape, redo_features: int
) -> TensorPlan | None:
    lane_rows = 4 * shape.tile_rows // shape.threads
    piece_strips = _PIECE_SUMS // (2 * lane_rows)
    for streamed in (streamed_steps(network), 0):  # streaming holds all of a layer's sums at once
        registers = lane_rows * _registers_a_row(network, streamed, piece_strips)
        if registers + _SPARE_REGISTERS <= shape.registers:
            words = constant_words(network, streamed, piece_strips)
            shared_bytes = 4 * (words + shape.threads // 32 * redo_features)
            return TensorPlan(
                precision, shape, network, streamed, piece_strips, redo_features, shared_bytes
            )
    return None


def _registers_a_row(network: Network, streamed: int, piece_strips: int) -> int:
    """At the fullest step. A strip takes one register as operands, and two as values."""
    strips = list(map(strips_of, buffer_widths(network)))
    last_reader = {(len(network.steps), 2): len(network.steps)}
    for index, step in enumerate(network.steps):
        for source in step.sources:
            last_reader[source, 1 if isinstance(step, Dense) else 2] = index

    def held(made: int, read_from: int) -> int:
        return sum(
            size * strips[buffer]
            for (buffer, size), reader in last_reader.items()
            if streamed <= buffer <= made and reader >= read_from
        )

    needs = [2 * strips[streamed] + 8] if streamed else []
    for index, step in enumerate(network.steps[streamed:], streamed):
        if isinstance(step, Dense):
            needs.append(held(index + 1, index) + 2 * min(piece_strips, strips[index + 1]))
        else:  # each value replaces its own input
            needs.append(max(held(index, index), held(index + 1, index + 1)))
    return max(needs)
