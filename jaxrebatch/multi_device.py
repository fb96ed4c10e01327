"""Dealing a dataset's elements to several devices."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, final

from jaxrebatch.dataset import Dataset
from jaxrebatch.devices.single import ToDevices
from jaxrebatch.runtime.execution import prepare
from jaxrebatch.runtime.iterator import Checkpointable, HostFeed, Iterator
from jaxrebatch.runtime.state import Position, to_json
from jaxrebatch.runtime.stats import Stats
from jaxrebatch.stages import checks

type _Waiting = tuple[Any, int, Callable[[], Position]]  # An element, its step, and what is before.


@final
class MultiDeviceIterator(Checkpointable):
    """Deals the elements of a dataset to `devices` in turn, unpadded.

    `next` gives a tuple with an element for each device, and `None` for those left without one at
    the end. `prefetch_buffer_size` elements are placed ahead for each device. With `get_next`, a
    device may fall behind by that many and `max_buffer_size` more.

    >>> pieces, devices = jr.range(12).batch(4).rebatch(num_replicas=2), jax.devices()[:2]
    >>> iterator = jr.MultiDeviceIterator(pieces, devices)
    >>> [(piece.tolist(), piece.device.id) for piece in next(iterator)]
    [([0, 1], 0), ([2, 3], 1)]
    >>> iterator.skip(1)
    >>> state = iterator.get_state()
    >>> iterator.reset()
    >>> iterator.set_state(state)
    >>> iterator.get_next(devices[1]).tolist()
    [10, 11]
    >>> iterator.close()
    >>> iterator.stats().skipped
    0
    """

    def __init__(
        self,
        dataset: Dataset,
        devices: Sequence[Any],
        max_buffer_size: int = 1,
        prefetch_buffer_size: int = 1,
    ) -> None:
        name, self._devices = "MultiDeviceIterator", tuple(devices)
        if not self._devices or len(set(self._devices)) < len(self._devices):
            raise ValueError(f"{name}: devices is {devices}. Give one or more different devices.")
        ahead = checks.integer(name, "prefetch_buffer_size", prefetch_buffer_size, least=0)
        self._most_waiting = ahead + checks.integer(
            name, "max_buffer_size", max_buffer_size, least=1
        )
        plan = ToDevices((dataset.plan,), name, self._devices, ahead * len(self._devices))
        self._feed = HostFeed(prepare(plan), takes_ahead=True)
        self._source: Iterator[Any] = Iterator(self._feed, Position())
        self._waiting: list[list[_Waiting]] = [[] for _ in self._devices]
        # Steps that a restored state has delivered already.
        self._delivered_ahead: set[int] = set()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, ...]:
        # All is fetched before any is handed out. No device can fall further behind that way.
        for number in range(len(self._devices)):
            self._fill(number, math.inf)
        if not any(self._waiting):
            raise StopIteration
        elements = tuple([queue[0][0] if queue else None for queue in self._waiting])
        self._waiting = [queue[1:] for queue in self._waiting]  # At once, in case of Ctrl-C.
        return elements

    def get_next(self, device: Any) -> Any:
        """The next element of one device. Raises `StopIteration` if it has no more."""
        if device not in self._devices:
            raise ValueError(f"get_next: {device} is not one of this iterator's {self._devices}.")
        self._fill(number := self._devices.index(device), self._most_waiting)
        if not self._waiting[number]:
            raise StopIteration
        element = self._waiting[number][0][0]
        del self._waiting[number][0]
        return element

    def _fill(self, number: int, most_waiting: float) -> None:
        source, length = self._source, self._feed.plan.length
        while not self._waiting[number]:
            step, before = source.step, source.bookmark()
            if length is not None and step + (number - step) % len(self._devices) >= length:
                return
            queue = self._waiting[step % len(self._devices)]
            if len(queue) >= most_waiting and step not in self._delivered_ahead:
                raise RuntimeError(
                    f"get_next: {len(queue)} elements wait for {self._devices[step % len(self._devices)]}, "
                    "and its buffers are full. Take its elements first, or raise max_buffer_size."
                )
            # One call takes the element and stores it, so that Ctrl-C cannot come between.
            kept = [] if step in self._delivered_ahead else queue
            kept.extend(zip(itertools.islice(source, 1), [step], [before], strict=False))
            if source.step == step:
                return

    def _still_ahead(self) -> set[int]:
        return {step for step in self._delivered_ahead if step >= self._source.step}

    @property
    def step(self) -> int:
        """How many elements were delivered, to all devices together."""
        return self._source.step - sum(map(len, self._waiting)) + len(self._still_ahead())

    @property
    def epoch(self) -> int:
        """The pass that a restored state was in, or else 0."""
        return self._source.epoch

    def get_state(self) -> dict[str, Any]:
        """What each device has been given, as plain JSON."""
        waiting = {step: before for queue in self._waiting for _, step, before in queue}
        position = waiting[min(waiting)]() if waiting else self._source.bookmark()()
        ahead = set(range(position.step, self._source.step)) - waiting.keys() | self._still_ahead()
        return to_json(self._feed.plan, dataclasses.replace(position, ahead=tuple(sorted(ahead))))

    def set_state(self, state: Any) -> None:
        """Goes on from a state, on any number of devices."""
        self._source.set_state(state)
        self._delivered_ahead = set(self._source.bookmark()().ahead)
        self._drop_waiting()

    def skip(self, n: int) -> None:
        """Passes over `n` tuples."""
        collections.deque(itertools.islice(self, checks.integer("skip", "n", n, least=0)), maxlen=0)

    def reset(self) -> None:
        """Starts again from the first element."""
        self.close()
        self._source, self._delivered_ahead = Iterator(self._feed, Position()), set()
        self._drop_waiting()

    def _drop_waiting(self) -> None:
        for queue in self._waiting:
            queue.clear()

    def stats(self) -> Stats:
        """As `Iterator.stats`."""
        return self._source.stats()

    def close(self) -> None:
        """Stops all threads."""
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
