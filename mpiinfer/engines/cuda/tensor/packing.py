"""A dense step's constants in the order that kernels/cuda/tensor/dense.cuh reads them."""

import numpy as np

from mpiinfer.activations import Array
from mpiinfer.engines.program import lower
from mpiinfer.network import Floats, Network
from mpiinfer.steps import Dense


def strips_of(width: int) -> int:
    return -(-width // 8)


def pack_dense(layer: Dense, precision: str, is_streamed: bool, piece_strips: int) -> Floats:
    import ml_dtypes

    ins, outs = strips_of(layer.inputs), strips_of(layer.outputs)
    padded = np.pad(layer.weight, ((0, -layer.outputs % 8), (0, -layer.inputs % 8)))
    if is_streamed:
        paired = ins // 2 * 16  # of these columns a lane loads four side by side, not two
        order = np.arange(paired).reshape(-1, 4, 2, 2).swapaxes(1, 2).ravel()
        padded[:, :paired] = padded[:, order]
    halves = padded.astype(np.float16 if precision == "fp16" else ml_dtypes.bfloat16, order="C")
    # As [input strip][output strip][lane]: lane 4g + t has inputs 2t and 2t + 1 of output g.
    pairs = halves.view(np.uint32).reshape(outs, 8, ins, 4)
    blocks = pairs.transpose(2, 0, 1, 3).reshape(ins, outs, 32)
    pieces = [_in_order_of_use(blocks[part]) for part in _pieces(layer, is_streamed, piece_strips)]
    biases = np.tile(np.pad(layer.bias, (0, -layer.outputs % 8)).reshape(-1, 2), 2)
    return np.concatenate([biases.ravel().view(np.uint32), *pieces]).view(np.float32)


def constant_words(network: Network, streamed: int, piece_strips: int) -> int:
    """The size of all that a block keeps in shared memory, with no weight rounded."""

    def blank(layer: Dense) -> Floats:
        is_streamed = streamed > 0 and layer is network.steps[streamed - 1]
        grid = np.empty((strips_of(layer.inputs), strips_of(layer.outputs)), bool)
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
    ins, outs, _ = blocks.shape
    paired = blocks[: ins // 2 * 2].reshape(-1, 2, outs, 32).swapaxes(1, 2)
    used = np.concatenate([paired.reshape(-1, 32), blocks[ins // 2 * 2 :].reshape(-1, 32)])
    return np.pad(used, ((0, -len(used) % 4), (0, 0))).reshape(-1, 4, 32).swapaxes(1, 2).ravel()
