"""Changes that a test makes inside each rank, before the command runs. See `commands.calling`.

Every change goes through `patch.object`, so it fails if the name that it patches is gone.
"""

import ast
import atexit
import ctypes
import itertools
import os
import pickle
import random
import re
import resource
import signal
import socket
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

RANK = int(os.environ.get("PMI_RANK") or os.environ.get("PMIX_RANK") or 0)


def _set(owner, name, value):
    patch.object(owner, name, value).start()


def _around(owner, name):
    """The decorated function runs in place of `owner.name`, and gets the original first."""
    original = getattr(owner, name)
    return lambda wrapper: _set(owner, name, lambda *a, **k: wrapper(original, *a, **k))


def _wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.005)


def _signal_file(name):
    """Beside the job's folder, which tests require to stay as it was."""
    return Path(f"{Path.cwd()}.{name}")


def _hang():
    threading.Event().wait()


def _kill_this_rank():
    os.kill(os.getpid(), signal.SIGKILL)


def _limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


# Other arguments and surroundings


def replace_word_on_rank_1(old, new):
    if RANK == 1:
        sys.argv[sys.argv.index(old)] = new


def add_words_on_rank_1(*words):
    if RANK == 1:
        sys.argv += words


def on_host(host, fault, *arguments):
    if os.uname().nodename == host:
        globals()[fault](*arguments)


def together(*calls):
    """Each call is a fault's name and its arguments."""
    for name, *arguments in calls:
        globals()[name](*arguments)


def change_folder(folder):
    os.chdir(folder)


def name_the_host(name):
    _set(socket, "gethostname", lambda: name)


def set_machines(settings_by_rank):
    os.environ["STANDIN_MACHINE"] = settings_by_rank[RANK]


def hide_cupy():
    sys.modules["cupy"] = None


def pretend_runtime_has_cuda():
    """At its exit each rank writes the device that it asked for to the file `device-RANK`."""
    from tests.support.runtime_standin import pretend_cuda

    given = pretend_cuda(_set)
    atexit.register(lambda: Path(f"device-{RANK}").write_text(given[0]["device_id"]))


def emulate_bf16(library, variant):
    from tests.support.bf16 import emulating

    emulating(library, variant).start()


def cap_memory(trial_seconds):
    """At 1 GB, and with so long for a model's trial."""
    from mpiinfer.models.runtime import session

    _set(session, "TRIAL_SECONDS", trial_seconds)
    resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))


def offer_no_bf16():
    from mpiinfer.resources import native

    _set(native(), "bf16_choice", lambda: ("", "the system refused AMX"))


def set_cuda_driver(is_installed):
    from mpiinfer.devices import discovery

    _set(discovery, "_has_cuda_driver", lambda: is_installed)


def set_host_memory(size):
    from mpiinfer.job import benchmark

    _set(benchmark, "memory_bytes", lambda: size)


def fill_standard_output():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def add_to_stderr_at_exit(line):
    atexit.register(os.write, 2, f"{line}\n".encode())


def print_peak_memory(chunk_bytes=None):
    from mpiinfer.backends import base

    atexit.register(lambda: os.write(1, Path("/proc/self/status").read_bytes()))
    if chunk_bytes:
        _set(base, "_CHUNK_BYTES", chunk_bytes)


# Smaller sizes and shorter waits


def small_pieces():
    """Chunks of 20 rows, each a piece of its own, and CSV in blocks of a few rows."""
    from mpiinfer.backends.base import Backend
    from mpiinfer.backends.runtime.backend import RuntimeBackend
    from mpiinfer.job import score
    from mpiinfer.readers.csv import rows

    _set(Backend, "chunk_rows", lambda *_: 20)
    _set(RuntimeBackend, "chunk_rows", lambda *_: 20)
    _set(score, "_MAX_READERS", 1)
    _set(score, "BATCH_BYTES", 1)
    _set(rows, "BLOCK_BYTES", 2000)


def small_netcdf_chunks():
    """Of two latitudes, so that the last of each level sticks out past the grid."""
    from mpiinfer.results import netcdf

    small_pieces()
    _set(netcdf, "CHUNK_BYTES", 50)


def small_messages(size):
    from mpiinfer.job import benchmark, sink

    _set(sink, "MESSAGE_BYTES", size)
    _set(benchmark, "MESSAGE_BYTES", size)


def retry_gpus_quickly():
    from mpiinfer.job import assign_gpus

    _set(assign_gpus, "RETRY_SECONDS", 0.1)


def wait_for_no_lock():
    from mpiinfer.resume import output

    _set(output, "LOCK_TIMEOUT_SECONDS", 0)


# In the timed pass


def _after_each_timed_slice(action):
    """`action` gets the slice's stats and its number, and may return other stats."""
    from mpiinfer.backends.cpu import CpuBackend

    numbers = itertools.count()

    @_around(CpuBackend, "run_resident")
    def _(run, backend, rows, first, count, wanted, out):
        stats = run(backend, rows, first, count, wanted, out)
        return (action(stats, next(numbers)) or stats) if out is None else stats


def spoil_a_timed_checksum(rank, number):
    def spoil(stats, slice_number):
        if (rank, number) == (RANK, slice_number):
            return replace(stats, checksum=stats.checksum ^ 1)

    _after_each_timed_slice(spoil)


def raise_while_timed(ranks, others_hang=False):
    def fail(*_):
        if RANK in ranks:
            raise OSError("fan fell off")
        if others_hang:
            _hang()

    _after_each_timed_slice(fail)


def raise_until_a_rank_speaks_for_the_root(ranks):
    """The others are busy until a failed rank has given up waiting for the root."""
    from mpiinfer.mpi.world import World

    @_around(World, "_take")
    def _(take, world, tag):
        value = take(world, tag)
        if world._is_outranked:
            _signal_file("claimed").touch()
        return value

    def fail(*_):
        if RANK in ranks:
            raise OSError("fan fell off")
        _wait_for_file(_signal_file("claimed"))

    _after_each_timed_slice(fail)


def kill_while_timed(rank):
    _after_each_timed_slice(lambda *_: _kill_this_rank() if rank == RANK else None)


def touch_while_timed(name):
    _after_each_timed_slice(lambda *_: Path(name).touch())


def slow_down_rank_1(seconds_by_slice):
    _after_each_timed_slice(lambda _, number: time.sleep(seconds_by_slice[number] * RANK))


def compute_at(rates, trial_values=2**25):
    """By the clock of the trial, each rank's CPU does that many inferences a second."""
    from mpiinfer.backends import base
    from mpiinfer.backends.cpu import CpuBackend
    from mpiinfer.job import calibration

    clock = SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now

    @_around(CpuBackend, "run_resident")
    def _(run, backend, rows, first, count, *rest):
        clock.now += count / rates[RANK]
        return run(backend, rows, first, count, *rest)

    _set(calibration, "time", clock)
    _set(base, "time", clock)
    _set(calibration, "_TRIAL_VALUES", trial_values)


def trial_at(rate):

    from mpiinfer.job import calibration

    _set(calibration, "_trial_rate", lambda *_: rate)


# Wrong answers and failing devices


def flip_an_untimed_bit(rank):
    from mpiinfer.backends.base import Backend

    @_around(Backend, "upload_and_predict")
    def _(upload_and_predict, backend, rows, wanted, out, check):
        answer = upload_and_predict(backend, rows, wanted, out, check)
        out.view("u4")[-1, 0] ^= rank == RANK
        return answer


def differ_on_rank_1_in_a_sampled_job():
    from mpiinfer.job import agreement

    _set(agreement, "_SEGMENTS_PER_RANK", 1)
    _around(agreement, "_digest")(lambda digest, *arguments: digest(*arguments) ^ (RANK == 1))


def flip_a_scored_bit(rows):
    """In the chunks that start at these rows, once the root has written a piece of its own."""
    from mpiinfer.job.score import Scorer
    from mpiinfer.resume.output import ResumableOutput

    small_pieces()

    @_around(ResumableOutput, "add")
    def _(add, output, piece, payload):
        add(output, piece, payload)
        if piece.start == 0:
            _signal_file("written").touch()

    @_around(Scorer, "_submit")
    def _(submit, scorer, start, chunk):
        pending = submit(scorer, start, chunk)
        if start in rows:
            _wait_for_file(_signal_file("written"))
            pending.batch.results.view("u4")[1, 0] ^= 1
        return pending


def hide_a_mismatch_until_the_root_fails(rows, is_interrupted):
    """Rank 1 has posted its mismatch, but the root sees posts only once it is failing itself."""
    from mpiinfer.errors import Mismatch
    from mpiinfer.job.sink import RootSink
    from mpiinfer.mpi.world import World

    flip_a_scored_bit(rows)
    is_failing = threading.Event()
    _around(World, "has_post")(lambda has_post, world: is_failing.is_set() and has_post(world))

    @_around(World, "post")
    def _(post, world, value):
        post(world, value)
        if isinstance(value, Mismatch):
            _signal_file("posted").touch()

    @_around(RootSink, "_salvage")
    def _(salvage, *arguments):
        _wait_for_file(_signal_file("posted"))
        is_failing.set()
        salvage(*arguments)

    if is_interrupted:  # once the root has written all its own rows
        _set(RootSink, "_pause", lambda *_: signal.raise_signal(signal.SIGINT))


def run_out_of_gpu_memory(rank):
    import cupy

    from mpiinfer.backends.cuda.backend import CudaBackend

    def refuse(*_, **__):
        raise MemoryError("Out of memory allocating 1,024 bytes")

    @_around(CudaBackend, "upload_and_predict")
    def _(upload_and_predict, *arguments):
        if rank == RANK:
            _set(cupy, "empty", refuse)
        return upload_and_predict(*arguments)


def hold_each_wait_until_more_is_queued(launches):
    """A stream of chunks of 20 rows then ends only if it never lets the stand-in GPU run dry."""
    import cupy
    import simulated

    from mpiinfer.job.score import Scorer

    small_pieces()
    queued, threads, own = threading.Condition(), [], threading.local()
    launch, wait = cupy.RawKernel.__call__, cupy.cuda.Event.synchronize

    def counted_launch(*arguments, **options):
        launch(*arguments, **options)
        with queued:
            threads.append(threading.current_thread())
            own.number = len(threads)
            queued.notify_all()

    def held_wait(event):
        with queued:
            is_fed = queued.wait_for(lambda: len(threads) >= min(own.number + 1, launches), 10)
        assert is_fed, "the GPU ran dry"
        wait(event)

    @_around(Scorer, "batches")
    def _(batches, *arguments):
        simulated.journal.clear()
        with (
            patch.object(cupy.RawKernel, "__call__", counted_launch),
            patch.object(cupy.cuda.Event, "synchronize", held_wait),
        ):
            yield from batches(*arguments)
        events = sorted({event for event, _ in simulated.journal})
        atexit.register(print, f"{len(threads)} launches, {len(set(threads))} threads, {events}")


# MPI and signals


def grant_thread_level(level):
    """As an MPI does that was built without threads, or whose settings forbid them."""
    import mpi4py

    mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
    from mpi4py import MPI

    MPI.Init_thread(getattr(MPI, level))


def lose_a_neighbour_while_stuck(level):
    """The file `aborted` shows that MPI_Abort was called."""
    from mpiinfer.cli import main
    from mpiinfer.mpi import world

    def abort(_world):
        Path("aborted").touch()
        os._exit(1)

    grant_thread_level(level)
    _set(world.Neighbour, "watch", lambda it, _: setattr(it, "is_lost", True))
    _set(world, "_GRACE_SECONDS", 0)
    _set(world.World, "_abort", abort)
    _set(main, "_run", lambda *_: _hang())


def kill_while_the_others_are_inside_mpi(rank):
    from mpiinfer.mpi.world import World

    _set(World, "barrier", lambda it: _kill_this_rank() if rank == RANK else it._comm.Barrier())


def send_data_as_the_root_stops():
    """Rank 2's data and alarm both arrive just after the root has taken rank 1's alarm."""
    from mpiinfer.mpi import world as module

    @_around(module.World, "stop")
    def _(stop, world, *arguments):
        if RANK == 2:
            _wait_for_file(_signal_file("alarmed"))
        if RANK:
            world.send("late")
        status = stop(world, *arguments)
        assert not world._comm.iprobe()
        return status

    @_around(module.World, "_take")
    def _(take, world, tag):
        value = take(world, tag)
        if not RANK and world._stopped == {1}:
            _signal_file("alarmed").touch()
            world._comm.probe(source=2, tag=module._ALARM)
        return value


def interrupt_rank_1_while_ranks_join():
    from mpiinfer.mpi import world

    @_around(world, "_meet_on_host")
    def _(meet, *arguments):
        if RANK == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return meet(*arguments)


def interrupt_a_call_that_never_returns():
    from mpiinfer.cli import main, signals

    def deadlock(*_):
        lock, take = ctypes.create_string_buffer(64), ctypes.CDLL(None).pthread_mutex_lock
        take(lock)

        def interrupt():
            while lock.raw[0] != 2:  # as glibc marks a mutex that someone is waiting for
                time.sleep(0.005)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        take(lock)

    _set(signals, "_STOP_SECONDS", 0.2)
    _set(main, "_run", deadlock)


# Reading


def log_parsed_files():
    """Into the file `parsed`. Each rank also lists a folder in an order of its own."""
    from mpiinfer import textfiles

    @_around(Path, "iterdir")
    def _(iterdir, folder):
        paths = list(iterdir(folder))
        return random.Random(RANK).sample(paths, len(paths))

    @_around(textfiles, "read_lines")
    def _(read_lines, path, *arguments):
        with Path("parsed").open("a") as log:
            log.write(f"{path.name}\n")
        return read_lines(path, *arguments)

    small_messages(100)


def log_reads_and_require_small_posts():
    """Each rank logs the rows that it reads, and cannot see the root's file of pieces."""
    from mpiinfer.job import sink
    from mpiinfer.mpi import world
    from mpiinfer.readers.npy import NpyShard

    @_around(NpyShard, "_chunk")
    def _(read, shard, file, *span):
        with Path(f"read{RANK}").open("a") as log:
            print(*span, file=log)
        return read(shard, file, *span)

    @_around(world.World, "post")
    def _(post, world, value):
        assert value[1]
        assert len(pickle.dumps(value)) < 300
        post(world, value)

    small_messages(100)
    _set(sink, "open_pieces", lambda *_, **__: Path("/no/such/folder").read_bytes())


def touch_while_scoring(name):
    from mpiinfer.job.score import Scorer

    @_around(Scorer, "batches")
    def _(batches, *arguments):
        os.utime(name)
        yield from batches(*arguments)


def read_slowly():
    """For longer than all that came before it."""
    from mpiinfer.readers.npy import NpyShard

    began = time.monotonic()

    @_around(NpyShard, "_chunk")
    def _(read, *arguments):
        time.sleep(0.5 + time.monotonic() - began)
        return read(*arguments)


def entangle_reading_computing_and_writing(read_seconds):
    """The first write waits until later rows are both read and computed."""
    from mpiinfer.job.score import Scorer
    from mpiinfer.job.sink import Sink
    from mpiinfer.readers.npy import NpyShard

    small_pieces()
    is_writing, has_computed_more = threading.Event(), threading.Event()

    @_around(NpyShard, "_chunk")
    def _(read, shard, file, start, stop):
        time.sleep(read_seconds)
        assert not start or is_writing.wait(30)
        return read(shard, file, start, stop)

    @_around(Scorer, "_submit")
    def _(submit, scorer, start, chunk):
        if start:
            has_computed_more.set()
        return submit(scorer, start, chunk)

    @_around(Sink, "put")
    def _(put, *arguments):
        is_writing.set()
        assert has_computed_more.wait(30)
        put(*arguments)


# Writing


def forbid_writing_pieces():
    from mpiinfer.resume.journal import PieceFile

    _set(PieceFile, "write", None)


def fill_the_disk(when, size, has_small_pieces=True):
    """`when` is "writing" the first piece, or "joining" them all."""
    from mpiinfer.resume.journal import PieceFile
    from mpiinfer.resume.output import ResumableOutput

    if has_small_pieces:
        small_pieces()

    @_around(*{"writing": (PieceFile, "write"), "joining": (ResumableOutput, "join")}[when])
    def _(work, *arguments):
        _limit_file_size(size)
        return work(*arguments)


def pause_after_100_rows():
    """The root makes the file `paused`, and waits for the file `go`."""
    from mpiinfer.resume.output import ResumableOutput

    small_pieces()

    @_around(ResumableOutput, "add")
    def _(add, output, *arguments):
        add(output, *arguments)
        if output.journal.rows >= 100 and not Path("paused").exists():
            Path("paused").touch()
            _wait_for_file("go")


def kill_at_a_part(number, rank=0):
    """Parts of 20 rows. The rank dies within that one, and the others stop at their third."""
    from mpiinfer.job import parts
    from mpiinfer.results.parts import Part

    small_pieces()
    _set(parts, "PART_BYTES", 1)
    counter = itertools.count(1)

    @_around(Part, "close")
    def _(close, part):
        count = next(counter)
        if (rank, number) == (RANK, count):
            _kill_this_rank()
        if rank != RANK and count == 3:
            _hang()
        close(part)


def forbid_sending_results():
    from mpiinfer.mpi.world import World

    @_around(World, "post")
    def _(post, world, value):
        assert value[1] is None
        post(world, value)


def hide_folder(name):
    """As on a host that has a disk of its own there."""
    libc, new_mounts = ctypes.CDLL(None), 0x20000
    assert libc.unshare(new_mounts) == 0
    assert libc.mount(b"none", name.encode(), b"tmpfs", 0, None) == 0


def kill_at_step(number, rank=0, only_final_steps=False):
    """Every change to the disk is a step, and one that writes is cut off halfway.

    The other ranks stop at their third piece, so that rows are left for the next job.
    """
    from mpiinfer.resume.journal import Journal, PieceFile

    small_pieces()
    steps = []

    def is_fatal(name):
        if only_final_steps and not name.startswith("os."):
            return False
        steps.append(name)
        if rank != RANK and steps.count("write") == 3:
            _hang()
        return (rank, number) == (RANK, len(steps))

    @_around(PieceFile, "write")
    def _(write, file, piece, payload, place):
        if is_fatal("write"):
            write(file, piece, payload[:9], place)
            _kill_this_rank()
        return write(file, piece, payload, place)

    @_around(Journal, "_append")
    def _(append, journal, fields):
        if is_fatal("append"):
            journal._file.write(b'{"sta')
            _kill_this_rank()
        append(journal, fields)

    def audit(name, arguments):
        is_step = name == "os.rename" or (steps and name in ("os.remove", "os.rmdir"))
        if is_step and "__pycache__" not in str(arguments) and is_fatal(name):
            _kill_this_rank()

    sys.addaudithook(audit)


# Progress


def _show_every_count():
    """The root shows each new count at once, and then makes a file of that name."""
    from mpiinfer import console

    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    _set(console, "time", clock)

    @_around(console.Progress, "show")
    def _(show, bar, done):
        if bar._has_rate and not Path(f"shown {done}").exists():
            clock.now += 1000
            show(bar, done)
            Path(f"shown {done}").touch()


def hold_timed_slices_of_rank_1(counts):
    """Its first slices end once the root has shown these counts, in turn."""
    from mpiinfer.job import benchmark

    _show_every_count()
    _set(benchmark, "_PROGRESS_SECONDS_PER_RANK", 0)

    def hold(_, number):
        if RANK == 1 and number < len(counts):
            _wait_for_file(f"shown {counts[number]}")

    _after_each_timed_slice(hold)


def hold_scoring_of_rank_1(count):
    """Until the root has shown that count."""
    from mpiinfer.job.score import Scorer

    _show_every_count()

    @_around(Scorer, "_submit")
    def _(submit, *arguments):
        if RANK == 1:
            _wait_for_file(f"shown {count}")
        return submit(*arguments)


# Extensions


def add_the_examples_of(page):
    """Do as docs/architecture.md says: make each of its modules, and add each line to its table."""
    from mpiinfer import backends, readers, results
    from mpiinfer.models.onnx import elementwise, graph

    blocks = re.findall(r"```python\n(.*?)```", Path(page).read_text(), re.DOTALL)
    reader, input_line, writer, output_line, backend, operator = blocks
    for source in (reader, writer, backend):
        name = re.match(r"# (.*)\.py", source)[1].replace("/", ".")
        sys.modules[name] = module = ModuleType(name)
        exec(source, vars(module))
    _set(readers, "INPUT_FORMATS", (*readers.INPUT_FORMATS, eval(input_line, vars(readers))))
    results.OUTPUT_FORMATS[".jsonl"] = eval(output_line, vars(results))
    backends.BACKENDS.insert(-1, module)
    graph._OPERATORS["Tan"] = eval(operator, vars(elementwise))


if __name__ == "__main__":
    name, arguments, options = ast.literal_eval(sys.argv.pop(1))
    globals()[name](*arguments, **options)
    from mpiinfer.cli.main import main

    sys.exit(main())
