"""What the faults are made of. A patch fails if the name that it replaces is gone."""

import os
import pkgutil
import resource
import signal
import threading
import time
from pathlib import Path
from unittest.mock import patch

RANK = int(os.environ.get("PMI_RANK") or os.environ.get("PMIX_RANK") or 0)


def replace_attribute(owner, name, value):
    patch.object(owner, name, value).start()


def around(owner, name):
    """The decorated function runs in place of `owner.name`, and gets the original first."""
    original = getattr(owner, name)
    return lambda wrapper: replace_attribute(
        owner, name, lambda *a, **k: wrapper(original, *a, **k)
    )


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.005)


def signal_file(name):
    """Beside the job's folder, which tests require to stay as it was."""
    return Path(f"{Path.cwd()}.{name}")


def hang():
    threading.Event().wait()


def kill_this_rank():
    os.kill(os.getpid(), signal.SIGKILL)


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def call(name, *arguments, **options):
    """A fault by its name, as in "sizes.small_pieces"."""
    pkgutil.resolve_name(f"{__package__}.{name}")(*arguments, **options)
