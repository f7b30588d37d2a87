"""The tensor-core kernel's source for one plan, and the constants that it reads."""

import numpy as np

from mpiinfer.engines.cuda.source import CHECKSUM_PARTS, step_list, with_settings
from mpiinfer.engines.cuda.tensor.packing import pack_dense
from mpiinfer.engines.cuda.tensor.plan import TensorPlan
from mpiinfer.engines.program import buffer_offsets, lower
from mpiinfer.network import Floats, Network, deciding_buffer, dense_steps
from mpiinfer.steps import Dense, Pick, Step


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
        THREADS=plan.shape.threads,
        TILE_ROWS=plan.shape.tile_rows,
        MIN_BLOCKS=plan.shape.blocks,
        INPUTS=own.inputs,
        STREAMED_STEPS=plan.streamed_steps,
        HAS_ROUNDED_ROWS=plan.rounded_words > 0,
        PIECE_STRIPS=plan.piece_strips,
        SHARED_FLOATS=len(program.constants),
        MINDING_LIST=", ".join(str(int(_minds_tiny_rows(step))) for step in own.steps),
        LABEL_STEPS=deciding_buffer(own),
        STEP_LIST=step_list(program),
        PICK_LIST=", ".join(picks) or "{}",
        REDONE_SLOT=CHECKSUM_PARTS,
        REDO_FEATURES=plan.redo_features,
        REDO_LABEL_STEPS=deciding_buffer(network),
        REDO_STEP_LIST=step_list(redo),
    )
    return source, program.constants, redo.constants


def _minds_tiny_rows(step: Step) -> bool:
    """What fp16 loses of tiny operands is nothing beside an ordinary bias."""
    if not isinstance(step, Dense):
        return False
    is_small = np.abs(step.bias) < 2.0**-10 * np.abs(step.weight).max(axis=1)
    return bool(is_small.mean() >= 0.5)
