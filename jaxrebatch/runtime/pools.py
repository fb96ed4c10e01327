"""Worker threads."""

import collections
import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, final

from jaxrebatch.elements.blocks import Block
from jaxrebatch.runtime.handover import Bell, Task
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
        self._tasks: collections.deque[Task[Any]] = collections.deque()
        self._lock, self._bell = threading.RLock(), Bell()
        self._threads: set[threading.Thread] = set()
        self._idle: set[threading.Thread] = set()
        self._size = 0
        self._closed = False

    def submit(self, work: Work, block: Block, rows: Rows, size: int) -> Callable[[], Timed]:
        """Starts a task on one of `size` threads. Returns the function that waits for it."""
        return self.start(functools.partial(timed, work, block, rows), size).result

    @property
    def queued(self) -> int:
        return len(self._tasks)

    @property
    def unfinished(self) -> int:
        return len(self._tasks) + len(self._threads) - len(self._idle)

    def start[T](self, call: Callable[[], T], size: int) -> Task[T]:
        task = Task(call)
        with self._lock:
            if self._closed:
                raise Closed
            self._size = size
            self._tasks.append(task)
            if len(self._tasks) > len(self._idle) and len(self._threads) < size:
                self._threads.add(start_thread(self._serve, self.close, "worker"))
        self._bell.ring()
        return task

    def _serve(self) -> None:
        while (task := self._next_task()) is not None:
            task.run()
            del task

    def _next_task(self) -> Task[Any] | None:
        thread = threading.current_thread()
        while True:
            with self._lock:
                self._idle.discard(thread)
                if self._closed or len(self._threads) > self._size:
                    self._threads.discard(thread)
                    self._bell.ring()
                    return None
                if self._tasks:
                    if len(self._tasks) > 1:
                        self._bell.ring()  # One ring may stand for several tasks.
                    return self._tasks.popleft()
                self._idle.add(thread)
            self._bell.wait()

    def close(self) -> list[threading.Thread]:
        """Returns the threads that are about to end."""
        with self._lock:
            self._closed = True
            self._bell.ring()
            while self._tasks:
                self._tasks.pop().cancel(Closed())
            return list(self._threads)
