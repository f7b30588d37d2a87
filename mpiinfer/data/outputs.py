"""Files that appear whole or not at all."""

import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mpiinfer.errors import InputError, OutputError


def check_outputs(results: Path, report: Path) -> None:
    """Refuse now what could not be written after the work."""
    if os.path.realpath(results) == os.path.realpath(report):
        raise InputError(f"{report}: named for the results too; give --report another file")
    check_writable(results, "-o")
    check_writable(report, "--report")


def check_writable(path: Path, option: str) -> None:
    remedy = f"name another file with {option}"
    try:
        if path.exists():
            if not path.is_file():
                raise InputError(f"{path}: not an ordinary file; {remedy}")
            if not _may_replace(path):
                raise InputError(f"{path}: it is read-only, or another user's; {remedy}")
        trial = temporary_beside(path, secrets.token_hex(8))
        trial.touch(exist_ok=False)
        trial.unlink()
    except OSError as error:
        raise InputError(f"{path}: cannot write there ({error.strerror}); {remedy}") from None


def check_apart(results: Path, report: Path, inputs: Sequence[Path]) -> None:
    for path, option in ((results, "-o"), (report, "--report")):
        if path.exists() and _is_among(path, inputs):
            raise InputError(f"{path}: it is one of the job's inputs; name another with {option}")


@contextmanager
def writing(name: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"{name}: writing failed ({error.strerror or error}); "
            "free some space or write elsewhere"
        ) from None


@contextmanager
def settled(path: Path, name: Path, keep: bool = False) -> Iterator[BinaryIO]:
    """A file that is to become `name`. It is on disk when the block ends."""
    with writing(name), path.open("r+b" if keep else "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def move_into_place(path: Path, name: Path) -> None:
    with writing(name):
        with suppress(FileNotFoundError):
            path.chmod(name.stat().st_mode)
        path.replace(os.path.realpath(name))


def write_whole(name: Path, content: bytes) -> None:
    staged = temporary_beside(name, secrets.token_hex(8))
    try:
        with settled(staged, name) as file:
            file.write(content)
        move_into_place(staged, name)
    finally:
        with suppress(OSError):
            staged.unlink()


def temporary_beside(path: Path, token: str) -> Path:
    """Beside a link's target, so that the link survives and the rename is atomic."""
    return Path(os.path.realpath(path)).with_name(f".mpiinfer-{token}.tmp")


def _is_among(path: Path, others: Sequence[Path]) -> bool:
    """One stat a file: a folder may hold very many tensors, on a slow file system."""
    own = path.stat()
    for other in others:
        with suppress(OSError):  # reading it reports that, with its own name
            if os.path.samestat(own, other.stat()):
                return True
    return False


def _may_replace(path: Path) -> bool:
    """In a sticky folder such as /tmp, only an owner may replace even a writable file."""
    folder = path.resolve().parent.stat()
    owners = (0, path.stat().st_uid, folder.st_uid)
    is_guarded = folder.st_mode & stat.S_ISVTX and os.geteuid() not in owners
    return os.access(path, os.W_OK) and not is_guarded
