"""Sharing large copies among threads."""

import collections
import functools
import threading
from collections.abc import Callable, Iterator
from typing import final

from jaxrebatch.elements.arrays import Defer
from jaxrebatch.runtime.handover import Bell, Task
from jaxrebatch.runtime.pools import ThreadPool
from jaxrebatch.runtime.threads import is_ours
from jaxrebatch.runtime.tuning import usable_cores

type _Copy = tuple[Callable[[], object], int]
_MOST_THREADS = 4  # A few use up the memory's bandwidth.
_SHARED_BYTES = 1 << 19  # Handing less to another thread costs more than it saves.
_MOST_BUNDLES = 16


def _do(copies: list[_Copy]) -> None:
    for copy, _ in copies:
        copy()


def _bundles(copies: list[_Copy], least_bytes: int) -> Iterator[list[_Copy]]:
    """Small copies, as of many narrow leaves, are worth sharing several at a time."""
    start = total = 0
    for stop, (_, nbytes) in enumerate(copies, 1):
        if (total := total + nbytes) >= least_bytes or stop == len(copies):
            yield copies[start:stop]
            start, total = stop, 0


@final
class Copiers:
    """The parts of copies that wait, oldest first. A thread with nothing better to do takes one."""

    def __init__(self) -> None:
        self._waiting: collections.deque[Task[None]] = collections.deque()
        self._pool = ThreadPool()
        self.was_used = False
        self.idlers: set[Bell] = set()  # Those of waiting threads that could help.

    def copy[T](self, make: Callable[[Defer], T], threads: int | None) -> T:
        result, finish = self.start(make, threads)
        if finish is not None:
            finish()
        return result

    def start[T](
        self, make: Callable[[Defer], T], threads: int | None
    ) -> tuple[T, Callable[[], None] | None]:
        """What `make` gives, and the function that finishes it, unless it is finished."""
        deferred: list[_Copy] = []
        result = make(lambda *copy: deferred.append(copy))
        if (total := sum(nbytes for _, nbytes in deferred)) < _SHARED_BYTES:
            _do(deferred)
            return result, None
        bundles = _bundles(deferred, max(_SHARED_BYTES, total // _MOST_BUNDLES))
        self.was_used = True
        promised = [Task(functools.partial(_do, x)) for x in bundles]
        self._waiting.extend(promised)
        # In the background one core is left to the consumer, which helps when it would wait.
        helpers = min(threads or _MOST_THREADS, _MOST_THREADS, usable_cores() - is_ours()) - 1
        for _ in range(min(helpers, len(promised)) - self._pool.queued):
            self._pool.start(self.help_until, helpers)
        for idler in self.idlers.copy():
            idler.ring()
        return result, functools.partial(self._finish, promised)

    def _finish(self, promised: list[Task[None]]) -> None:
        for part in promised:
            self.help_until(part.is_done)
            part.run()
            part.result()

    def help_until(self, is_done: Callable[[], object] = lambda: False) -> None:
        while not is_done():
            try:
                part = self._waiting.popleft()
            except IndexError:
                return
            part.run()

    def close(self) -> list[threading.Thread]:
        """Returns the threads that are about to end."""
        self._waiting.clear()
        return self._pool.close()
