"""Files that appear whole or not at all, and that destroy none that the user did not name."""

import fcntl
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mpiinfer.errors import InputError, OutputError

_STANDARD_ERROR = 2
_MAX_LINKS = 40  # in a chain, as in Linux


def check_outputs(results: Path, report: Path, was_launched: bool = False) -> None:
    """Refuse now what could not be written after the work."""
    if os.path.realpath(results) == os.path.realpath(report):
        raise InputError(f"{report}: named for the results too; give --report another file")
    check_writable(results, "-o")
    check_report(report, was_launched)


def check_report(report: Path, was_launched: bool) -> None:
    if (descriptor := descriptor_of(report)) is None:
        check_writable(report, "--report")
    elif not _is_open_for_writing(descriptor):
        raise InputError(f"{report}: it is not open for writing; name another file with --report")
    elif was_launched and descriptor > _STANDARD_ERROR and not report.is_file():
        raise InputError(f"{report}: it may be the launcher's own; give --report /dev/stdout")


def check_writable(path: Path, option: str) -> None:
    remedy = f"name another file with {option}"
    try:
        if _link_to_open_file(path):
            raise InputError(f"{path}: it stands for an open stream, and is no file; {remedy}")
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
    """Refuse an output that would replace an input."""
    for path, option in ((results, "-o"), (report, "--report")):
        if path.exists() and _is_among(path, inputs):
            raise InputError(f"{path}: it is one of the job's inputs; name another with {option}")
    if results.is_dir():
        folder = results.resolve()
        if inner := next((path for path in inputs if path.resolve().is_relative_to(folder)), None):
            raise InputError(f"{results}: it holds the job's input {inner}; name another with -o")


@contextmanager
def writing(name: Path) -> Iterator[None]:
    """Turn the system's errors into a message about this file."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"{name}: writing failed ({error.strerror or error}); "
            "free some space or write elsewhere"
        ) from None


@contextmanager
def synced_file(path: Path, name: Path, keep: bool = False) -> Iterator[BinaryIO]:
    """Open a file that is to become `name`. It is on disk when the block ends."""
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
    """Replace a file atomically. Append to one such as /dev/stdout, to keep the log behind it."""
    if (descriptor := descriptor_of(name)) is not None:
        with writing(name), open(descriptor, "wb", closefd=False) as stream:
            stream.write(content)
        return
    staged = temporary_beside(name, secrets.token_hex(8))
    try:
        with synced_file(staged, name) as file:
            file.write(content)
        move_into_place(staged, name)
    finally:
        with suppress(OSError):
            staged.unlink()


def temporary_beside(path: Path, token: str) -> Path:
    """A name beside any link's target, so that the link survives and the rename is atomic."""
    return Path(os.path.realpath(path)).with_name(f".mpiinfer-{token}.tmp")


def descriptor_of(path: Path) -> int | None:
    """The file descriptor, if the path stands for one of this process's open files."""
    link = _link_to_open_file(path)
    return int(link.name) if link and link.is_relative_to(os.path.realpath("/proc/self")) else None


@dataclass(frozen=True)
class Signature:
    """A pattern that one of our outputs matches within its first `size` bytes."""

    pattern: bytes
    size: int = 1024

    def __call__(self, path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(self.pattern, file.read(self.size)))


class ForeignFile(NamedTuple):
    """Someone else's file, at a name that the user left to a default."""

    path: Path
    spare_name: Path

    @classmethod
    def at(cls, path: Path, is_ours: Callable[[Path], bool]) -> "ForeignFile | None":
        """None if the name is free, or holds an earlier output."""
        if not path.is_file() or _link_to_open_file(path):
            return None
        with suppress(OSError):
            if not path.stat().st_size or is_ours(path):
                return None
        path = path.resolve() if path.is_symlink() else path
        names = (Path(f"{path}.old{number if number > 1 else ''}") for number in count(1))
        return cls(path, next(name for name in names if not os.path.lexists(name)))

    @property
    def note(self) -> str:
        return f"{self.path} was not as mpiinfer left it, so it is now {self.spare_name}"

    def move_aside(self) -> None:
        with writing(self.spare_name):
            self.path.rename(self.spare_name)


def _link_to_open_file(path: Path) -> Path | None:
    """The link in /proc that the path leads through, as /dev/stdout and /dev/fd/3 do."""
    with suppress(OSError):  # no link, so the end of the chain
        for _ in range(_MAX_LINKS):
            path = Path(os.path.realpath(path.parent), path.name)
            if re.fullmatch(r"/proc/\d+(/task/\d+)?/fd/[0-9]{1,9}", str(path)):
                return path
            path = path.parent / path.readlink()
    return None


def _is_open_for_writing(descriptor: int) -> bool:
    with suppress(OSError):
        # One that cannot be inherited was opened by Python, and not by the user's shell.
        is_readonly = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        return os.get_inheritable(descriptor) and not is_readonly
    return False


def _is_among(path: Path, others: Sequence[Path]) -> bool:
    """With one stat a file, since a slow file system may hold very many tensors."""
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
