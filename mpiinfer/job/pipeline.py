"""A step of the work that runs in a thread of its own, a little ahead of the next."""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_AHEAD = 2


class Stage(Generic[_Item]):
    def __init__(self, items: Generator[_Item, None, None]) -> None:
        self.seconds_blocked = 0.0  # by the next step, which had no room
        self.seconds_awaited = 0.0  # by the next step, which had nothing to do
        self._ready: deque[_Item] = deque()
        self._changed = threading.Condition()
        self._has_ended = self._is_stopped = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, args=(items,), daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return self._has_ended and not self._ready and not self._error

    def take(self, patience: float | None = None) -> _Item | None:
        """None if the time is up, or the items are. What the step raised is raised in its turn."""
        began = time.perf_counter()
        with self._changed:
            self._changed.wait_for(
                lambda: self._ready or self._has_ended or self._is_stopped, patience
            )
            self.seconds_awaited += time.perf_counter() - began
            if self._ready:
                self._changed.notify_all()
                return self._ready.popleft()
        if self._error:
            raise self._error
        return None

    def __iter__(self) -> Iterator[_Item]:
        while not self._is_stopped and (item := self.take()) is not None:
            yield item

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def join(self, patience: float) -> None:
        """Python may crash if it exits while a thread is in compiled code."""
        self._thread.join(patience)

    def _work(self, items: Generator[_Item, None, None]) -> None:
        try:
            for item in items:
                began = time.perf_counter()
                with self._changed:
                    self._ready.append(item)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: len(self._ready) < _AHEAD or self._is_stopped)
                self.seconds_blocked += time.perf_counter() - began
                if self._is_stopped:
                    break
            items.close()
        except BaseException as error:
            self._error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()
