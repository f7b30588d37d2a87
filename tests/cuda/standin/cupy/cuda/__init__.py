import functools as _functools
import time as _time

import hardware as _hardware
import simulated as _machine

from cupy.cuda import driver as driver
from cupy.cuda import nvrtc as nvrtc
from cupy.cuda import runtime as runtime


class Device:
    def __init__(self, device):
        self._index = device

    def use(self):
        if status := _hardware.open_context(self._index):
            raise runtime.CUDARuntimeError(status)
        _machine.thread.device = self._index

    def synchronize(self):
        previous = getattr(_machine.thread, "device", 0)
        self.use()
        _machine.note("wait for the card")
        Device(previous).use()


class Stream:
    _handle = 0

    def __init__(self, *, non_blocking=False):
        self._queue = _machine.Queue() if non_blocking else None

    @classmethod
    def from_external(cls, obj):
        stream = cls()
        version, stream._handle = obj.__cuda_stream__()
        assert version == 0
        return stream

    def __enter__(self):
        _machine.thread.stream, _machine.thread.queue = self._handle, self._queue

    def __exit__(self, *_):
        _machine.thread.stream, _machine.thread.queue = 0, None

    def wait_event(self, event):
        assert type(event) is Event
        self._queue.add(event._reach) if self._queue else event._reach()

    def synchronize(self):
        _machine.current_device()
        if self._queue:
            self._queue.work_off()
        _machine.note("wait")


class Event:
    def __init__(self, *, disable_timing=False):
        self._is_timed, self._reach = not disable_timing, lambda: None

    def record(self):
        _machine.current_device()
        self._time = None
        _machine.submit(lambda: setattr(self, "_time", _time.perf_counter()))
        queue = getattr(_machine.thread, "queue", None)
        self._reach = _functools.partial(queue.work_off, queue.given) if queue else lambda: None

    def synchronize(self):
        self._reach()
        _machine.note("wait")


def get_current_stream():
    stream = Stream()
    stream._queue = getattr(_machine.thread, "queue", None)
    return stream


def get_elapsed_time(start_event, end_event):
    assert start_event._is_timed
    assert None not in (start_event._time, end_event._time), "cudaErrorNotReady"
    return 1000 * (end_event._time - start_event._time)
