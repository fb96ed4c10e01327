"""The threads, workers and meters of one iterator."""

import threading
from typing import final

from jaxrebatch.elements import buffers
from jaxrebatch.elements.readings import Reading
from jaxrebatch.runtime.copiers import Copiers
from jaxrebatch.runtime.crews import Crew
from jaxrebatch.runtime.stats import Meter, Meters
from jaxrebatch.runtime.threads import Closed, wait_for
from jaxrebatch.stages.options import Options
from jaxrebatch.stages.workers import Workers


@final
class Resources:
    """What a plan shares with the plans that are made inside it, and with the other lanes."""

    def __init__(self, meters: Meters | None = None) -> None:
        self.meters = meters or Meters()
        self.readings: list[Reading] | None = None
        self._crews: dict[Meter, Crew] = {}
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._released = False
        self.copiers = Copiers()

    def crew(self, workers: Workers, options: Options, meter: Meter) -> Crew:
        with self._lock:
            if self._released:
                raise Closed
            if meter not in self._crews:
                self._crews[meter] = Crew(workers, options, meter)
            return self._crews[meter]

    @property
    def has_workers(self) -> bool:
        return bool(self._crews) or self.copiers.was_used

    def watch(self, thread: threading.Thread) -> None:
        with self._lock:
            self._threads = [other for other in self._threads if other.is_alive()] + [thread]

    def release(self, *, wait: bool) -> None:
        with self._lock:
            self._released = True
            threads = self._threads + [t for crew in self._crews.values() for t in crew.close()]
            threads += self.copiers.close()
        buffers.end_allowance(self)
        if wait:
            wait_for(threads)
