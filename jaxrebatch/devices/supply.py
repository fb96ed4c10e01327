"""The batches of a loader's pass, placed on the devices ahead of the consumer."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Generator, Mapping
from typing import final

from jaxrebatch.devices.distribution import Distribution
from jaxrebatch.devices.exchange import Channel
from jaxrebatch.devices.head_start import HeadStarts
from jaxrebatch.devices.joint_passes import JointPasses
from jaxrebatch.devices.masks import Masks
from jaxrebatch.devices.overlap import LEAD, held_back
from jaxrebatch.devices.pace import Pace
from jaxrebatch.devices.placement import Placer
from jaxrebatch.devices.rounds import Rounds
from jaxrebatch.devices.steps import Steps
from jaxrebatch.elements.readings import Reading
from jaxrebatch.runtime.background import Background
from jaxrebatch.runtime.iterator import Delivery, Supply
from jaxrebatch.runtime.pacing import buffer_bytes
from jaxrebatch.runtime.resources import Resources
from jaxrebatch.runtime.state import Position
from jaxrebatch.runtime.stats import Meters, clock, waiting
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
    # What a finished pass leaves to whichever starts next.
    spare: dict[str, Masks] = dataclasses.field(default_factory=dict)

    takes_ahead = False

    @property
    def plan(self) -> Stage:
        return self.distribution.plan

    @property
    def own_lane(self) -> int | None:
        return self.distribution.own_lane

    @functools.cached_property
    def lead(self) -> int:
        """The steps to place before a step is handed over. A live source may not have them yet."""
        must_lead = self.distribution.target.has_gpus and not self.plan.live
        return min(self.prefetch, LEAD) if must_lead else 0

    def steps(self, lanes: int) -> float | None:
        """The number of steps in a pass, if the plan shows it."""
        return self.plan.length if lanes == 1 and self.distribution.batching.nonempty else None

    def seekable(self, lanes: int) -> bool:
        return self.plan.indexed and self.steps(lanes) is not None

    def adopt(self, position: Position) -> Position:
        return self.distribution.adopt(position)

    @functools.cached_property
    def head_starts(self) -> HeadStarts[MeshSupply]:
        return HeadStarts(self.plan)

    @functools.cached_property
    def joint_passes(self) -> JointPasses | None:
        distribution = self.distribution
        is_finite = self.seekable(1) and 0 < (self.plan.length or 0) < math.inf
        if not (is_finite and self.prefetch and distribution.target.is_local):
            return None
        opener = functools.partial(_hurried_opener, distribution, self.timeout, self.placer)
        return JointPasses(self.plan, self.pace, opener)

    def open(self, position: Position, meters: Meters) -> Supply:
        if (supply := self.head_starts.pass_starts(position)) is not None:
            meters.take_over(supply.meters)
            return supply
        joint = self.joint_passes and self.joint_passes.open(position, meters)
        return joint or MeshSupply(self, position, meters)


def _hurried_opener(
    distribution: Distribution, timeout: float, placer: Placer, plan: Stage
) -> Callable[[Position, Meters], Supply]:
    feed = MeshFeed(dataclasses.replace(distribution, plan=plan), 0, timeout, placer)
    feed.pace.is_hurried = True
    return functools.partial(MeshSupply, feed)


@final
class MeshSupply:
    """One thread reads and stages blocks of steps, and another places steps on the devices.

    A consumer that comes back at once would only fight the second thread for the GIL. It places
    the steps itself, many at a time.
    """

    def __init__(self, feed: MeshFeed, position: Position, meters: Meters) -> None:
        distribution, options = feed.distribution, feed.plan.options
        self._feed, self._position, self.meters = feed, position, meters
        self._resources = Resources(meters)
        self._lanes = {
            n: distribution.open_lane(n, position, self._resources) for n in position.states
        }
        self._is_awaited = False
        self._channel: Channel | None = None
        if not distribution.target.is_local:
            self._channel = Channel(feed.timeout, lambda: self._is_awaited)
        self._meter = meters.meter("distribute", lambda: "distribute()")
        self._budget, watch = buffer_bytes(options), self._resources.watch
        copiers = self._resources.copiers
        rounds = Rounds(distribution, position, self._lanes, self._channel, copiers)
        self._staged = Background(
            self._stage(rounds), self._budget, self._cancel, watch, chores=copiers
        )
        placed = self._place()
        if lead := feed.lead:
            # Another host may not agree on later steps until this one has joined its current step.
            placed = held_back(
                placed, lambda: 0 if rounds.is_exchanging else lead, 2 * self._budget
            )
        self._placed = Background(placed, self._budget, self._staged.stop, watch, naps=True)
        self._is_brief = feed.pace.passes_are_brief and not feed.plan.live
        depth = 1 if feed.plan.indexed or feed.plan.live else _STREAM_BLOCKS
        self._blocks_ahead = 0 if self._is_brief or not feed.prefetch else depth
        self._returned_at, self._waited, self._delivered = 0.0, 0.0, 0
        self._first: Delivery | None = None  # Made before the pass began.

    def _begin(self) -> None:
        # The loop waits for the first step anyway, and gets it sooner by making it. A stream or a
        # first pass stays on one thread, since its source may be tied to the one that opened it.
        feed = self._feed
        if not (feed.plan.indexed and feed.pace.has_read):
            self._staged.run_ahead(self._blocks_ahead)
        if not feed.pace.is_hurried:
            self.start_threads()

    def start_threads(self) -> None:
        """Starting one takes much longer once another is at work."""
        if self._feed.prefetch:
            self._placed.start()
        if self._blocks_ahead:
            self._staged.start()

    def make_first(self) -> list[Reading]:
        readings: list[Reading] = []
        self._resources.readings = readings
        self._first = self._placed.get()
        self._resources.readings = None
        return readings

    def _stage(self, rounds: Rounds) -> Generator[tuple[Steps, int, int]]:
        readies, feed, spent = iter(rounds), self._feed, 0.0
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
                feed.pace.record_read(steps, cost, feed.distribution.block_bytes)
                rounds.wanted = 1 if feed.plan.live else feed.pace.to_read
                self._meter.elements += steps.size
                self._meter.rows += ready.staged.real_rows
                yield steps, 1, steps.nbytes
                del ready, steps
        finally:
            for lane in self._lanes.values():
                lane.cursor.close()

    def _place(self) -> Generator[tuple[Delivery, int, int]]:
        masks = self._feed.spare.pop("masks", None) or Masks()
        capacities: Mapping[str, int] | None = None  # Until there is a step.
        placed = 0
        while (steps := waiting(self._staged.get)) is not None:
            start, step_bytes = 0, max(1, steps.nbytes // steps.size)
            while start < steps.size:
                # Early in a pass the loop has few steps in hand, and cannot wait for many more.
                count = self._feed.pace.to_place(min(self._feed.prefetch, placed))
                stop = min(start + max(1, min(count, self._budget // step_bytes)), steps.size)
                place = functools.partial(steps.place, start, stop, masks)
                yield self._meter.time(place), stop - start, (stop - start) * step_bytes
                start, placed = stop, placed + stop - start
            capacities = steps.ready.capacities
            del steps, place
        if self._feed.pace.is_hurried:
            self._feed.spare["masks"] = masks
        if capacities is not None:
            self._look_to_next_pass(capacities)

    def _look_to_next_pass(self, capacities: Mapping[str, int]) -> None:
        feed, last = self._feed, self._position
        start = feed.distribution.position(0, last.epoch + 1, last.lanes, capacities)
        # A hurried loop leaves no time for it, and hosts would have to agree on it.
        can_start = feed.prefetch and not feed.pace.is_hurried and feed.distribution.target.is_local
        open_held = functools.partial(MeshSupply, feed, start, Meters())
        feed.head_starts.pass_ends(start, open_held if can_start else None)

    def next(self) -> Delivery | None:
        asked_at = time.perf_counter()
        delivery, self._first = self._first or self._next_placed(), None
        if delivery is not None:
            self._returned_at, self._delivered = time.perf_counter(), len(delivery.items)
            self._waited = self._returned_at - asked_at
        return delivery

    def _next_placed(self) -> Delivery | None:
        if is_first := not self._delivered:
            self._begin()  # Only now does an iterator hold this, and close it on any error.
        elif self._feed.prefetch:
            away = time.perf_counter() - self._returned_at
            self._feed.pace.record_loop(away, self._delivered, self._waited)
            self.go_on()
        self._is_awaited = True
        try:
            delivery = self._placed.get()
        finally:
            self._is_awaited = False
        if is_first and delivery is not None:
            self.go_on()  # Not before the first step, which comes sooner without a handover.
        return delivery

    def go_on(self) -> None:
        self._staged.run_ahead(self._blocks_ahead)
        self._placed.run_ahead(0 if self._feed.pace.is_hurried else self._feed.prefetch)

    def _cancel(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.closed = True
        for lane in self._lanes.values():
            lane.cursor.cancel()

    def close(self, *, wait: bool) -> None:
        self._first = None
        self._placed.stop()
        self._resources.release(wait=wait)
