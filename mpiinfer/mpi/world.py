"""The ranks of a job, and how they all stop when one fails.

Ranks talk only to the root, and while one waits for another it listens for a failure. A rank that
fails tells the root, which prints the one message and tells every rank to stop. MPI_Abort is the
last resort, because launchers add their own text to it and may drop ours.
"""

import os
import socket
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from mpiinfer.errors import FAILED, DeviceError, JobStopped
from mpiinfer.mpi import launcher
from mpiinfer.support.console import say

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

MESSAGE_BYTES = 2**24  # the size to cut arrays to: far below MPI's 2 GiB, and light on the root
_ROOT = 0
_DATA, _ALARM, _CLAIM, _POST = 1, 2, 3, 4  # message tags; a rank sends no data after its alarm
_LOOK_SECONDS, _GRACE_SECONDS = 1.0, 3.0


@dataclass(frozen=True)
class Process:
    rank: int
    pid: int
    namespace: str  # in which that pid means something

    @classmethod
    def own(cls, rank: int) -> "Process":
        return cls(rank, os.getpid(), os.path.realpath("/proc/self/ns/pid").rpartition("/")[2])


class Neighbour:
    """The next rank on this host. If that is killed, srun leaves the others to wait for ever."""

    def __init__(self, own: Process, host: list[Process]) -> None:
        peers = [process for process in host if process.namespace == own.namespace]
        watched = peers[(peers.index(own) + 1) % len(peers)]
        self.rank = watched.rank
        self._entry = Path(f"/proc/{watched.pid}")
        self._is_watchable = self._entry.exists()
        self.is_lost = False

    def watch(self, is_over: threading.Event) -> None:
        """Block until the neighbour is lost or the job is over."""
        misses = 0
        while self._is_watchable and not self.is_lost and not is_over.wait(_LOOK_SECONDS):
            misses += not self._entry.exists()
            # Not at the first miss: at the end of a job a rank may leave just before this one.
            self.is_lost = misses > 1


class Machine(NamedTuple):
    """A host. Its name is not enough: containers give it several, and clones share one."""

    name: str
    first_rank: int


def place_on_host(comm: "Intracomm | None") -> tuple[int, list[set[int]]]:
    """This process's local rank, and the cores of each of its host's ranks."""
    own = os.sched_getaffinity(0)
    return (0, [own]) if comm is None else _meet_on_host(comm, own)


def _host_identity() -> tuple[str, ...]:
    """Tell hosts apart. Cloned machines may share a name, and containers a kernel."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return socket.gethostname(), boot, str(Path("/proc/self/ns/net").readlink())
    except OSError:  # then this process is like no other
        return (os.urandom(16).hex(),)


def _meet_on_host(comm: "Intracomm", value: Any) -> tuple[int, list[Any]]:
    """This rank's place among its host's ranks, and each one's `value`."""
    from mpi4py import MPI

    # Ranks that share memory are on one host, but an MPI may be set to say that none do.
    sharing = comm.Split_type(MPI.COMM_TYPE_SHARED)
    host = sharing.bcast(_host_identity())
    sharing.Free()
    alike = comm.Split(zlib.crc32(ascii(host).encode()) // 2)  # two hosts' digests may collide
    met = alike.allgather((host, comm.Get_rank(), value))
    alike.Free()
    values = {rank: theirs for their_host, rank, theirs in met if their_host == host}
    return list(values).index(comm.Get_rank()), list(values.values())


class World:
    """The ranks of a job, as one of them sees them."""

    rank: int

    def __init__(self) -> None:
        self.host = socket.gethostname()
        self._mpi, self.versions = launcher.start_mpi()
        self._comm: Intracomm = self._mpi.COMM_WORLD
        self.rank, self.size = self._comm.Get_rank(), self._comm.Get_size()
        process = Process.own(self.rank)
        self.local_rank, local = _meet_on_host(
            self._comm, (self.host, os.sched_getaffinity(0), process)
        )
        names, self.cores_by_local_rank, processes = map(list, zip(*local, strict=True))
        self.machine = Machine(names[0], processes[0].rank)
        self._neighbour = Neighbour(process, processes)
        self._stopped: set[int] = set()  # the ranks whose alarm has come
        self._is_outranked = False  # a lower rank has claimed to speak for the root
        self._status = 1
        self._last_post = self._mpi.Request()

    @property
    def is_root(self) -> bool:
        return self.rank == _ROOT

    def check(self) -> None:
        """Raise `JobStopped` if another rank has failed. Long work calls this often."""
        if self._comm.iprobe(tag=_ALARM):
            raise JobStopped(*self._take(_ALARM))
        if self._neighbour.is_lost:
            raise DeviceError(self._loss())

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Look out for a killed rank. If no `check` comes to report it, end the job."""
        is_over, level = threading.Event(), self._mpi.Query_thread()
        if level == self._mpi.THREAD_SINGLE and self.is_root:
            say(
                f"{self.versions['MPI']} granted only MPI_THREAD_SINGLE, though a job has threads "
                "beside the one that calls MPI; if it crashes, let MPI grant MPI_THREAD_FUNNELED "
                "(MV2_ENABLE_AFFINITY=0 for MVAPICH, MPICH_MAX_THREAD_SAFETY=funneled on a Cray)"
            )

        def watch() -> None:
            self._neighbour.watch(is_over)
            if self._neighbour.is_lost and not is_over.wait(_GRACE_SECONDS):
                say(self._loss())
                if level == self._mpi.THREAD_MULTIPLE:
                    self._abort()
                os._exit(FAILED)  # only the main thread may call MPI

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def _loss(self) -> str:
        return (
            f"rank {self._neighbour.rank} on {self.host} was killed, or crashed; "
            "see the launcher's log, and whether the host ran out of memory"
        )

    def send(self, value: Any, rank: int = _ROOT) -> None:
        self._comm.send(value, rank, _DATA)

    def receive(self, rank: int) -> Any:
        for _ in _tries(float("inf")):
            self.check()
            if self._comm.iprobe(rank, _DATA):
                break
        return self._comm.recv(source=rank, tag=_DATA)

    def has_message(self) -> bool:
        """Whether the root has sent this rank something."""
        return self._comm.iprobe(_ROOT, _DATA)

    def post(self, value: Any) -> None:
        """Send to the root, which takes posts from all ranks in the order that they come."""
        self._last_post.Wait()
        self._comm.send(value, _ROOT, _POST)

    def post_if_free(self, value: Any) -> None:
        """Post without waiting, or drop the value if the last one is still on its way."""
        if self._last_post.Test():
            self._last_post = self._comm.isend(value, _ROOT, _POST)

    def has_post(self) -> bool:
        return self._comm.iprobe(tag=_POST)

    def take_post(self) -> Any:
        return self._comm.recv(tag=_POST)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on the root, and an empty list elsewhere."""
        if self.is_root:
            return [value, *(self.receive(rank) for rank in range(1, self.size))]
        self.send(value)
        return []

    def wait_for_root(self) -> None:
        if self.is_root:
            for rank in range(1, self.size):
                self.send(None, rank)
        else:
            self.receive(_ROOT)

    def sleep(self, seconds: float) -> None:
        for _ in _tries(seconds):
            self.check()

    def barrier(self) -> None:
        """Wait for all ranks, and leave together."""
        self.gather(None)
        self.wait_for_root()
        self._comm.Barrier()  # all are known to be here; this only lines up the start

    def broadcast(self, value: Any) -> Any:
        """The root's value, on every rank. This is a barrier too."""
        (value,) = self.broadcast_each([value])
        return value

    def broadcast_each(self, values: list[Any]) -> Iterator[Any]:
        """The root's values, one message each. Every rank must take them all, without pause."""
        self.barrier()  # so that the blocking calls below wait for no rank that has failed
        for index in range(self._comm.bcast(len(values))):
            yield self._comm.bcast(values[index] if self.is_root else None)

    def stop(self, status: int, message: str) -> int:
        """End the job after a failure. One rank says why; each returns the exit status."""
        self._status = status
        if self.is_root:
            # Another rank may have spoken while the root was busy.
            if not _poll(lambda: self._comm.iprobe(tag=_CLAIM), 0.01):
                say(message)
            peers, message = set(range(1, self.size)), ""
        else:
            peers, message = {_ROOT}, f"{message} [rank {self.rank} on {self.host}]"
        sends = [self._comm.isend((status, message), peer, _ALARM) for peer in peers]

        def all_stopped() -> bool:
            # Take everything, in order. That frees a rank that is sending, and a message left
            # unread would make MPICH report a crash at exit.
            while self._comm.iprobe():
                self._take(self._mpi.ANY_TAG)
            return self._stopped >= peers and all(send.Test() for send in sends)

        if _poll(all_stopped, _GRACE_SECONDS):
            return self._status
        if not self.is_root and self._must_speak_for_root(all_stopped):
            sends.append(self._comm.isend(None, _ROOT, _CLAIM))
            say(message)
        self._abort()

    def _abort(self) -> NoReturn:
        time.sleep(0.1)  # for the launcher to pass the message on
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPICH would add a message of its own
        self._comm.Abort(self._status)

    def _must_speak_for_root(self, root_answered: Callable[[], bool]) -> bool:
        """While the root is busy or stuck, the lowest rank that failed speaks for it."""
        # Low ranks go first, so that few of thousands have to send a claim.
        if _poll(root_answered, 0.1 * self.rank.bit_length()):
            return False
        if not self._is_outranked:
            higher = range(self.rank + 1, self.size)
            self._claims = [self._comm.isend(None, rank, _CLAIM) for rank in higher]
        if _poll(root_answered, 1.0):
            return False
        return not (self._is_outranked and _poll(root_answered, 2.0))

    def _take(self, tag: int) -> Any:
        envelope = self._mpi.Status()
        value = self._comm.recv(tag=tag, status=envelope)
        self._is_outranked |= envelope.Get_tag() == _CLAIM
        if envelope.Get_tag() == _ALARM:
            self._stopped.add(envelope.Get_source())
            if not self.is_root:
                self._status = value[0]  # the root's choice, so that all ranks exit alike
        return value


class SingleProcess(World):
    """A job with no launcher. It never loads MPI, and has no other rank to talk to."""

    def __init__(self) -> None:
        self.rank, self.size, self.local_rank = 0, 1, 0
        self.host = socket.gethostname()
        self.machine, self.versions = Machine(self.host, 0), {}
        self.cores_by_local_rank = [os.sched_getaffinity(0)]

    def check(self) -> None:
        pass

    @contextmanager
    def watching(self) -> Iterator[None]:
        yield

    def has_post(self) -> bool:
        return False

    def barrier(self) -> None:
        pass

    def broadcast_each(self, values: list[Any]) -> Iterator[Any]:
        return iter(values)

    def stop(self, status: int, message: str) -> int:
        say(message)
        return status


def _tries(timeout: float) -> Iterator[None]:
    """Yield until the time is up. It sleeps between, to leave the cores to ranks that compute."""
    deadline, pause = time.monotonic() + timeout, 2e-5
    yield
    while time.monotonic() <= deadline:
        time.sleep(pause)
        pause = min(1.2 * pause, 2e-3)
        yield


def _poll(is_done: Callable[[], bool], timeout: float) -> bool:
    return any(is_done() for _ in _tries(timeout))


def join_world() -> World:
    return World() if launcher.was_launched() else SingleProcess()
