import time as _time

import simulated as _machine

from cupy.cuda import runtime as runtime


class Device:
    def __init__(self, device):
        self._index = device

    def use(self):
        if _machine.cards()[self._index]["fault"] == "claim":
            raise runtime.CUDARuntimeError(46)
        _machine.thread.device = self._index

    def synchronize(self):
        _machine.note("wait for the card")


class Stream:
    _handle = 0

    @classmethod
    def from_external(cls, obj):
        stream = cls()
        version, stream._handle = obj.__cuda_stream__()
        assert version == 0
        return stream

    def __enter__(self):
        _machine.thread.stream = self._handle

    def __exit__(self, *_):
        _machine.thread.stream = 0

    def wait_event(self, event):
        assert type(event) is Event

    def synchronize(self):
        _machine.current_device()
        _machine.note("wait")


class Event:
    def __init__(self, *, disable_timing=False):
        self._is_timed = not disable_timing

    def record(self):
        _machine.current_device()
        self._time, self._reached = _time.perf_counter(), False

    def synchronize(self):
        self._reached = True
        _machine.note("wait")


def get_current_stream():
    return Stream()


def get_elapsed_time(start_event, end_event):
    assert start_event._is_timed
    assert end_event._reached, "cudaErrorNotReady"
    return 1000 * (end_event._time - start_event._time)
