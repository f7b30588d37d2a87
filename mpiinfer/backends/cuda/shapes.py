"""What both fused kernels' plans start from: a block's shape, and how the rows get in."""

from dataclasses import dataclass

from mpiinfer.devices.discovery import Gpu
from mpiinfer.network import Network, reader_counts
from mpiinfer.steps import Dense, Scale

_RESERVED_BYTES = 1024  # the driver's own shared memory in each block
_REGISTERS = 65_536  # a multiprocessor's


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
