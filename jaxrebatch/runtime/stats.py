"""Where a pipeline's time goes."""

import dataclasses
import threading
import time
from collections.abc import Callable, Hashable
from typing import final

import jax

from jaxrebatch.runtime.tables import html_table, text_table

_Trace = jax.profiler.TraceAnnotation


class _Clock(threading.local):
    nested = 0.0  # The seconds spent in inner meters.
    delegated = 0.0  # The seconds that results from workers stand for, waited for or not.


clock = _Clock()


@dataclasses.dataclass(eq=False)
class Meter:
    """The running totals of one stage."""

    label: str
    seconds: float = 0.0
    worker_seconds: float = 0.0  # Each task's time, divided by the number of workers.
    elements: int = 0
    rows: int = 0
    skipped: int = 0
    workers: int = 0
    shown: bool = True

    def time[T](self, work: Callable[[], T]) -> T:
        """Runs `work`, and counts the time that it does not spend in other meters."""
        outer, clock.nested, start = clock.nested, 0.0, time.perf_counter()
        try:
            if not _Trace.is_enabled():
                return work()
            with _Trace(f"jaxrebatch.{self.label}"):
                return work()
        finally:
            elapsed = time.perf_counter() - start
            self.seconds += elapsed - clock.nested
            clock.nested = outer + elapsed


def waiting[T](wait: Callable[[], T]) -> T:
    """Runs `wait`, and counts its time for no stage: another thread's meter has it."""
    return Meter("wait").time(wait)


@final
@dataclasses.dataclass(frozen=True)
class StageStats:
    """One row of `Stats`. With workers, `seconds` is their time divided by their number."""

    stage: str
    seconds: float
    elements: int
    rows: int
    workers: int
    skipped: int


@final
@dataclasses.dataclass(frozen=True, repr=False)
class Stats:
    """What `iterator.stats()` gives. It prints as a table, and includes work that was prefetched.

    >>> iterator = iter(jr.range(6).batch(2))
    >>> _ = list(iterator)
    >>> [(row.stage, row.elements, row.rows) for row in iterator.stats().stages]
    [('range(start=0, stop=6, step=1)', 6, 6), ('batch(size=2)', 3, 6)]
    """

    stages: tuple[StageStats, ...]
    waited_seconds: float
    elapsed_seconds: float

    @property
    def wait_fraction(self) -> float:
        """The share of the time since the first `next` that the consumer spent waiting."""
        return min(1.0, self.waited_seconds / self.elapsed_seconds) if self.elapsed_seconds else 0.0

    @property
    def bottleneck(self) -> str | None:
        """The stage that took the most time."""
        slowest = max(self.stages, key=lambda row: row.seconds, default=None)
        return slowest.stage if slowest and slowest.seconds else None

    @property
    def skipped(self) -> int:
        """How many elements `skip_errors` has dropped."""
        return sum(row.skipped for row in self.stages)

    def _table(self) -> tuple[list[str], list[list[str]], str]:
        total = sum(row.seconds for row in self.stages) or 1.0
        rows = [
            [
                row.stage,
                f"{row.seconds:.3f}",
                f"{row.seconds / total:.0%}",
                f"{row.rows:,}",
                str(row.workers or ""),
                str(row.skipped or ""),
            ]
            for row in self.stages
        ]
        summary = (
            f"The consumer waited {self.wait_fraction:.1%} of {self.elapsed_seconds:.3f} s. "
            f"Bottleneck: {self.bottleneck or 'none yet'}"
        )
        return ["stage", "seconds", "share", "rows", "workers", "skipped"], rows, summary

    def __repr__(self) -> str:
        return text_table(*self._table())

    def _repr_html_(self) -> str:
        return html_table(*self._table())


class Meters:
    """The meters of one iterator. Inner datasets of one shape share theirs."""

    def __init__(self) -> None:
        self._meters: dict[Hashable, Meter] = {}
        self.waited = 0.0
        self.started: float | None = None
        self.ended: float | None = None

    def meter(self, key: Hashable, label: Callable[[], str]) -> Meter:
        return self._meters.get(key) or self._meters.setdefault(key, Meter(label()))

    def take_over(self, other: Meters) -> None:
        self._meters.update(other._meters)

    def stats(self) -> Stats:
        rows = tuple(
            StageStats(
                m.label, m.seconds + m.worker_seconds, m.elements, m.rows, m.workers, m.skipped
            )
            for m in list(self._meters.values())
            if m.shown
        )
        end = self.ended or time.perf_counter()
        return Stats(rows, self.waited, 0.0 if self.started is None else end - self.started)
