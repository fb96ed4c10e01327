"""The batches of a loader's pass, placed on the devices ahead of the consumer."""

import dataclasses
import functools
import math
import time
from collections.abc import Generator
from typing import NamedTuple, final

from jaxrebatch.devices.distribution import Distribution
from jaxrebatch.devices.exchange import Channel
from jaxrebatch.devices.groups import GROUP, place_steps
from jaxrebatch.devices.placement import Form, Placer, assembler
from jaxrebatch.devices.rounds import Ready, Rounds
from jaxrebatch.elements.arrays import Array
from jaxrebatch.runtime.iterator import Delivery
from jaxrebatch.runtime.pacing import block_bytes, buffer_bytes
from jaxrebatch.runtime.resources import Resources
from jaxrebatch.runtime.state import Position
from jaxrebatch.runtime.stats import Meters, clock, waiting
from jaxrebatch.runtime.threads import Background
from jaxrebatch.stages.stage import Stage

_BRIEF_SECONDS = 0.002  # A pass that is read in less is not worth a thread of its own.
_PLACING_SECONDS = 50e-6  # Of one array.
_HANDOVER_SECONDS = 300e-6


def _worked_seconds() -> float:
    return time.thread_time() + clock.delegated


class Steps(NamedTuple):
    """Staged steps, with their arrays in the order in which they are placed."""

    ready: Ready
    arrays: list[tuple[Form, Array]]

    @property
    def size(self) -> int:
        return len(self.ready.staged.mask)

    @property
    def nbytes(self) -> int:
        return sum(steps.nbytes for _, steps in self.arrays)

    def place(self, start: int, stop: int) -> Delivery:
        staged, states, capacities = self.ready
        placed = place_steps([(form, steps[start:stop]) for form, steps in self.arrays])
        batches = list(map(assembler(staged), zip(*placed, strict=True), range(start, stop)))
        return Delivery(batches, lambda k: states(start + k), capacities)


@final
class Pace:
    """Whether the consumer comes back sooner than a thread could place a step for it."""

    def __init__(self) -> None:
        self.arrays = 1
        self.is_hurried = False
        self.wanted = 1  # The steps to read at once.
        self.last_pass_seconds = math.inf  # That all its reading took.
        self._quick_steps = 0

    @property
    def placing_seconds(self) -> float:
        """Roughly what a step costs when another thread places it and hands it over."""
        return _HANDOVER_SECONDS + _PLACING_SECONDS * self.arrays

    def record(self, seconds: float, steps: int) -> None:
        is_quick = seconds < steps * self.placing_seconds
        self._quick_steps = (
            self._quick_steps + steps if is_quick else min(self._quick_steps, 8) // 2
        )
        self.is_hurried = self._quick_steps >= 4


@final
@dataclasses.dataclass(frozen=True, eq=False)
class MeshFeed:
    distribution: Distribution
    prefetch: int
    timeout: float
    placer: Placer
    pace: Pace = dataclasses.field(default_factory=Pace)

    takes_ahead = False

    @property
    def plan(self) -> Stage:
        return self.distribution.plan

    @property
    def own_lane(self) -> int | None:
        return self.distribution.own_lane

    def steps(self, lanes: int) -> float | None:
        """The number of steps in a pass, if the plan shows it."""
        return self.plan.length if lanes == 1 and self.distribution.batching.nonempty else None

    def seekable(self, lanes: int) -> bool:
        return self.plan.indexed and self.steps(lanes) is not None

    def adopt(self, position: Position) -> Position:
        return self.distribution.adopt(position)

    def open(self, position: Position, meters: Meters) -> "MeshSupply":
        return MeshSupply(self, position, meters)


@final
class MeshSupply:
    """One thread reads and stages blocks of steps, and another places steps on the devices.

    A consumer that comes back at once would only fight the second thread for the GIL. It places
    the steps itself, many at a time.
    """

    def __init__(self, feed: MeshFeed, position: Position, meters: Meters) -> None:
        distribution, options = feed.distribution, feed.plan.options
        self._feed, self._resources = feed, Resources(meters)
        self._lanes = {
            n: distribution.open_lane(n, position, self._resources) for n in position.states
        }
        self._is_awaited = False
        self._channel = None
        if not distribution.target.is_local:
            self._channel = Channel(feed.timeout, lambda: self._is_awaited)
        self._meter = meters.meter("distribute", lambda: "distribute()")
        self._budget, watch = buffer_bytes(options), self._resources.watch
        rounds = Rounds(distribution, position, self._lanes, self._channel)
        self._staged = Background(self._stage(rounds), self._budget, self._cancel, watch)
        self._placed = Background(self._place(), self._budget, self._staged.stop, watch)
        self._is_brief = feed.pace.last_pass_seconds < _BRIEF_SECONDS and not feed.plan.live
        self._staged.run_ahead(0 if self._is_brief else min(feed.prefetch, 1))
        self._returned_at, self._delivered = 0.0, 0

    def _stage(self, rounds: Rounds) -> Generator[tuple[Steps, int, int], None, None]:
        readies, feed, spent = iter(rounds), self._feed, 0.0
        most_bytes = block_bytes(feed.plan, feed.plan.options)
        rounds.wanted = feed.pace.wanted if self._is_brief else 1
        feed.pace.last_pass_seconds = math.inf
        try:
            while True:
                start, worked = time.perf_counter(), _worked_seconds()
                if (ready := self._meter.time(lambda: next(readies, None))) is None:
                    feed.pace.last_pass_seconds = spent
                    return
                steps = Steps(ready, feed.placer.arrays(ready.staged))
                spent += (seconds := time.perf_counter() - start)
                feed.pace.arrays = len(steps.arrays)
                # Waiting for the GIL inflates the time many times over, but not the CPU time.
                cost = max(_worked_seconds() - worked, seconds / 10)
                is_cheap = cost < 2 * steps.size * feed.pace.placing_seconds
                is_small = steps.nbytes * GROUP <= steps.size * most_bytes
                wants_groups = feed.pace.is_hurried and not feed.plan.live
                rounds.wanted = feed.pace.wanted = (
                    GROUP if wants_groups and is_cheap and is_small else 1
                )
                self._meter.elements += steps.size
                self._meter.rows += ready.staged.real_rows
                yield steps, 1, steps.nbytes
                del ready, steps
        finally:
            for lane in self._lanes.values():
                lane.cursor.close()

    def _place(self) -> Generator[tuple[Delivery, int, int], None, None]:
        while (steps := waiting(self._staged.get)) is not None:
            start, step_bytes = 0, max(1, steps.nbytes // steps.size)
            while start < steps.size:
                # Each handover wakes a thread, which the consumer waits for, so it brings several.
                count = GROUP if self._feed.pace.is_hurried else self._feed.prefetch
                stop = min(start + max(1, min(count, self._budget // step_bytes)), steps.size)
                place = functools.partial(steps.place, start, stop)
                yield self._meter.time(place), stop - start, (stop - start) * step_bytes
                start = stop
            del steps, place

    def next(self) -> Delivery | None:
        if self._delivered and self._feed.prefetch:
            self._feed.pace.record(time.perf_counter() - self._returned_at, self._delivered)
            self._place_ahead()
        self._is_awaited = True
        try:
            delivery = self._placed.get()
        finally:
            self._is_awaited = False
        if delivery is not None:
            self._place_ahead()  # Not before the first step, which comes sooner without a handover.
            self._returned_at, self._delivered = time.perf_counter(), len(delivery.items)
        return delivery

    def _place_ahead(self) -> None:
        self._placed.run_ahead(0 if self._feed.pace.is_hurried else self._feed.prefetch)

    def _cancel(self) -> None:
        if self._channel is not None:
            self._channel.closed = True
        for lane in self._lanes.values():
            lane.cursor.cancel()

    def close(self, *, wait: bool) -> None:
        self._placed.stop()
        self._resources.release(wait=wait)
