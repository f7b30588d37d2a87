"""Where results go. Each rank encodes its own, and the root lists the pieces and joins them."""

import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from mpiinfer.backends.base import Backend
from mpiinfer.config import FOLDER, RECORD_COPY
from mpiinfer.devices.assignment import HostAssignment
from mpiinfer.errors import InputError, Mismatch, OutputError
from mpiinfer.job.build_record import Measurement, job_record
from mpiinfer.job.handover import Ask, Backlog, Dispatcher, Grant, Idle, Offer, Pace
from mpiinfer.job.no_answer import no_answer
from mpiinfer.job.setup import Job
from mpiinfer.mpi.world import MESSAGE_BYTES
from mpiinfer.readers.truth import UNLABELLED
from mpiinfer.report.record import JobRecord, RankRecord, to_json
from mpiinfer.results.base import Batch
from mpiinfer.results.files import write_whole, writing
from mpiinfer.resume.identity import device_kind, inputs_digest
from mpiinfer.resume.journal import Journal, Payload, Piece, PieceFile, open_pieces
from mpiinfer.resume.output import ResumableOutput
from mpiinfer.rows.arrays import Ranges
from mpiinfer.support.console import Progress
from mpiinfer.support.folders import stamp
from mpiinfer.support.threads import Prefetcher
from mpiinfer.support.timing import Phase

if TYPE_CHECKING:
    from mpiinfer.job.parts import PartSeries

_LISTEN_SECONDS = 0.01  # between looks for a message from another rank
_POLL_SECONDS = 0.001
_LAST_POSTS_PER_RANK = 16


def open_sink(job: Job) -> "Sink":
    return RootSink(job) if job.world.is_root else WorkerSink(job)


class Sink(ABC):
    """Use it in a `with` block. Leaving that waits until the root has finished the files."""

    _timeout = _LISTEN_SECONDS

    def __init__(self, job: Job) -> None:
        self._job, self._world, self._clock = job, job.world, job.clock
        self._has_parts = job.config.output_suffix == FOLDER
        self._parts: PartSeries | None = None
        self.invalid_rows = 0
        self.resumed_in_fp32: list[str] = []  # kinds of device; `missing_rows` sets it
        self._backlog: Backlog | None = None  # while it scores
        self._grant: Grant | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error is None:
            self._world.wait_for_root()
        elif self._parts:
            self._parts.discard()

    def put(self, batch: Batch) -> None:
        """Encode a batch as a piece of the results file, and store it."""
        count, model = len(batch.results), self._job.model
        # A resumed job must find a Python model's batches whole.
        half = count // 2 + -(count // 2) % (model.batch_rows if model.takes_columns else 1)
        size = self._job.result.bytes_of(batch.results) + sum(each.nbytes for each in batch.kept)
        if 0 < half < count and size > MESSAGE_BYTES:
            self.put(batch.cut(0, half))
            self.put(batch.cut(half, count))
            return
        with self._clock.phase("write"):
            if self._job.config.top and model.takes_columns:  # it may give NaN for only some
                batch.results[np.isnan(batch.results).any(axis=1)] = np.nan
            invalid = self._job.result.count_missing(batch.results)
            piece = Piece(batch.start, count, invalid, *_grade(batch))
            self.invalid_rows += piece.invalid
            if self._parts:
                self._parts.put(batch, piece)
                return
            payload = self._job.writer.encode(batch)
            self._store(piece._replace(crc=piece.crc_with(payload)), payload)

    def missing_rows(self) -> Ranges | None:
        """The job's rows that are not on disk yet. None if it is complete. All ranks call this."""
        with self._clock.phase("wait"):
            missing, self.resumed_in_fp32 = self._world.broadcast(None)
        if self._has_parts and missing is not None:
            self._open_parts(None)
            with self._clock.phase("wait"):
                missing = self._world.broadcast(None)
        return cast("Ranges | None", missing)

    @abstractmethod
    def begin_scoring(self, backend: Backend, rows: int) -> None:
        """Note the devices for --resume, and open the file of pieces. This is a barrier too."""

    @abstractmethod
    def scoring(self, backlog: Backlog) -> AbstractContextManager[None]:
        """Around all calls of `put_all` and `more_rows`."""

    def put_all(self, own: Prefetcher[Batch]) -> None:
        """Store this rank's batches as they come. The root stores the others' meanwhile."""
        while not own.is_done:
            self._world.check()
            if batch := own.take(0 if self._listen() else self._timeout):
                self.put(batch)
        self._finish_part()

    def more_rows(self, pace: Pace | None) -> Ranges:
        """Wait for rows that a slower rank gives up. There are none near the job's end."""
        self._grant = None
        self._tell_root(Idle(self._world.rank, pace))
        while not self._grant:
            if not self._listen():
                self._pause("wait")
        return self._grant.ranges

    def await_the_rest(self) -> None:
        """Finish this rank's pieces. The root stores the others' until no row is missing."""
        self._finish_part()

    def commit(
        self, measured: Measurement, ranks: list[RankRecord], hosts: list[HostAssignment]
    ) -> JobRecord | None:
        """On the root, move the results and the timing record into place, and return the record."""
        return None

    @abstractmethod
    def _store(self, piece: Piece, payload: Payload | None = None) -> None:
        """A part has no payload: it is on the disk already."""

    def _open_parts(self, journal: Journal | None) -> list[Piece]:
        """All ranks find the root's folder, and check any resumed parts for damage."""
        from mpiinfer.job.parts import PartSeries

        world, damaged = self._world, []
        with self._clock.phase("wait"):
            folder, pieces = world.broadcast(journal and (journal.folder, list(journal.pieces())))
        with self._clock.phase("setup"):
            self._parts = PartSeries(self._job, folder, self._store)
            for piece in pieces[world.rank :: world.size]:
                world.check()
                damaged += [] if self._parts.folder.is_intact(piece) else [piece]
        with self._clock.phase("wait"):
            return [piece for found in world.gather(damaged) for piece in found]

    def _finish_part(self) -> None:
        if self._parts:
            with self._clock.phase("write"):
                self._parts.finish()

    @abstractmethod
    def _listen(self) -> bool:
        """Deal with a message, if one has come."""

    @abstractmethod
    def _tell_root(self, message: Idle | Offer) -> None: ...

    def _obey(self, message: Ask | Grant) -> None:
        if isinstance(message, Grant):
            self._grant = message
        else:
            assert self._backlog
            self._tell_root(Offer(self._world.rank, self._backlog.give_away(message.pace)))

    def _pause(self, phase: Phase) -> None:
        self._world.check()
        with self._clock.phase(phase):
            time.sleep(_POLL_SECONDS)


class WorkerSink(Sink):
    """Sends pieces to the root. On the root's host it writes their payloads itself."""

    _file: PieceFile | None = None

    def begin_scoring(self, backend: Backend, rows: int) -> None:
        self._world.gather((_device(backend), rows))
        path, self._job.writer.places = self._world.broadcast(None)
        if self._world.machine.first_rank == 0 and not self._parts:
            with suppress(OSError):  # a container may not show the file
                self._file = open_pieces(path, self._job.writer, create=False)

    @contextmanager
    def scoring(self, backlog: Backlog) -> Iterator[None]:
        self._backlog = backlog
        try:
            yield
        except Mismatch as error:  # the root must drop this rank's pieces, and then stop the job
            self._world.post(error)
            while True:  # until the root's alarm
                self._world.receive(0)
        if self._file:
            with writing(self._job.config.output):  # NFS may report a full disk only now
                self._file.close()

    def _store(self, piece: Piece, payload: Payload | None = None) -> None:
        if self._file and payload is not None:
            with writing(self._job.config.output):
                piece = self._file.write(piece, payload, self._job.writer.offset(piece.start))
        with self._clock.phase("gather"):
            sent = None if self._file or payload is None else bytes(payload)
            self._world.post((piece, sent, self._world.rank))

    def _listen(self) -> bool:
        if has_message := self._world.has_message():
            self._obey(self._world.receive(0))
        return has_message

    def _tell_root(self, message: Idle | Offer) -> None:
        self._world.post(message)


class RootSink(Sink):
    """Owns the results file. It writes each piece as it comes, and holds none in memory."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._output = ResumableOutput(
            job.config,
            job.identity,
            job.writer,
            job.inputs.count,
            job.results_format.is_folder,
            job.model.first_answers,
        )
        self._inbox: deque[Ask | Grant] = deque()  # from its own dispatcher
        self._dispatcher: Dispatcher | None = None
        self._bar: Progress | None = None
        self._copy = os.environ.get(RECORD_COPY)  # for a sweep, which must see if the files change
        read = [*job.files, *filter(Path.is_dir, job.config.inputs)] if self._copy else []
        self._stamps = {str(path.absolute()): stamp(path) for path in read}

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error:
            self._output.give_up(error)
        super().__exit__(kind, error, trace)

    def missing_rows(self) -> Ranges | None:
        with self._clock.phase("setup"):
            missing = self._output.missing_rows()
            self.resumed_in_fp32 = self._output.resumed_in_fp32()
        with self._clock.phase("wait"):
            self._world.broadcast((missing, self.resumed_in_fp32))
        if self._has_parts and missing is not None:
            missing = self._output.recompute(self._open_parts(self._output.journal))
            with self._clock.phase("wait"):
                self._world.broadcast(missing)
        return missing

    def begin_scoring(self, backend: Backend, rows: int) -> None:
        devices, shares = zip(*self._world.gather((_device(backend), rows)), strict=True)
        self._output.use_devices(set(devices))
        self._dispatcher = Dispatcher(list(shares), self._send)
        self._world.broadcast((self._output.journal.pieces_path, self._job.writer.places))

    @contextmanager
    def scoring(self, backlog: Backlog) -> Iterator[None]:
        assert self._dispatcher
        self._backlog = backlog
        try:
            with Progress(self._job.inputs.count, "rows", self._output.resumed_rows) as self._bar:
                yield
                while self._dispatcher.unreleased:  # each rank's pieces come before its last word
                    if not self._listen():
                        self._pause("wait")
        except BaseException as error:
            self._dispatcher = None
            self._salvage(error)
            raise

    def await_the_rest(self) -> None:
        super().await_the_rest()
        while self._output.journal.rows < self._job.inputs.count:
            if not self._collect():
                self._pause("gather")

    def commit(
        self, measured: Measurement, ranks: list[RankRecord], hosts: list[HostAssignment]
    ) -> JobRecord:
        job, output = self._job, self._output
        # A benchmark read all its rows at the start.
        if job.config.is_streamed and inputs_digest(job.inputs) != job.identity["the inputs"]:
            raise InputError(
                f"{job.inputs.name}: it changed during the job, so no results were written; "
                "run the job again once the inputs are finished"
            )
        if output.journal.total().invalid == job.inputs.count:
            raise no_answer(job, ranks)
        with self._clock.phase("write"):
            output.join()
        ranks[0].seconds["write"] = self._clock.seconds["write"]
        record = job_record(job, measured, ranks, hosts, output)
        output.publish(to_json(record))
        if self._copy:
            write_whole(Path(self._copy), to_json(vars(record) | {"files": self._stamps}))
        return record

    def _store(self, piece: Piece, payload: Payload | None = None) -> None:
        self._add(piece, payload, 0)

    def _add(self, piece: Piece, payload: Payload | None, rank: int) -> None:
        self._output.add(piece, payload)
        if self._dispatcher:
            self._dispatcher.note_progress(rank, piece.rows)

    def _listen(self) -> bool:
        if self._bar:
            self._bar.show(self._output.journal.rows)
        if self._inbox:
            self._obey(self._inbox.popleft())
            return True
        return self._collect()

    def _tell_root(self, message: Idle | Offer) -> None:
        if self._dispatcher:
            self._dispatcher.handle(message)

    def _send(self, rank: int, message: Ask | Grant) -> None:
        self._world.send(message, rank) if rank else self._inbox.append(message)

    def _collect(self) -> bool:
        """Write another rank's piece if one has come, or raise what it posted instead."""
        if not self._world.has_post():
            return False
        with self._clock.phase("gather"):
            post = self._world.take_post()
        if isinstance(post, Mismatch):
            raise post
        if isinstance(post, Idle | Offer):
            self._tell_root(post)
            return True
        piece, payload, rank = post
        if payload is not None:  # a rank that posts a payload spins until the root looks
            self._timeout = _POLL_SECONDS
        with self._clock.phase("write"):
            self._add(piece, payload, rank)
        return True

    def _salvage(self, error: BaseException) -> None:
        """After a failure, keep what other ranks have finished, but nothing of a faulty device."""
        mismatches = [error] if isinstance(error, Mismatch) else []
        with suppress(OutputError):
            for _ in range(_LAST_POSTS_PER_RANK * self._world.size):
                try:
                    self._collect()
                except Mismatch as another:
                    mismatches.append(another)
        if mismatches:  # that matters more to the user than whatever else ended the job
            self._output.journal.forget([rows for each in mismatches for rows in each.ranges])
            raise mismatches[0]


def _device(backend: Backend) -> tuple[str, int]:
    return device_kind(backend.gpu is not None, backend.precision), backend.startup_digest


def _grade(batch: Batch) -> tuple[int, int]:
    """How many rows have a true label, and how many of those were predicted right."""
    if not batch.labels:
        return 0, 0
    predicted, true = batch.labels
    is_labelled = true != UNLABELLED
    return int(is_labelled.sum()), int((is_labelled & (predicted == true)).sum())
