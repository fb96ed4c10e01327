"""Dividing a block's work among workers."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import final

from jaxrebatch.elements.blocks import Block
from jaxrebatch.runtime.pacing import CHEAP_SECONDS, buffer_bytes
from jaxrebatch.runtime.pools import ThreadPool, Timed, timed
from jaxrebatch.runtime.remote import RemotePool
from jaxrebatch.runtime.stats import Meter, clock, waiting
from jaxrebatch.runtime.tuning import WorkerTuner, usable_cores
from jaxrebatch.stages.flow import Load, Outcome, Pending, Rows, Work, in_turn
from jaxrebatch.stages.options import Options
from jaxrebatch.stages.workers import Workers

# Long enough to hide the cost of handing a task over, short enough to even out the workers.
_TASK_SECONDS = {ThreadPool: 0.06, RemotePool: 0.04}
_SHORTEST_TASK_SECONDS = 0.0002
_JOIN_SECONDS = 1e-9  # For each byte, with a margin.
_MOST_THREADS = 64
_EXECUTOR_WORKERS = 32  # An executor does not say how many workers it has.


@final
class Crew:
    """The workers of one stage."""

    def __init__(self, workers: Workers, options: Options, meter: Meter) -> None:
        self._meter, self._most_bytes = meter, buffer_bytes(options)
        self._tuner: WorkerTuner | None = None
        self._seconds_each = 0.0
        self._bytes_each = 0.0
        self._pool: ThreadPool | RemotePool
        is_own = workers.executor in ("thread", "process")
        count = workers.count if isinstance(workers.count, int) else usable_cores()
        if workers.count == "auto" and not is_own:
            count = _EXECUTOR_WORKERS
        self._count = min(count, options.threads or count)
        if workers.executor != "thread":
            self._pool = RemotePool(workers.executor, self._count, meter.label)
            return
        self._pool = ThreadPool()
        if workers.count == "auto" and options.autotune:
            self._tuner = WorkerTuner(options.threads or max(_MOST_THREADS, count))

    def submit(self, work: Work, source: Pending, rows: Rows) -> Pending:
        def start(block: Block) -> Pending:
            return self._start(work, block, rows[: len(block)])

        if self._tuner and not self._tuner.workers:  # Other threads may copy the source meanwhile.
            return source.then(lambda block: start(block).outcome())
        # The workers start now, so they are busy while earlier blocks are handed on.
        if not len(block := source.outcome().block):
            return source
        started = start(block)
        return Pending(source.then(lambda _: started.outcome()).outcome, started.load)

    def _start(self, work: Work, block: Block, rows: Rows) -> Pending:
        count = self._meter.workers = self._tuner.workers if self._tuner else self._count
        if not count:
            return Pending(lambda: self._inline(work, block, rows))
        nbytes = block.nbytes() + len(block) * self._bytes_each
        buffers = nbytes / self._most_bytes if self._bytes_each else 1.0
        tasks = self._tasks_for(len(block), buffers, count)
        bounds = [len(block) * task // tasks for task in range(tasks + 1)]
        # Two tasks wait for each worker, unless they would take too much memory.
        load = Load(workers=max(1 / (2 * count), buffers / tasks))
        started = (
            self._pool.submit(work, block.slice(start, stop), rows[start:stop], count)
            for start, stop in itertools.pairwise(bounds)
        )
        return in_turn(
            [Pending(functools.partial(self._collect, wait, count), load) for wait in started]
        )

    def _tasks_for(self, size: int, buffers: float, workers: int) -> int:
        """Into how many tasks to cut `size` elements, which would fill so many `buffers`."""
        seconds = size * self._seconds_each
        tasks = max(seconds / _TASK_SECONDS[type(self._pool)], 2 * workers * buffers, 1)
        # Idle workers get a share, unless handing it over and joining the results takes longer.
        if seconds > _SHORTEST_TASK_SECONDS * workers + size * self._bytes_each * _JOIN_SECONDS:
            tasks = max(tasks, workers - self._pool.unfinished)
        return min(round(tasks), size, 2 * workers)

    def _collect(self, wait: Callable[[], Timed], count: int) -> Outcome:
        done = waiting(wait)
        self._record(done, count)
        self._meter.worker_seconds += done.seconds / count
        # Results that are ready look free, and blocks would grow until they came in long bursts.
        clock.delegated += done.seconds / max(
            count, _TASK_SECONDS[type(self._pool)] / CHEAP_SECONDS
        )
        return done.outcome

    def _inline(self, work: Work, block: Block, rows: Rows) -> Outcome:
        head = int(_TASK_SECONDS[ThreadPool] / self._seconds_each) + 1 if self._seconds_each else 1
        if self._tuner and self._tuner.is_new and head < len(block):
            # The first trial ends within a slow block, so that its rest can go to threads.
            first = Pending(lambda: self._inline(work, block.slice(0, head), rows[:head]))
            rest = Pending(
                lambda: self._start(work, block.slice(head, len(block)), rows[head:]).outcome()
            )
            return in_turn([first, rest]).outcome()
        done = timed(work, block, rows)
        self._record(done, 0)
        return done.outcome

    def _record(self, done: Timed, count: int) -> None:
        if size := len(done.outcome.block):
            self._seconds_each = max(done.seconds, 1e-9) / size
            self._bytes_each = max(done.outcome.block.nbytes() / size, 1.0)
            if self._tuner:
                self._tuner.record(count, size, done.started, done.seconds, done.cpu_seconds)

    def close(self) -> list[threading.Thread]:
        """Cancels the tasks that have not started. Returns the threads that are about to end."""
        return self._pool.close()
