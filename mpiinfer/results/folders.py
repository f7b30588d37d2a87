"""Folders of results: they appear whole or not at all, and replace only earlier results."""

import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mpiinfer.errors import InputError, OutputError
from mpiinfer.results.files import temporary_beside, writing
from mpiinfer.support.folders import files_below

IsOwn = Callable[[Path], bool]
_FOREIGN = (
    "it is not a folder of mpiinfer's results, or was changed since, so it is not replaced; "
    "remove it, or name another with -o"
)


def check_folder(path: Path, report: Path, is_own: IsOwn) -> None:
    """Refuse now what could not be written after the work."""
    folder = Path(os.path.realpath(path))
    try:
        if not _may_replace(folder, is_own):
            raise InputError(f"{path}: {_FOREIGN}")
        if folder.is_mount() or Path.cwd().is_relative_to(folder):
            raise InputError(
                f"{path}: it is a mount point or the working folder, which cannot be replaced; "
                "name a new folder within it with -o"
            )
        if folder.exists() and not os.access(folder, os.W_OK):
            raise InputError(f"{path}: it is read-only, or another user's; name another with -o")
        (trial := temporary_beside(path, secrets.token_hex(8))).mkdir()
        trial.rmdir()
    except OSError as error:
        raise InputError(
            f"{path}: cannot write there ({error.strerror}); name another folder with -o"
        ) from None
    if Path(os.path.realpath(report)).is_relative_to(folder):
        raise InputError(f"{report}: it would lie among the results; give --report another file")


def sync_folder(folder: Path) -> None:
    for path in files_below(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def move_folder_into_place(folder: Path, name: Path, is_own: IsOwn) -> None:
    """Earlier results end up beside `folder`: no rename can replace a folder that has files."""
    target, earlier = Path(os.path.realpath(name)), folder.with_name("earlier")
    with writing(name):
        if not _may_replace(target, is_own):  # it may have come during the job
            raise OutputError(f"{name}: {_FOREIGN}")
        if target.exists():
            folder.chmod(target.stat().st_mode)
            remove(earlier)
            target.rename(earlier)
        try:
            folder.rename(target)
        except BaseException:
            with suppress(OSError):
                earlier.rename(target)
            raise


def remove(path: Path) -> None:
    """A file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _may_replace(folder: Path, is_own: IsOwn) -> bool:
    return not folder.exists() or (
        folder.is_dir() and (not any(folder.iterdir()) or is_own(folder))
    )
