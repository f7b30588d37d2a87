"""Results on their way to the disk. The root notes each piece as it comes, and holds none."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mpiinfer.data.outputs import writing
from mpiinfer.data.pieces import Piece, PieceFile
from mpiinfer.data.truth import UNLABELLED
from mpiinfer.data.writers import Batch, Writer
from mpiinfer.engines.backend import count_invalid
from mpiinfer.job import transfer
from mpiinfer.job.attempt import Attempt
from mpiinfer.job.world import World
from mpiinfer.stopwatch import Stopwatch

Judgement = tuple[NDArray[np.int32], NDArray[np.int32]]  # the labels given, and the true ones


class Delivery:
    def __init__(
        self, world: World, output: Path, writer: Writer, attempt: Attempt | None, clock: Stopwatch
    ) -> None:
        """Only the root has the `attempt`."""
        self._world, self._output, self._writer = world, output, writer
        self._attempt, self._clock = attempt, clock
        self._file: PieceFile | None = None
        self.invalid_rows = 0
        self.gets_payloads = False

    def share_the_file(self) -> None:
        """Every rank calls this. Those on the root's host then write their own payloads."""
        (path,) = self._world.broadcast([self._attempt and self._attempt.journal.pieces_path])
        if not self._attempt and self._world.node.first_rank == 0:
            with suppress(OSError):  # a container may not show it
                self._file = PieceFile(path, self._writer.place(0) is None, create=False)

    def close(self) -> None:
        if self._file:
            with writing(self._output):  # NFS may report a full disk only now
                self._file.close()

    def put(self, batch: Batch, judgement: Judgement | None) -> None:
        start, results, kept = batch
        size = results.nbytes + sum(column.nbytes for column in kept)
        if size > transfer.MESSAGE_BYTES and len(results) > 1:
            for part in (slice(0, len(results) // 2), slice(len(results) // 2, None)):
                half = Batch(start + part.start, results[part], [column[part] for column in kept])
                self.put(half, judgement and (judgement[0][part], judgement[1][part]))
            return
        with self._clock.phase("write"):
            piece = Piece(start, len(results), count_invalid(results), *_marks(judgement))
            self.invalid_rows += piece.invalid
            payload = self._writer.encode(batch)
            piece = piece._replace(crc=piece.crc_with(payload))
            if self._attempt:
                self._attempt.add(piece, payload)
                return
            if self._file:
                with writing(self._output):
                    piece = self._file.write(piece, payload, self._writer.place(start))
        with self._clock.phase("gather"):
            self._world.post((piece, None if self._file else bytes(payload)))

    def collect(self) -> bool:
        """On the root: write a piece if one has come, or raise what a rank posted instead."""
        assert self._attempt
        if not self._world.has_post():
            return False
        with self._clock.phase("gather"):
            post = self._world.take_post()
        if isinstance(post, Exception):
            raise post
        self.gets_payloads |= post[1] is not None
        with self._clock.phase("write"):
            self._attempt.add(*post)
        return True


def _marks(judgement: Judgement | None) -> tuple[int, int]:
    if judgement is None:
        return 0, 0
    given, true = judgement
    is_labelled = true != UNLABELLED
    return int(is_labelled.sum()), int((is_labelled & (given == true)).sum())
