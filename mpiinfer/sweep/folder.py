"""What a sweep keeps for an experiment: its log, its timing record, and a mark once it is done."""

import fcntl
import hashlib
import json
import math
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpiinfer.errors import InputError
from mpiinfer.report.record import JobRecord, to_json
from mpiinfer.report.stored import MAX_MIB, read_run
from mpiinfer.results.files import ForeignFile, Signature, write_whole, writing
from mpiinfer.support.console import Say
from mpiinfer.support.folders import stamp
from mpiinfer.sweep.plan import Experiment

FORMAT = 1
_OUR_LOG = Signature(rb"\$ ")  # a log begins with its command
# Only a sweep's copy of a record has a label, and that is its last field.
_OUR_RECORD = Signature(rb'(?s)\{\s*"schema":.*"label":', size=MAX_MIB * 2**20)
_OUR_MARK = Signature(rb'\{\s*"format":')


class Files:
    def __init__(self, folder: Path, experiment: Experiment) -> None:
        self._experiment, stem = experiment, _stem(experiment.label)
        self.log, self.record = folder / f"{stem}.log", folder / f"{stem}.timing.json"
        # Its own for each try: the job of a sweep that was killed may still write one.
        self.new_record = folder / f".new-{secrets.token_hex(8)}"
        self._mark = folder / f"{stem}.done"

    def finished(self) -> tuple[bool, JobRecord | None]:
        """Whether it is done, and its record. Not if its command or its job's files changed."""
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            mark = json.loads(self._mark.read_bytes())
            if (mark["format"], mark["command"]) == (FORMAT, self._experiment.words):
                record = read_run(self.record).record if mark["has_record"] else None
                if not (record and _has_changed(mark.get("files"), record)):
                    return True, record
        return False, None

    def begin(self, say: Say) -> None:
        """Make way for a new try. A finished one's files stay, under names ending in .old."""
        outputs = {self.log: _OUR_LOG, self.record: _OUR_RECORD, self._mark: _OUR_MARK}
        for path, signature in outputs.items():
            _make_way(path, signature, say)
        if not (self._mark.exists() or self.record.exists()):
            return
        with writing(self.log):
            self._mark.unlink(missing_ok=True)
            for path in filter(Path.exists, (self.log, self.record)):
                _make_way(old := Path(f"{path}.old"), outputs[path], say)
                path.replace(old)

    def finish(self) -> JobRecord | None:
        record, (_, label, words), files = None, self._experiment, None
        if self.new_record.exists():
            stored = json.loads(self.new_record.read_bytes()) | {"label": label}
            files = stored.pop("files", None)
            write_whole(self.record, to_json(stored))
            self.new_record.unlink()
            record = read_run(self.record).record
        mark = {"format": FORMAT, "label": label, "command": words, "has_record": bool(record)}
        mark["files"] = files
        write_whole(self._mark, to_json(mark))
        return record


def other_records(folder: Path, experiments: list[Experiment]) -> list[str]:
    planned = {Files(folder, experiment).record for experiment in experiments}
    return sorted(path.name for path in set(folder.glob("*.timing.json")) - planned)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise InputError(
            f"{folder}: cannot write there ({error.strerror}); name another folder with -o"
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"{folder}: another sweep is using it; wait for that one, or name another with -o"
            ) from None
        except OSError:  # a file system with no locks
            pass
        for stray in folder.glob(".new-" + "[0-9a-f]" * 16):
            with suppress(OSError):
                stray.unlink()
        yield


def _has_changed(files: dict[str, list[int]] | None, record: JobRecord) -> bool:
    """A file that is gone, or is on another host, has not changed: the row could not run again."""
    if files is not None:
        paths = (Path(name) for name in files)
        return any(list(stamp(path)) != files[str(path)] for path in paths if path.exists())
    # The marks of 0.1.0 list no files.
    began = record.start_time.timestamp() if record.start_time else math.inf
    paths = (Path(name) for name in (record.model, *record.input_paths))
    return any(path.stat().st_mtime > began for path in paths if path.is_file())


def _make_way(path: Path, ours: Signature, say: Say) -> None:
    if foreign := ForeignFile.at(path, ours):
        foreign.move_aside()
        say(foreign.note)


def _stem(label: str) -> str:
    """The start of its files' names. Stored sweeps are found by it, so it must never change."""
    plain = re.sub(r"[^A-Za-z0-9_.=+-]+", "_", label).lstrip("._-")[:80]
    if plain == label:
        return label
    return f"{plain or 'run'}-{hashlib.sha256(label.encode()).hexdigest()[:8]}"
