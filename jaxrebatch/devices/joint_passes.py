"""Reading many tiny passes of a loader as one stream, so that they share a start and their groups.

As with a head start, a plan with a Python function is never read early, and rows count only while
their source is unchanged. No thread takes part: the loop is in a hurry, and makes its own steps.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from typing import final

from jaxrebatch.devices.head_start import conditions, is_self_contained
from jaxrebatch.devices.pace import Pace
from jaxrebatch.elements.blocks import Columns
from jaxrebatch.elements.readings import Reading
from jaxrebatch.runtime.handover import popped
from jaxrebatch.runtime.iterator import Delivery, Supply
from jaxrebatch.runtime.state import Position
from jaxrebatch.runtime.stats import Meters
from jaxrebatch.stages.options import Options
from jaxrebatch.stages.running import WithOptions
from jaxrebatch.stages.selection import Repeat
from jaxrebatch.stages.sources import InMemory
from jaxrebatch.stages.stage import Stage

_MOST_SOURCE_BYTES = 1 << 19  # Checking more would take about as long as starting anew.
_FEW_STEPS = 64  # On any machine, such a pass spends most of its time on starting.
_BUDGET = 32 << 20  # What is read ahead stays with the loader between passes.

type Open = Callable[[Position, Meters], Supply]


@final
class JointPasses:
    """Those of one loader, whose plan is indexed and has a row in each step."""

    def __init__(self, plan: Stage, pace: Pace, opener: Callable[[Stage], Open]) -> None:
        """`opener` gives the means to open a plan without threads."""
        self.pace, self.steps = pace, int(plan.length or 0)
        blocks = [stage.block for stage in plan.walk() if isinstance(stage, InMemory)]
        is_tiny = sum(block.nbytes() for block in blocks) <= _MOST_SOURCE_BYTES
        self.may_pay = is_tiny and is_self_contained(plan)
        self._sources = [block for block in blocks if isinstance(block, Columns)]
        budget = min(plan.options.memory_budget or _BUDGET, _BUDGET)
        repeated = WithOptions((Repeat((plan,), None),), Options(threads=1, memory_budget=budget))
        self._open_repeated, self.open_alone = opener(repeated), opener(plan)
        self.waiting: list[_Stream] = []  # For the next pass. Whoever pops it owns it.

    def open(self, position: Position, meters: Meters) -> Supply | None:
        """The supply of the pass at `position`, if that is best read with those after it."""
        stream = popped(self.waiting)
        was_finished = self.pace.last_pass_seconds < math.inf
        is_brief = self.pace.passes_are_brief or (was_finished and self.steps <= _FEW_STEPS)
        is_due = self.may_pay and self.pace.is_hurried and is_brief
        is_due = is_due and position.states == {0: {}} and not position.seams
        if stream is not None and not (is_due and stream.leads_to(position)):
            stream.supply.close(wait=False)
            self.may_pay &= not is_due  # A loop that refills or jumps will do so again.
            return None
        if not is_due:
            return None
        if stream is None:
            start = _after(dataclasses.replace(position, epoch=0), position.epoch * self.steps)
            readings = list(map(Reading.of_all, self._sources))
            stream = _Stream(self._open_repeated(start, own := Meters()), own, readings)
        meters.take_over(stream.meters)
        return _Pass(self, stream, position, meters)

    def stop(self) -> None:
        self.may_pay = False
        if (stream := popped(self.waiting)) is not None:
            stream.supply.close(wait=False)


@final
@dataclasses.dataclass(eq=False)
class _Stream:
    """The steps of all passes from one on."""

    supply: Supply
    meters: Meters
    readings: list[Reading]
    following: tuple[object, ...] = ()  # The conditions of the pass that comes next.
    placed: Delivery | None = None

    def _is_current(self) -> bool:
        return all(reading.still_holds() for reading in self.readings)

    def leads_to(self, position: Position) -> bool:
        return self.following == conditions(position) and self._is_current()

    def steps(self) -> Delivery | None:
        """Those that are placed and not yet taken. None if there is no going on."""
        if not (self.placed and self.placed.items):
            self.placed = None
            with contextlib.suppress(Exception):  # The pass itself meets it, and names its place.
                self.placed = self.supply.next() if self._is_current() else None
        return self.placed


@final
class _Pass:
    def __init__(
        self, passes: JointPasses, stream: _Stream, start: Position, meters: Meters
    ) -> None:
        self._passes, self._start, self._meters = passes, start, meters
        self._stream: _Stream | None = stream
        self._alone: Supply | None = None  # Makes the rest, if the stream cannot.
        self._count, self._returned_at, self._delivered = 0, 0.0, 0

    def next(self) -> Delivery | None:
        if self._alone is not None:
            return self._alone.next()
        passes, stream, first = self._passes, self._stream, self._count
        if self._delivered:
            passes.pace.record_loop(time.perf_counter() - self._returned_at, self._delivered)
        if stream is None:
            return None
        if (placed := stream.steps()) is None:
            passes.stop()
            self.close(wait=False)
            self._alone = passes.open_alone(_after(self._start, first), self._meters)
            return self._alone.next()
        items = placed.items[: passes.steps - first]
        del placed.items[: len(items)]
        self._count, self._delivered = first + len(items), len(items)
        if self._count == passes.steps:
            epoch, self._stream = self._start.epoch + 1, None
            following = dataclasses.replace(self._start, epoch=epoch, capacities=placed.capacities)
            stream.following = conditions(following)
            passes.waiting[:] = [stream]
        self._returned_at = time.perf_counter()
        return Delivery(items, lambda k: {0: {"count": first + k}}, placed.capacities)

    def close(self, *, wait: bool) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.supply.close(wait=wait)
            self._passes.pace.last_pass_seconds = math.inf  # Its end was not reached.
        if self._alone is not None:
            self._alone.close(wait=wait)


def _after(position: Position, steps: int) -> Position:
    return dataclasses.replace(position, states={0: {"count": steps}})
