"""The iterator of datasets and loaders."""

import dataclasses
import time
import weakref
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple, Protocol, Self, final

from jaxrebatch.runtime import state as state_format
from jaxrebatch.runtime.execution import Execution
from jaxrebatch.runtime.extension import extended, with_seams
from jaxrebatch.runtime.resources import Resources
from jaxrebatch.runtime.state import Position
from jaxrebatch.runtime.stats import Meters, Stats
from jaxrebatch.runtime.threads import Closed
from jaxrebatch.stages import checks
from jaxrebatch.stages.flow import State
from jaxrebatch.stages.randomness import FIRST_EPOCH
from jaxrebatch.stages.stage import Stage

# Taking a whole block apart at once would fill the cache, and set off the garbage collector.
_MOST_DELIVERED = 256


class Delivery(NamedTuple):
    """Some items for the consumer, and the lanes' states after the first k of them."""

    items: list[Any]
    states: Callable[[int], Mapping[int, State]]
    capacities: Mapping[str, int] = {}


class Supply(Protocol):
    """The deliveries from one position on."""

    def next(self) -> Delivery | None: ...

    def close(self, *, wait: bool) -> None: ...


class Feed(Protocol):
    """What an iterator iterates over."""

    @property
    def plan(self) -> Stage:
        """The prepared plan, as written."""

    @property
    def takes_ahead(self) -> bool:
        """Whether its consumer heeds `Position.ahead`."""

    def seekable(self, lanes: int) -> bool:
        """Whether each step is one element of an indexed plan."""

    @property
    def own_lane(self) -> int | None:
        """This host's lane, if each host has a plan of its own."""

    def adopt(self, position: Position) -> Position:
        """The part of a restored position that this host needs. Raises if it cannot go on from it."""

    def open(self, position: Position, meters: Meters) -> Supply: ...


@dataclasses.dataclass(slots=True)
class Progress:
    """What a loader's next pass takes over from an iterator, which may be gone by then."""

    step: int
    lanes: int
    capacities: Mapping[str, int]


class Checkpointable:
    """Makes a class that has `get_state` and `set_state` an Orbax v1 checkpointable."""

    async def save(self, directory: Any) -> Coroutine[Any, Any, None]:
        """Called by Orbax."""
        from jaxrebatch import checkpoint  # Importing Orbax takes seconds.

        return checkpoint.begin_save(self, directory)

    async def load(self, directory: Any) -> Coroutine[Any, Any, None]:
        """Called by Orbax."""
        from jaxrebatch import checkpoint

        return checkpoint.begin_load(self, directory)


@final
class Iterator[T](Checkpointable):
    """What `iter(dataset)` and `iter(loader)` give: an iterator that can be saved and restored.

    It is a context manager and an Orbax checkpointable, and it stops its threads when dropped.

    >>> dataset = jr.range(5)
    >>> first, second = iter(dataset), iter(dataset)
    >>> first.skip(3)
    >>> second.set_state(first.get_state())
    >>> second.step, [int(x) for x in second]
    (3, [3, 4])
    >>> second.close()
    >>> second.stats().stages[0].rows
    2
    """

    def __init__(
        self,
        feed: Feed,
        start: Position,
        on_move: Callable[[int, Progress, bool], None] | None = None,
    ) -> None:
        self._feed, self._on_move = feed, on_move
        self._meters = Meters()
        self._supply: Supply | None = None
        self._finalizer: weakref.finalize[Any, Any] | None = None
        self._closed = False
        self._start_at(start)

    def _start_at(self, position: Position, *, restored: bool = False) -> None:
        self._stop(wait=True)
        self._start, self._ended = position, False
        self._progress = Progress(position.step, position.lanes, position.capacities)
        if self._on_move is not None:
            self._on_move(position.epoch, self._progress, restored)
        self._items: list[Any] = []  # Reversed, so that popping lets go of each.
        self._states: Callable[[int], Mapping[int, State]] = lambda _: position.states
        self._first_step = position.step

    def bookmark(self) -> Callable[[], Position]:
        """Works out the present position later, if anyone asks. Not part of the public API."""
        start, step, capacities = self._start, self._progress.step, self._progress.capacities
        states, count = self._states, step - self._first_step
        return lambda: dataclasses.replace(
            start, step=step, states=states(count), capacities=capacities
        )

    def _position(self) -> Position:
        return self.bookmark()()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if not self._items and not self._refill():
            raise StopIteration
        # Ctrl-C takes effect at calls. With none here, no element is counted but not delivered.
        item: T = self._items[-1]
        del self._items[-1]
        self._progress.step += 1
        return item

    def _refill(self) -> bool:
        if self._closed:
            raise ValueError("the iterator is closed. Make a new one, or call set_state on this.")
        if self._ended:
            return False
        meters, start = self._meters, time.perf_counter()
        meters.started, meters.ended = meters.started or start, None
        try:
            if self._supply is None:
                self._supply = self._feed.open(self._position(), meters)
                self._finalizer = weakref.finalize(self, self._supply.close, wait=False)
            self._take(self._supply.next())
        except Closed:  # By another thread. It must not pass for the end of the data.
            raise ValueError("the iterator was closed while it waited for an element.") from None
        except BaseException:
            self._stop(wait=False)  # The next call starts again from the last delivery.
            raise
        finally:
            meters.waited += time.perf_counter() - start
        return not self._ended

    def _take(self, delivery: Delivery | None) -> None:
        if delivery is None:
            self._stop(wait=False)  # Its threads are ending anyway.
            self._ended, self._meters.ended = True, time.perf_counter()
            return
        self._items, self._states = delivery.items[::-1], delivery.states
        self._first_step, self._progress.capacities = self._progress.step, delivery.capacities
        delivery.items.clear()

    def _stop(self, *, wait: bool) -> None:
        self._supply = None
        if (finalizer := self._finalizer) and (unfinished := finalizer.peek()):
            _, close, _, _ = unfinished
            close(wait=wait)
            finalizer.detach()  # Only now, so that an interrupted close is tried again.

    @property
    def step(self) -> int:
        """How many elements were delivered, counted across a loader's passes."""
        return self._progress.step

    @property
    def epoch(self) -> int:
        """The loader's pass, from 0."""
        return self._start.epoch

    def get_state(self) -> dict[str, Any]:
        """The position after the last element delivered, as plain JSON. Never communicates."""
        return state_format.to_json(self._feed.plan, self._position())

    def set_state(self, state: Any) -> None:
        """Goes on from a state, or from a list of the states that a run's hosts saved."""
        position, counts = state_format.from_json(self._feed.plan, state, self._feed.own_lane)
        if position.ahead and not self._feed.takes_ahead:
            raise ValueError(
                "set_state: in this state some devices have run ahead of others. Restore it into a "
                "MultiDeviceIterator."
            )
        self._start_at(self._feed.adopt(extended(self._feed.plan, position, counts)), restored=True)
        self._closed = False

    def skip(self, n: int) -> None:
        """Passes over `n` elements, or all that are left. An indexed plan does not read them."""
        n = checks.integer("skip", "n", n, least=0)
        if self._feed.seekable(self._start.lanes) and n > len(self._items):
            position = self._position()
            count = position.states[0].get("count", 0)
            n = int(min(n, (with_seams(self._feed.plan, position.seams).length or 0) - count))
            states = {0: {"count": count + n}}
            self._start_at(dataclasses.replace(position, step=position.step + n, states=states))
            return
        while n and (self._items or self._refill()):
            passed = min(n, len(self._items))
            del self._items[-passed:]
            self._progress.step += passed
            n -= passed

    def stats(self) -> Stats:
        """The time and rows of each stage, how long the consumer waited, and the bottleneck."""
        return self._meters.stats()

    def close(self) -> None:
        """Stops all threads and frees all buffers. The state stays readable."""
        self._closed, self._items = True, []
        self._stop(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@final
@dataclasses.dataclass(frozen=True)
class HostFeed:
    """A dataset's elements, made on the consumer's thread unless the plan prefetches."""

    plan: Stage
    takes_ahead: bool = False

    own_lane = None

    def seekable(self, lanes: int) -> bool:
        return self.plan.indexed

    def adopt(self, position: Position) -> Position:
        if position.lanes != 1:
            raise ValueError(
                f"set_state: the state has {position.lanes} lanes, and a dataset has one. Restore "
                "it into the iterator of dataset.distribute(...)."
            )
        return position

    def open(self, position: Position, meters: Meters) -> HostSupply:
        return HostSupply(self.plan, position, meters)


@final
class HostSupply:
    def __init__(self, plan: Stage, position: Position, meters: Meters) -> None:
        self.resources = Resources(meters)
        run = Execution(with_seams(plan, position.seams), plan.options, self.resources)
        self.cursor = run.open(run.plan, FIRST_EPOCH.repetition(position.epoch), position.states[0])

    def next(self) -> Delivery | None:
        if (chunk := self.cursor.read_block(1, _MOST_DELIVERED)) is None:
            return None
        marks = chunk.marks
        return Delivery(list(chunk.block.elements()), lambda k: {0: marks(k)})

    def close(self, *, wait: bool) -> None:
        self.cursor.close()
        self.resources.release(wait=wait)
