"""Finding the number of threads for `workers="auto"`."""

import math
import os

_TRIAL_SECONDS = 0.03
_TRIAL_TASKS = 3
_WORTHWHILE = 1.1  # Threads must beat the loop by this factor,
_PARALLEL = 1.5  # or keep so many times its cores busy.
_FIRST_BACKOFF_SECONDS = 0.25


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerTuner:
    """Times the function in a plain loop, then on as many threads as would fill the cores.

    A function that waits gets many threads. One that holds the GIL gains nothing from them and goes
    back to the loop, with new trials at growing intervals, in case the machine was merely busy.
    """

    def __init__(self, most: int) -> None:
        self.workers = 0
        self._most = most
        self._loop_rate = self._loop_cores = 0.0
        self._trial_seconds = _TRIAL_SECONDS
        self._backoff = _FIRST_BACKOFF_SECONDS
        self._reset()

    @property
    def is_new(self) -> bool:
        return not self._loop_rate

    def _reset(self) -> None:
        self._elements = self._tasks = 0
        self._busy = self._cpu = self._until = 0.0

    def record(
        self, workers: int, elements: int, started: float, seconds: float, cpu_seconds: float
    ) -> None:
        """Counts a finished task. Tasks come in the order in which they started."""
        if workers != self.workers:
            return
        self._busy += max(0.0, started + seconds - max(started, self._until))
        self._until = max(self._until, started + seconds)
        self._elements += elements
        self._cpu += cpu_seconds
        self._tasks += 1
        if self._busy < self._trial_seconds or self._tasks < _TRIAL_TASKS * max(workers, 1):
            return
        rate, cores = self._elements / self._busy, max(self._cpu, 1e-9) / self._busy
        if not workers:
            self._loop_rate, self._loop_cores, self._trial_seconds = rate, cores, _TRIAL_SECONDS
            filling = min(self._most, math.ceil(usable_cores() / cores - 0.25))
            self.workers = filling if filling > 1 else 0
        # A shared machine's speed can halve between trials, but the cores in use do not follow it.
        elif rate > _WORTHWHILE * self._loop_rate or cores > max(1, _PARALLEL * self._loop_cores):
            self._trial_seconds, self._backoff = 2.0, _FIRST_BACKOFF_SECONDS
        else:
            self.workers, self._trial_seconds = 0, self._backoff
            self._backoff *= 4
        self._reset()
