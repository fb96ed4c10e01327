"""Making the first step of a loader's next pass while the last steps of this one are in use.

Between passes a loop may refill its arrays, or change what its functions do. So a plan with such
functions is only opened, and a step counts only if the rows that it read are unchanged.
"""

import contextlib
import math
import queue
import time
from collections.abc import Callable
from typing import Any, Protocol, final

import jax

from jaxrebatch.elements.readings import Reading
from jaxrebatch.runtime.handover import Bell, popped
from jaxrebatch.runtime.state import Position
from jaxrebatch.runtime.threads import start_thread
from jaxrebatch.stages.stage import Stage

# A start takes a few milliseconds, which are nothing beside a longer pass or a longer pause.
_SHORT_PASS_SECONDS, _SHORT_PAUSE_SECONDS = 20.0, 1.0
_MOST_BYTES = 4 << 20  # Checking more rows would take about as long as starting anew.


class HeldSupply(Protocol):
    def start_threads(self) -> None:
        """They do nothing yet."""

    def make_first(self) -> list[Reading]:
        """Makes the first delivery and nothing more. Returns what it read for that."""

    def go_on(self) -> None: ...

    def close(self, *, wait: bool) -> None: ...


@final
class HeadStarts[S: HeldSupply]:
    """Those of one loader. A loop gets them once it has shown that one pass follows another."""

    def __init__(self, plan: Stage) -> None:
        self._may_read = is_self_contained(plan)
        # Opening a stream may call a user's function.
        self._may_pay = self._may_read or all(stage.indexed for stage in plan.walk())
        self._started_at = self._ended_at = -math.inf
        self._follows_a_pass = False
        self._next: list[_HeadStart[S]] = []

    def pass_starts(self, position: Position) -> S | None:
        """The supply that was made for `position`, if there is one and it still holds."""
        self._started_at = time.monotonic()
        self._follows_a_pass = self._started_at - self._ended_at < _SHORT_PAUSE_SECONDS
        if (head_start := popped(self._next)) is None:
            return None
        supply = head_start.claim(position)
        self._may_pay &= not head_start.was_in_vain
        return supply

    def stop(self) -> None:
        self._may_pay = False
        if (head_start := popped(self._next)) is not None:
            head_start.cancel()

    def pass_ends(self, following: Position, open_held: Callable[[], S] | None) -> None:
        self._ended_at = time.monotonic()
        is_short = self._ended_at - self._started_at < _SHORT_PASS_SECONDS
        if open_held and self._may_pay and self._follows_a_pass and is_short:
            self._next[:] = [_HeadStart(following, open_held, reads=self._may_read)]


@final
class _HeadStart[S: HeldSupply]:
    """Its thread makes the supply, and a moment later either sets it going or closes it."""

    def __init__(self, position: Position, open_held: Callable[[], S], *, reads: bool) -> None:
        self._conditions, self._reads = conditions(position), reads
        self._offer: list[tuple[S, list[Reading]]] = []  # Whoever pops it owns it.
        self._made = Bell()
        self._verdict = queue.SimpleQueue[bool]()  # Whether a pass has taken the supply.
        self.was_in_vain = False
        start_thread(lambda: self._run(open_held), self.cancel, "head-start")

    def cancel(self) -> None:
        self._verdict.put(False)

    def _run(self, open_held: Callable[[], S]) -> None:
        try:
            supply = self._make(open_held)
        finally:
            self._made.ring()
        with contextlib.suppress(queue.Empty):
            if (
                supply is not None
                and self._verdict.get(timeout=_SHORT_PAUSE_SECONDS)
                and self._reads
            ):
                supply.go_on()  # Waking its threads would hold the loop up.
        if (unclaimed := popped(self._offer)) is not None:
            unclaimed[0].close(wait=False)

    def _make(self, open_held: Callable[[], S]) -> S | None:
        # An error is left for the pass itself to meet.
        with contextlib.suppress(Exception), contextlib.ExitStack() as unless_offered:
            unless_offered.callback((supply := open_held()).close, wait=False)
            readings = supply.make_first() if self._reads else []
            if sum(reading.rows.nbytes() for reading in readings) <= _MOST_BYTES:
                supply.start_threads()
                unless_offered.pop_all()
                self._offer.append((supply, readings))
                return supply
        self.was_in_vain = True
        return None

    def claim(self, position: Position) -> S | None:
        self._made.wait()
        if (offer := popped(self._offer)) is None:
            return None
        (supply, readings), holds = offer, False
        try:
            if conditions(position) == self._conditions:
                holds = all(reading.still_holds() for reading in readings)
                self.was_in_vain = not holds
        finally:
            self._verdict.put(holds)
            if not holds:
                supply.close(wait=False)
        return supply if holds else None


def is_self_contained(plan: Stage) -> bool:
    """Whether `plan` may be read early: it has no Python function, and no thread of its own."""
    return all(stage.self_contained and not stage.lookahead for stage in plan.walk())


def conditions(position: Position) -> tuple[Any, ...]:
    """All that decides a pass's batches, besides its sources."""
    where = (position.epoch, position.lanes, position.states, position.seams)
    return (*where, position.capacities, jax.enable_x64.value, jax.default_device.value)
