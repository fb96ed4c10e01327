"""Worker threads."""

import collections
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, final

from jaxrebatch.elements.blocks import Block
from jaxrebatch.runtime.threads import Closed, start_thread
from jaxrebatch.stages.flow import Outcome, Rows, Work

type _Task = tuple[Future[Any], Callable[[], Any]]


class Timed(NamedTuple):
    outcome: Outcome
    started: float
    seconds: float
    cpu_seconds: float


def timed(work: Work, block: Block, rows: Rows) -> Timed:
    started, cpu = time.perf_counter(), time.thread_time()
    outcome = work(block, rows)
    return Timed(outcome, started, time.perf_counter() - started, time.thread_time() - cpu)


def fulfil[T](future: Future[T], call: Callable[[], T]) -> BaseException | None:
    try:
        if future.set_running_or_notify_cancel():
            future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
        return error
    return None


@final
class ThreadPool:
    """Unlike `ThreadPoolExecutor`, it can shrink, and a blocked task does not hold up the exit."""

    def __init__(self) -> None:
        self._tasks: collections.deque[_Task] = collections.deque()
        self._changed = threading.Condition()
        self._threads: set[threading.Thread] = set()
        self._size = self._idle = 0
        self._closed = False

    def submit(self, work: Work, block: Block, rows: Rows, size: int) -> Callable[[], Timed]:
        """Starts a task on one of `size` threads. Returns the function that waits for it."""
        return self.start(functools.partial(timed, work, block, rows), size).result

    @property
    def queued(self) -> int:
        return len(self._tasks)

    @property
    def unfinished(self) -> int:
        return len(self._tasks) + len(self._threads) - self._idle

    def start[T](self, call: Callable[[], T], size: int) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            if self._closed:
                raise Closed
            self._size = size
            self._tasks.append((future, call))
            if len(self._tasks) > self._idle and len(self._threads) < size:
                self._threads.add(start_thread(self._serve, self._stop, "worker"))
            self._changed.notify()
        return future

    def _serve(self) -> None:
        while (task := self._next_task()) is not None:
            fulfil(*task)
            del task

    def _next_task(self) -> _Task | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._tasks or self._closed)
            self._idle -= 1
            if self._closed or len(self._threads) > self._size:
                self._threads.discard(threading.current_thread())
                self._changed.notify()
                return None
            return self._tasks.popleft()

    def _stop(self) -> None:
        with self._changed:
            self._closed = True
            while self._tasks:
                if (future := self._tasks.pop()[0]).set_running_or_notify_cancel():
                    future.set_exception(Closed())
            self._changed.notify_all()

    def close(self) -> list[threading.Thread]:
        with self._changed:
            self._stop()
            return list(self._threads)
