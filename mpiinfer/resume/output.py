"""The root's results file: from the pieces that an interrupted job left, to the final rename."""

import filecmp
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpiinfer.config import FOLDER, PRECISIONS, JobConfig
from mpiinfer.errors import BAD_INPUT, InputError, OutputError, exit_status
from mpiinfer.results import files, folders
from mpiinfer.results.base import Writer
from mpiinfer.resume.identity import Identity, device_kind, differences, digest_of
from mpiinfer.resume.journal import (
    FORMAT,
    Journal,
    Payload,
    Piece,
    PieceFile,
    PieceStore,
    open_pieces,
)
from mpiinfer.resume.parts import PartFolder
from mpiinfer.rows.arrays import Ranges
from mpiinfer.rows.records import are_stored_forms_near
from mpiinfer.support.console import say
from mpiinfer.support.folders import stamp

LOCK_TIMEOUT_SECONDS = 5.0  # the root of a job that was just killed may still be going
_ANSWERS = "first_answers"  # in a journal and in a timing record
_LITTLE_WORK_SECONDS = 30.0
_OUR_RECORD = files.Signature(rb'\{\s*"schema":')


class ResumableOutput:
    def __init__(
        self,
        config: JobConfig,
        identity: Identity,
        writer: Writer,
        count: int,
        is_folder: bool,
        first_answers: str | None = None,
    ) -> None:
        self._first_answers = {_ANSWERS: first_answers} if first_answers else {}
        self._is_folder = is_folder
        self._config, self._identity = config, identity
        self._writer, self._count = writer, count
        self._results = Path(os.path.realpath(config.output))
        self._journal: Journal | None = None
        self._file: PieceFile | None = None
        self._parts: PartFolder | None = None  # in place of that file, for -o DIR/
        self._is_resumable = config.is_streamed
        self._is_report_a_stream = files.descriptor_of(config.report) is not None
        self._began = time.monotonic()
        self._foreign_files: list[files.ForeignFile] = []
        self.resumed_rows = 0
        self.notes: list[str] = []
        self.digest = ""  # of the joined file, to tell it from any other job's
        self.stamp = ""  # of its size and date alone, to tell later that it is unchanged

    @property
    def journal(self) -> Journal:
        """Created on first use, so that a job that never gets far leaves nothing."""
        if self._journal is None:
            with files.writing(self._config.output):
                self._journal = Journal.begin(self._results, self._identity, **self._first_answers)
                self._open_pieces(self._journal)
        return self._journal

    def missing_rows(self) -> Ranges | None:
        """The rows to compute, or None if the job that is to be resumed had finished."""
        if not self._is_resumable:
            if self._config.resume:
                several = "repeats" if self._config.repeat > 1 else "iterations"
                self.notes.append(f"--resume: several {several} are one measurement, so all ran")
            return [(0, self._count)]
        others = self._other_journals()
        try:
            if not self._config.resume:
                self._start_over(others)
            elif self._has_finished(others):
                return None
            else:
                self._resume(others)
        finally:
            for other in others:
                if other is not self._journal:
                    other.close()
        return self.journal.missing(self._count)

    def recompute(self, damaged: list[Piece]) -> Ranges:
        """Drop these of the resumed pieces, and return the rows that are then missing."""
        if damaged:
            self.journal.forget([(piece.start, piece.start + 1) for piece in damaged])
            self.resumed_rows = self.journal.rows
        return self.journal.missing(self._count)

    def resumed_in_fp32(self) -> list[str]:
        """Of "cpu" and "cuda", those on which the interrupted job computed in fp32 alone.

        It may have asked for a precision that its release, or its host, did not offer.
        """
        earlier = {kind for kind, _ in self._journal.devices} if self._journal else set()
        return [
            name
            for name, is_gpu in (("cpu", False), ("cuda", True))
            if earlier & {device_kind(is_gpu, precision) for precision in PRECISIONS}
            == {device_kind(is_gpu, "fp32")}
        ]

    def use_devices(self, devices: set[tuple[str, int]]) -> None:
        """Note each device's kind and start-up digest. Refuse to resume on another kind."""
        earlier = {(kind, digest) for kind, digest in self.journal.devices}
        kinds, earlier_kinds = ({kind for kind, _ in each} for each in (devices, earlier))
        if 0 < self.resumed_rows < self._count:
            if kinds.isdisjoint(earlier_kinds):
                raise InputError(
                    f"{self._config.output}: the interrupted job ran on {min(earlier_kinds)}, and "
                    f"this one on {min(kinds)}, whose last bits differ; "
                    "resume on that kind of device, or leave --resume out to start over"
                )
            if not devices <= earlier:
                self.notes.append(
                    "the resumed rows came from another device or release, whose last bits differ"
                )
        with files.writing(self._config.output):
            self.journal.add_devices(sorted(devices - earlier))

    def add(self, piece: Piece, payload: Payload | None) -> None:
        """Add a finished piece. It has no payload if its rank has written that itself."""
        journal = self.journal
        with files.writing(self._config.output):
            if self._parts:
                self._parts.admit(piece)
            elif payload is not None:
                assert self._file
                piece = self._file.write(piece, payload, self._writer.offset(piece.start))
            journal.add(piece)

    def join(self) -> None:
        """Put the pieces together, still under a hidden name."""
        journal, path = self.journal, self._joined
        assert not journal.missing(self._count), "rows are missing, or there twice"
        name, is_in_place = self._config.output, self._writer.writes_in_place
        payloads = map(self._payload, () if is_in_place else journal.pieces())
        if self._parts:  # which their ranks have synced
            with files.writing(name):
                self._parts.keep_only(journal.pieces())
                self._writer.join_folder(path, payloads)
        elif self._is_folder:
            with files.writing(name):
                folders.remove(path)
                self._writer.join_folder(path, payloads)
                folders.sync_folder(path)
        else:
            with files.synced_file(path, name, keep=is_in_place) as file:
                self._writer.join(file, payloads)
        self.digest, self.stamp = self._finished_digest(path), digest_of(stamp(path))
        for name in self._config.default_outputs:
            is_ours = _OUR_RECORD if name == self._config.report else self._is_replaceable
            if foreign := files.ForeignFile.at(name, is_ours):
                self._foreign_files.append(foreign)
                self.notes.append(foreign.note)

    def publish(self, record: bytes) -> None:
        """Write the record, and then rename the results and the record into place."""
        output, report = self._config.output, self._config.report
        staged = self._staged_record(self.journal)
        try:
            with files.synced_file(staged, report) as file:
                file.write(record)
            for foreign in self._foreign_files:
                foreign.move_aside()
            if self._is_folder:
                folders.move_folder_into_place(self._joined, output, self._writer.is_own)
            else:
                files.move_into_place(self._joined, output)
        except Exception:
            staged.unlink(missing_ok=True)
            raise
        if self._is_report_a_stream:
            files.write_whole(report, record)
        else:
            files.move_into_place(staged, report)
        self._remove(self.journal)
        self._journal = None
        for other in Journal.beside(self._results) if self._is_resumable else ():
            self._remove(other) if _is_abandoned(other) else other.close()

    def give_up(self, error: BaseException) -> None:
        """After a failure, keep what can be resumed, and add that to the error's message."""
        if not (journal := self._journal):
            return
        # Mending bad input mostly changes the job, which could then not use what is kept.
        is_bad_input = exit_status(error) == BAD_INPUT
        is_little = not self.resumed_rows and time.monotonic() - self._began < _LITTLE_WORK_SECONDS
        if not (self._is_resumable and journal.rows) or (is_bad_input and is_little):
            self._remove(journal)
            return
        if not self._writer.writes_in_place:
            with suppress(OSError):
                folders.remove(self._joined)
        if not is_bad_input:
            error.add_note(f"{journal.rows:,} of {self._count:,} rows are kept for --resume")
        journal.close()

    @property
    def _joined(self) -> Path:
        return self.journal.results_path(self._writer.writes_in_place)

    def _staged_record(self, journal: Journal) -> Path:
        beside = self._results if self._is_report_a_stream else self._config.report
        return files.temporary_beside(beside, journal.token)

    def _is_replaceable(self, results: Path) -> bool:
        """Whether a job's record shows them to be untouched, or the new results are the same."""
        records = {results.with_suffix(".timing.json")}
        records |= set() if self._is_report_a_stream else {self._config.report}
        stamps = [_field_in(record, "results_stamp") for record in records]
        return digest_of(stamp(results)) in stamps or filecmp.cmp(results, self._joined, False)

    def _open_pieces(self, journal: Journal) -> PieceStore:
        if self._config.output_suffix == FOLDER:
            self._parts = PartFolder(journal.folder, self._count)
            self._parts.begin()
            return self._parts
        self._writer.lay_out(journal.pieces_path)
        self._file = open_pieces(journal.pieces_path, self._writer, create=True)
        return self._file

    def _payload(self, piece: Piece) -> bytes:
        if not self._file or (payload := self._file.read(piece)) is None:
            raise OutputError(f"{self.journal.pieces_path}: it was damaged on disk; check the disk")
        return payload

    def _other_journals(self) -> list[Journal]:
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while True:
            others = Journal.beside(self._results)
            is_blocked = any(other.is_in_use and self._is_same(other) for other in others)
            if not (self._config.resume and is_blocked):
                return others
            for other in others:
                other.close()
            if time.monotonic() > deadline:
                raise InputError(
                    f"{self._config.output}: a job that is still running is working on it; "
                    "wait for that job, or end it, before you resume"
                )
            time.sleep(0.1)

    def _start_over(self, others: list[Journal]) -> None:
        """Start over. The furthest journal stays until the end, in case --resume was forgotten."""
        name = self._config.output
        if any(other.is_in_use for other in others):
            say(f"{name}: another job is writing it too, and the later to finish will replace it")
        left = sorted((o for o in others if not o.is_in_use), key=lambda other: other.rows)
        if left and left[-1].rows:
            say(
                f"{name}: starting over, though an interrupted job finished {left.pop().rows:,} "
                "rows; to use those, stop this job and add --resume"
            )
        for other in filter(_is_abandoned, left):
            self._remove(other)

    def _has_finished(self, others: list[Journal]) -> bool:
        """Whether the job was done. If it was killed between its two renames, make the second."""
        if self._is_report_a_stream:  # which cannot be read back
            return False
        same = list(filter(self._is_same, others))
        report = self._config.report
        try:
            digest = self._finished_digest(self._results)
        except OSError:
            return False
        for other in same:
            if _field_in(staged := self._staged_record(other), "finished_digest") == digest:
                files.move_into_place(staged, report)
        is_done = not same or any(other.rows == self._count for other in same)
        if not is_done or _field_in(report, "finished_digest") != digest:
            return False
        self._require_same_answers(_field_in(report, _ANSWERS))
        for other in filter(_is_abandoned, same):
            self._remove(other)
        return True

    def _resume(self, others: list[Journal]) -> None:
        name = self._config.output
        stopped = [other for other in others if other.head and not other.is_in_use]
        if not stopped:
            self.notes.append("--resume: no interrupted job was found, so all rows were computed")
            return
        best = max(stopped, key=lambda other: (self._is_same(other), other.rows))
        if best.head.get("format") != FORMAT:
            raise InputError(
                f"{best.folder}: a later release wrote it, in format {best.head.get('format')}; "
                "upgrade mpiinfer, or leave --resume out to start over"
            )
        if changed := differences(best.head.get("job", {}), self._identity):
            dated = " (a file's date counts)" if "the inputs" in changed else ""
            # The user may never have typed it: an earlier release had another default.
            then = best.head.get("job", {}).get("--precision")
            is_all = len(changed) == 1 and changed[0].startswith("--precision")
            raise InputError(
                f"{name}: {' and '.join(changed)} changed since the job was interrupted{dated}; "
                f"resume with {f'--precision {then}' if is_all else 'what it had'}, "
                "or leave --resume out to start over"
            )
        self._require_same_answers(best.head.get(_ANSWERS))
        with files.writing(name):
            best.take_over(self._open_pieces(best))
        self._journal, self.resumed_rows = best, best.rows

    def _require_same_answers(self, earlier: str | None) -> None:
        now = self._first_answers.get(_ANSWERS)
        if now and not (earlier and are_stored_forms_near(earlier, now)):
            raise InputError(
                f"{self._config.output}: {self._config.model} now gives its first rows other "
                "answers than before, so its weights changed, or it is random; "
                "restore or seed it, or leave --resume out to start over"
            )

    def _is_same(self, other: Journal) -> bool:
        is_readable = other.head.get("format") == FORMAT
        return is_readable and not differences(other.head.get("job", {}), self._identity)

    def _finished_digest(self, results: Path) -> str:
        return digest_of([self._identity, stamp(results)])

    def _remove(self, journal: Journal) -> None:
        if self._file and journal is self._journal:
            self._file.close()
        with suppress(OSError):
            self._staged_record(journal).unlink()
        journal.remove()


def _is_abandoned(other: Journal) -> bool:
    """Only a lock proves that no job uses it. A later release's journal is left alone."""
    return other.is_locked and other.head.get("format", FORMAT) == FORMAT


def _field_in(record: Path, name: str) -> Any:
    with suppress(OSError, ValueError, AttributeError):
        return json.loads(record.read_bytes()).get(name)
