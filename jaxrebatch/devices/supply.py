"""The batches of a loader's pass, placed on the devices ahead of the consumer."""

import dataclasses
import functools
import math
import time
from collections.abc import Generator
from typing import final

from jaxrebatch.devices.distribution import Distribution
from jaxrebatch.devices.exchange import Channel
from jaxrebatch.devices.masks import Masks
from jaxrebatch.devices.pace import Pace
from jaxrebatch.devices.placement import Placer
from jaxrebatch.devices.rounds import Rounds
from jaxrebatch.devices.steps import Steps
from jaxrebatch.runtime.iterator import Delivery
from jaxrebatch.runtime.pacing import block_bytes, buffer_bytes
from jaxrebatch.runtime.resources import Resources
from jaxrebatch.runtime.state import Position
from jaxrebatch.runtime.stats import Meters, clock, waiting
from jaxrebatch.runtime.threads import Background
from jaxrebatch.stages.stage import Stage

# A stream comes in bursts, as it opens a file or fills a window. So many blocks ahead even them out.
_STREAM_BLOCKS = 4


def _worked_seconds() -> float:
    return time.thread_time() + clock.delegated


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
        self._channel: Channel | None = None
        if not distribution.target.is_local:
            self._channel = Channel(feed.timeout, lambda: self._is_awaited)
        self._meter = meters.meter("distribute", lambda: "distribute()")
        self._budget, watch = buffer_bytes(options), self._resources.watch
        rounds = Rounds(distribution, position, self._lanes, self._channel, self._resources.copiers)
        self._staged = Background(self._stage(rounds), self._budget, self._cancel, watch)
        self._placed = Background(self._place(), self._budget, self._staged.stop, watch, naps=True)
        self._is_brief = feed.pace.passes_are_brief and not feed.plan.live
        depth = 1 if feed.plan.indexed or feed.plan.live else _STREAM_BLOCKS
        self._blocks_ahead = 0 if self._is_brief or not feed.prefetch else depth
        # The loop waits for the first step anyway, and gets a cheap one sooner by making it. A stream
        # or a first pass stays on one thread, since its source may be tied to the one that opened it.
        if not (feed.plan.indexed and feed.pace.reads_are_cheap):
            self._staged.run_ahead(self._blocks_ahead)
        self._returned_at, self._delivered = 0.0, 0

    def _stage(self, rounds: Rounds) -> Generator[tuple[Steps, int, int], None, None]:
        readies, feed, spent = iter(rounds), self._feed, 0.0
        most_bytes = block_bytes(feed.plan, feed.plan.options)
        rounds.wanted = feed.pace.to_read if self._is_brief else 1
        feed.pace.last_pass_seconds = math.inf
        try:
            while True:
                start, worked = time.perf_counter(), _worked_seconds()
                if (ready := self._meter.time(lambda: next(readies, None))) is None:
                    feed.pace.last_pass_seconds = spent
                    return
                steps = Steps(ready, feed.placer.arrays(ready.staged))
                spent += (seconds := time.perf_counter() - start)
                # Waiting for the GIL inflates the time many times over, but not the CPU time.
                cost = max(_worked_seconds() - worked, seconds / 10)
                feed.pace.record_read(steps, cost, most_bytes)
                rounds.wanted = 1 if feed.plan.live else feed.pace.to_read
                self._meter.elements += steps.size
                self._meter.rows += ready.staged.real_rows
                yield steps, 1, steps.nbytes
                del ready, steps
        finally:
            for lane in self._lanes.values():
                lane.cursor.close()

    def _next_staged(self) -> Steps | None:
        if self._is_awaited and self._blocks_ahead:
            self._resources.copiers.help_until(lambda: self._staged.count)
        return self._staged.get()

    def _place(self) -> Generator[tuple[Delivery, int, int], None, None]:
        masks = Masks()
        while (steps := waiting(self._next_staged)) is not None:
            start, step_bytes = 0, max(1, steps.nbytes // steps.size)
            while start < steps.size:
                count = self._feed.pace.to_place(self._feed.prefetch)
                stop = min(start + max(1, min(count, self._budget // step_bytes)), steps.size)
                place = functools.partial(steps.place, start, stop, masks)
                yield self._meter.time(place), stop - start, (stop - start) * step_bytes
                start = stop
            del steps, place

    def next(self) -> Delivery | None:
        if self._delivered and self._feed.prefetch:
            self._feed.pace.record_loop(time.perf_counter() - self._returned_at, self._delivered)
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
        self._staged.run_ahead(self._blocks_ahead)
        self._placed.run_ahead(0 if self._feed.pace.is_hurried else self._feed.prefetch)

    def _cancel(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.closed = True
        for lane in self._lanes.values():
            lane.cursor.cancel()

    def close(self, *, wait: bool) -> None:
        self._placed.stop()
        self._resources.release(wait=wait)
