"""Work in the background: a pool of threads, and a generator that runs ahead of its reader."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

_Item = TypeVar("_Item")
_Task = tuple[Future[Any], Callable[[], Any]]
_PREFETCHED = 2


class ThreadPool:
    """Unlike the standard executor, it still takes work after the main thread has ended."""

    def __init__(self, most: int) -> None:
        """Each of the first `most` tasks starts a thread."""
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._unstarted = iter(range(most))
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()
        for thread in self._threads:
            thread.join()

    def dismiss(self) -> None:
        """Let the threads end once the tasks are done."""
        for _thread in self._threads:
            self._tasks.put(None)

    def submit(self, task: Callable[..., _Item], *arguments: Any) -> Future[_Item]:
        if next(self._unstarted, None) is not None:
            thread = threading.Thread(target=self._work, daemon=True)
            thread.start()
            self._threads.append(thread)
        future: Future[_Item] = Future()
        self._tasks.put((future, lambda: task(*arguments)))
        return future

    def _work(self) -> None:
        while task := self._tasks.get():
            _run(*task)
            del task  # an idle thread must not keep its last task's arrays and owner alive


def _run(future: Future[Any], task: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)


def abandon(futures: Sequence[Future[Any]]) -> None:
    """Cancel the tasks that have not begun, and wait for those that have."""
    wait([future for future in futures if not future.cancel()])


def in_order(tasks: Iterable[Callable[[], _Item]], threads: int) -> Iterator[_Item]:
    """Yield the tasks' results in order, with no more than `threads` under way."""
    if threads == 1:
        yield from (task() for task in tasks)
        return
    with ThreadPool(threads) as pool:
        under_way: deque[Future[_Item]] = deque()
        for task in tasks:
            under_way.append(pool.submit(task))
            if len(under_way) == threads:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()


class Prefetcher(Generic[_Item]):
    """Runs a generator in a thread of its own, a few items ahead of whoever takes them."""

    def __init__(self, items: Generator[_Item, None, None]) -> None:
        self.seconds_blocked = 0.0  # the generator's wait for room
        self.seconds_awaited = 0.0  # the taker's wait for items
        self._ready: deque[_Item] = deque()
        self._changed = threading.Condition()
        self._has_ended = self._is_stopped = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, args=(items,), daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return self._has_ended and not self._ready and not self._error

    def take(self, timeout: float | None = None) -> _Item | None:
        """The next item, or None after a timeout or the last. Raises what the generator raised."""
        began = time.perf_counter()
        with self._changed:
            self._changed.wait_for(
                lambda: self._ready or self._has_ended or self._is_stopped, timeout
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

    def join(self, timeout: float) -> None:
        """Wait for the thread: Python may crash if it exits while one is in compiled code."""
        self._thread.join(timeout)

    def _work(self, items: Generator[_Item, None, None]) -> None:
        try:
            for item in items:
                began = time.perf_counter()
                with self._changed:
                    self._ready.append(item)
                    self._changed.notify_all()
                    self._changed.wait_for(
                        lambda: len(self._ready) < _PREFETCHED or self._is_stopped
                    )
                self.seconds_blocked += time.perf_counter() - began
                if self._is_stopped:
                    break
            items.close()
        except BaseException as error:
            self._error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()
