"""Worker threads."""

import collections
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, final

from jaxrebatch.elements.blocks import Block
from jaxrebatch.runtime.threads import Closed, start_thread
from jaxrebatch.stages.flow import Outcome, Rows, Work


class Timed(NamedTuple):
    outcome: Outcome
    started: float
    seconds: float
    cpu_seconds: float


def timed(work: Work, block: Block, rows: Rows) -> Timed:
    started, cpu = time.perf_counter(), time.thread_time()
    outcome = work(block, rows)
    return Timed(outcome, started, time.perf_counter() - started, time.thread_time() - cpu)


@final
class ThreadPool:
    """Unlike `ThreadPoolExecutor`, it can shrink, and a blocked task does not hold up the exit."""

    def __init__(self) -> None:
        self._tasks: collections.deque[tuple[Future[Timed], Work, Block, Rows]] = (
            collections.deque()
        )
        self._changed = threading.Condition()
        self._threads: set[threading.Thread] = set()
        self._size = self._idle = 0
        self._closed = False

    def submit(self, work: Work, block: Block, rows: Rows, size: int) -> Callable[[], Timed]:
        """Starts a task on one of `size` threads. Returns the function that waits for it."""
        future: Future[Timed] = Future()
        with self._changed:
            if self._closed:
                raise Closed
            self._size = size
            self._tasks.append((future, work, block, rows))
            if len(self._tasks) > self._idle and len(self._threads) < size:
                self._threads.add(start_thread(self._serve, self._stop, "worker"))
            self._changed.notify()
        return future.result

    def _serve(self) -> None:
        while (task := self._next_task()) is not None:
            try:
                task[0].set_result(timed(*task[1:]))
            except BaseException as error:
                task[0].set_exception(error)
            del task

    def _next_task(self) -> tuple[Future[Timed], Work, Block, Rows] | None:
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
                self._tasks.pop()[0].set_exception(Closed())
            self._changed.notify_all()

    def close(self) -> list[threading.Thread]:
        with self._changed:
            self._stop()
            return list(self._threads)
