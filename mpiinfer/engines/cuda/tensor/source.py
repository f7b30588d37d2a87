"""The tensor-core kernel's source for one plan, and the constants that it reads."""

import numpy as np

from mpiinfer.engines.cuda.source import CHECKSUM_PARTS, step_list, with_settings
from mpiinfer.engines.cuda.tensor.packing import pack_dense
from mpiinfer.engines.cuda.tensor.plan import TensorPlan
from mpiinfer.engines.program import buffer_offsets, lower
from mpiinfer.network import Floats, Network, deciding_buffer, dense_steps
from mpiinfer.steps import Dense, Pick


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
        FIRST_DENSE_STEP=own.steps.index(first_dense),
        LABEL_STEPS=deciding_buffer(own),
        STEP_LIST=step_list(program),
        PICK_LIST=", ".join(picks) or "{}",
        REDONE_SLOT=CHECKSUM_PARTS,
        REDO_FEATURES=plan.redo_features,
        REDO_LABEL_STEPS=deciding_buffer(network),
        REDO_STEP_LIST=step_list(redo),
    )
    return source, program.constants, redo.constants
