"""Threads for one call. The standard executor refuses work once the main thread has ended."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Self, TypeVar

_Answer = TypeVar("_Answer")


class Workers:
    def __init__(self, count: int) -> None:
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(count)]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        for _thread in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def submit(self, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.put((future, lambda: task(*arguments)))
        return future

    def _work(self) -> None:
        for future, task in iter(self._tasks.get, None):
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)


def in_order(tasks: Iterable[Callable[[], _Answer]], threads: int) -> Iterator[_Answer]:
    """The tasks' answers, with no more than `threads` of them under way or waiting."""
    if threads == 1:
        yield from (task() for task in tasks)
        return
    with Workers(threads) as pool:
        under_way: deque[Future[_Answer]] = deque()
        for task in tasks:
            under_way.append(pool.submit(task))
            if len(under_way) == threads:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
