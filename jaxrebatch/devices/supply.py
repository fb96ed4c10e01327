"""The batches of a loader's pass, placed on the devices ahead of the consumer."""

import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import final

import jax
import numpy as np

from jaxrebatch.devices.distribution import Distribution
from jaxrebatch.devices.exchange import Channel
from jaxrebatch.devices.placement import GROUP, Form, Placer, assembler
from jaxrebatch.devices.rounds import Rounds
from jaxrebatch.elements.arrays import Array
from jaxrebatch.runtime.iterator import Delivery
from jaxrebatch.runtime.pacing import buffer_bytes
from jaxrebatch.runtime.resources import Resources
from jaxrebatch.runtime.state import Position
from jaxrebatch.runtime.stats import Meters
from jaxrebatch.runtime.threads import Background
from jaxrebatch.stages.flow import State
from jaxrebatch.stages.stage import Stage


@final
@dataclasses.dataclass(frozen=True, eq=False)
class MeshFeed:
    distribution: Distribution
    prefetch: int
    timeout: float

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
    def __init__(self, feed: MeshFeed, position: Position, meters: Meters) -> None:
        distribution = feed.distribution
        self._resources = Resources(meters)
        self._lanes = {
            n: distribution.open_lane(n, position, self._resources) for n in position.states
        }
        self._is_awaited = False
        self._channel = None
        if not distribution.target.is_local:
            self._channel = Channel(feed.timeout, lambda: self._is_awaited)
        self._meter = meters.meter("distribute", lambda: "distribute()")
        self._placer = Placer(distribution.target)
        self._deliveries = self._deliver(Rounds(distribution, position, self._lanes, self._channel))
        self._background = None
        if feed.prefetch:
            budget = buffer_bytes(feed.plan.options)
            self._background = Background(self._deliveries, feed.prefetch, budget, self._cancel)
            self._resources.watch(self._background.thread)

    def _deliver(self, rounds: Rounds) -> Generator[tuple[Delivery, int, int], None, None]:
        readies, burst = iter(rounds), 1
        try:
            while (ready := self._meter.time(lambda: next(readies, None))) is not None:
                arrays, assemble = self._placer.arrays(ready.staged), assembler(ready.staged)
                steps, start = len(ready.staged.mask), 0
                step_bytes = sum(local.nbytes for _, local in arrays) // steps
                while start < steps:
                    stop = min(start + burst, steps)
                    placed = self._meter.time(functools.partial(_place, arrays, start, stop))
                    batches = list(map(assemble, zip(*placed, strict=True), range(start, stop)))
                    self._meter.elements += stop - start
                    self._meter.rows += int(np.count_nonzero(ready.staged.mask[start:stop]))
                    del placed
                    # A consumer that waits gets more steps at once. One that is busy gets single
                    # steps, so that the devices hold no more than `prefetch` of them.
                    burst = min(GROUP, 4 * burst) if self._is_awaited else max(1, burst // 2)
                    delivery = Delivery(batches, _shifted(ready.states, start), ready.capacities)
                    yield delivery, stop - start, (stop - start) * step_bytes
                    del batches, delivery
                    start = stop
                del ready, arrays, assemble
        finally:
            for lane in self._lanes.values():
                lane.cursor.close()

    def next(self) -> Delivery | None:
        self._is_awaited = True
        try:
            if self._background is not None:
                return self._background.get()
            return next(self._deliveries, (None,))[0]
        finally:
            self._is_awaited = False

    def _cancel(self) -> None:
        if self._channel is not None:
            self._channel.closed = True
        for lane in self._lanes.values():
            lane.cursor.cancel()

    def close(self, *, wait: bool) -> None:
        if self._background is not None:
            self._background.stop()
        else:
            self._cancel()
            self._deliveries.close()
        self._resources.release(wait=wait)


def _place(
    arrays: Iterable[tuple[Form, Array]], start: int, stop: int
) -> list[Sequence[jax.Array]]:
    return [form.place_each(local[start:stop]) for form, local in arrays]


def _shifted(
    states: Callable[[int], Mapping[int, State]], start: int
) -> Callable[[int], Mapping[int, State]]:
    return lambda k: states(start + k)
