"""Faults: other arguments and surroundings."""

import atexit
import os
import resource
import socket
import sys
from pathlib import Path

from tests.support.faults.patching import RANK, call, replace_attribute


def replace_word_on_rank_1(old, new):
    if RANK == 1:
        sys.argv[sys.argv.index(old)] = new


def add_words_on_rank_1(*words):
    if RANK == 1:
        sys.argv += words


def on_host(host, fault, *arguments):
    if os.uname().nodename == host:
        call(fault, *arguments)


def together(*calls):
    """Each call is a fault's name and its arguments."""
    for name, *arguments in calls:
        call(name, *arguments)


def change_folder(folder):
    os.chdir(folder)


def name_the_host(name):
    replace_attribute(socket, "gethostname", lambda: name)


def set_machines(settings_by_rank):
    os.environ["STANDIN_MACHINE"] = settings_by_rank[RANK]


def hide_cupy():
    sys.modules["cupy"] = None


def pretend_runtime_has_cuda():
    """At its exit each rank writes the device that it asked for to the file `device-RANK`."""
    from tests.support.runtime_standin import pretend_cuda

    given = pretend_cuda(replace_attribute)
    atexit.register(lambda: Path(f"device-{RANK}").write_text(given[0]["device_id"]))


def emulate_bf16(library, variant):
    from tests.support.bf16 import emulating

    emulating(library, variant).start()


def cap_memory(trial_seconds):
    """At 1 GB, and with so long for a model's trial."""
    from mpiinfer.backends.onnxruntime import session

    replace_attribute(session, "TRIAL_SECONDS", trial_seconds)
    resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))


def offer_no_bf16():
    from mpiinfer.support.resources import native

    replace_attribute(native(), "bf16_choice", lambda: ("", "the system refused AMX"))


def set_cuda_driver(is_installed):
    from mpiinfer.devices import discovery

    replace_attribute(discovery, "_has_cuda_driver", lambda: is_installed)


def set_host_memory(size):
    from mpiinfer.job import benchmark

    replace_attribute(benchmark, "memory_bytes", lambda: size)


def fill_standard_output():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def add_to_stderr_at_exit(line):
    atexit.register(os.write, 2, f"{line}\n".encode())


def print_peak_memory(chunk_bytes=None):
    from mpiinfer.backends import base

    atexit.register(lambda: os.write(1, Path("/proc/self/status").read_bytes()))
    if chunk_bytes:
        replace_attribute(base, "_CHUNK_BYTES", chunk_bytes)
