"""A rank's side of `-o DIR/`: it gathers its batches into parts, and writes them itself."""

import os
import secrets
import time
from collections.abc import Callable
from operator import add
from pathlib import Path

from mpiinfer.errors import InputError
from mpiinfer.job.setup import Job
from mpiinfer.results.base import Batch
from mpiinfer.results.files import writing
from mpiinfer.results.parts import Part, PartsWriter
from mpiinfer.resume.journal import Piece
from mpiinfer.resume.parts import PartFolder, crc_of_part

PART_BYTES = 2**28
_FIRST_PART_SECONDS = 0.5


class PartSeries:
    def __init__(self, job: Job, journal_folder: Path, announce: Callable[[Piece], None]) -> None:
        """`announce` tells the root of a finished part."""
        assert isinstance(job.writer, PartsWriter)
        self._writer, self._name, self._announce = job.writer, job.config.output, announce
        # A host may mount the file system elsewhere, or start in another folder.
        own = Path(os.path.realpath(self._name)).with_name(journal_folder.name)
        seen = next((path for path in (journal_folder, own) if os.access(path, os.W_OK)), None)
        if seen is None:
            raise InputError(
                f"{self._name}/: {job.world.host} cannot write where the root does, and each rank "
                "writes its own parts; name a folder on a file system that all hosts share, or "
                "one .parquet file, which the root writes"
            )
        self.folder = PartFolder(seen, job.inputs.count)
        self._part: Part | None = None
        self._piece = Piece(0, 0, 0, 0, 0)
        self._began = self._opened = 0.0

    def put(self, batch: Batch, counts: Piece) -> None:
        if counts.start != self._piece.start + self._piece.rows:
            self.finish()
        with writing(self._name):
            if not self._part:
                self._opened = time.monotonic()
                self._began = self._began or self._opened
                self._piece = Piece(counts.start, 0, 0, 0, 0, at=secrets.randbits(62))
                self._part = Part(self._writer, self.folder.draft_path(self._piece))
            self._part.add(batch)
        sums = map(add, self._piece[1:5], counts[1:5])
        self._piece = Piece(self._piece.start, *sums)._replace(at=self._piece.at)
        is_old = time.monotonic() - self._opened >= _part_seconds(self._opened - self._began)
        if is_old or self._part.file.size >= PART_BYTES:
            self.finish()

    def finish(self) -> None:
        """Close the open part, if there is one."""
        if not (part := self._part):
            return
        with writing(self._name):
            part.close()
        self._part = None
        crc = crc_of_part(self._piece, part.file.crc)
        self._announce(self._piece._replace(crc=crc, size=part.file.size))

    def discard(self) -> None:
        if self._part:
            self._part.discard()


def _part_seconds(elapsed: float) -> float:
    """How much work a kill can lose. It grows, so that a long job has few parts."""
    return max(_FIRST_PART_SECONDS, min(elapsed, 60.0), elapsed / 20)
