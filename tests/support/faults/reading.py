"""Faults: reading."""

import os
import pickle
import random
import threading
import time
from pathlib import Path

from tests.support.faults.patching import RANK, around, replace_attribute
from tests.support.faults.sizes import small_messages, small_pieces


def log_parsed_files():
    """Into the file `parsed`. Each rank also lists a folder in an order of its own."""
    from mpiinfer.support import textfiles

    @around(Path, "iterdir")
    def _(iterdir, folder):
        paths = list(iterdir(folder))
        return random.Random(RANK).sample(paths, len(paths))

    @around(textfiles, "read_lines")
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

    @around(NpyShard, "_chunk")
    def _(read, shard, file, *span):
        with Path(f"read{RANK}").open("a") as log:
            print(*span, file=log)
        return read(shard, file, *span)

    @around(world.World, "post")
    def _(post, world, value):
        assert type(value) is not tuple or value[1]
        assert len(pickle.dumps(value)) < 300
        post(world, value)

    small_messages(100)
    replace_attribute(sink, "open_pieces", lambda *_, **__: Path("/no/such/folder").read_bytes())


def touch_while_scoring(name):
    from mpiinfer.job.score import Scorer

    @around(Scorer, "batches")
    def _(batches, *arguments):
        os.utime(name)
        yield from batches(*arguments)


def read_slowly():
    """For longer than all that came before it."""
    from mpiinfer.readers.npy import NpyShard

    began = time.monotonic()

    @around(NpyShard, "_chunk")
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

    @around(NpyShard, "_chunk")
    def _(read, shard, file, start, stop):
        time.sleep(read_seconds)
        assert not start or is_writing.wait(30)
        return read(shard, file, start, stop)

    @around(Scorer, "_submit")
    def _(submit, scorer, chunk):
        if chunk.first:
            has_computed_more.set()
        return submit(scorer, chunk)

    @around(Sink, "put")
    def _(put, *arguments):
        is_writing.set()
        assert has_computed_more.wait(30)
        put(*arguments)
