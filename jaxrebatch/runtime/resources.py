"""The threads, workers and meters of one iterator."""

import functools
import threading
from collections.abc import Callable
from typing import final

from jaxrebatch.runtime.crews import Crew
from jaxrebatch.runtime.pools import ThreadPool
from jaxrebatch.runtime.stats import Meter, Meters
from jaxrebatch.runtime.threads import Closed, wait_for
from jaxrebatch.stages.options import Options
from jaxrebatch.stages.workers import Workers


@final
class Resources:
    """What a plan shares with the plans that are made inside it, and with the other lanes."""

    def __init__(self, meters: Meters | None = None) -> None:
        self.meters = meters or Meters()
        self._crews: dict[Meter, Crew] = {}
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._released = False
        self._copiers: ThreadPool | None = None

    def crew(self, workers: Workers, options: Options, meter: Meter) -> Crew:
        with self._lock:
            if self._released:
                raise Closed
            if meter not in self._crews:
                self._crews[meter] = Crew(workers, options, meter)
            return self._crews[meter]

    def spread(self, task: Callable[[slice], object], size: int, threads: int) -> None:
        """Runs `task` on parts of `range(size)`: on this thread, and on others that get there first."""
        with self._lock:
            if self._released:
                raise Closed
            pool = self._copiers = self._copiers or ThreadPool()
        step = -(-size // threads)
        first, *others = (slice(start, start + step) for start in range(0, size, step))
        futures = [pool.start(functools.partial(task, part), threads - 1) for part in others]
        task(first)
        for part, future in zip(others, futures, strict=True):
            task(part) if future.cancel() else future.result()

    def watch(self, thread: threading.Thread) -> None:
        with self._lock:
            self._threads = [other for other in self._threads if other.is_alive()] + [thread]

    def release(self, *, wait: bool) -> None:
        with self._lock:
            self._released = True
            threads = self._threads + [t for crew in self._crews.values() for t in crew.close()]
            threads += self._copiers.close() if self._copiers else []
        if wait:
            wait_for(threads)
