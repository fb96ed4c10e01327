"""Running a generator ahead of its consumer."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Generator
from typing import Literal, Protocol

import jax

from jaxrebatch.runtime.handover import Bell
from jaxrebatch.runtime.threads import Closed, start_thread

_NAP_SECONDS, _NAPS = 0.001, 32
_AWAY_SECONDS = 0.01


class Chores(Protocol):
    """Work that any thread may do. When there is more, the `idlers` are rung."""

    idlers: set[Bell]

    def help_until(self, is_done: Callable[[], object]) -> None: ...


class Background[T]:
    """Runs a generator of `(item, count, bytes)` ahead of its consumer. Errors arrive in order.

    The thread pauses while `depth` elements or `most_bytes` wait to be taken. With a depth of 0,
    the consumer runs the generator itself. The depth may change at any time.

    Waking a thread costs the consumer more than all else in a handover. One that `naps` looks for
    room by itself for a while, so that a consumer which takes an item now and then need not.

    Whichever side would wait for the other does `chores` meanwhile.
    """

    def __init__(
        self,
        items: Generator[tuple[T, int, int]],
        most_bytes: int,
        cancel: Callable[[], None],
        watch: Callable[[threading.Thread], None],
        *,
        naps: bool = False,
        chores: Chores | None = None,
    ) -> None:
        self._chores = chores
        self._items, self._most_bytes, self._cancel, self._watch = items, most_bytes, cancel, watch
        self._ready: collections.deque[tuple[T, int, int]] = collections.deque()
        self.count = self._bytes = self._depth = self._later_depth = 0
        self._lock = threading.RLock()
        self._thread_bell, self._consumer_bell = Bell(), Bell()
        self._runner: Literal["thread", "consumer"] | None = None  # Who is in the generator.
        self._is_awaited = self._has_thread = self._finished = self._stopped = False
        self._error: BaseException | None = None
        self._x64 = jax.enable_x64.value  # The consumer may have left that context by its turn.
        self._naps, self._is_napping, self._taken_at = naps, False, 0.0

    def run_ahead(self, depth: int) -> None:
        if depth == self._depth:
            return
        with self._lock:
            self._depth, self._later_depth = depth, 0
        self._wake_both()
        self.start()

    def start(self) -> None:
        """Starts the thread, which does nothing until there is a depth."""
        with self._lock:
            if not (self._has_thread or self._finished or self._stopped):
                self._has_thread = True
                self._watch(start_thread(self._produce, self.stop, "prefetch"))

    def stand_by(self) -> None:
        """Leaves the generator to the consumer, until that stays away for a moment."""
        if self._depth:
            with self._lock:
                self._depth, self._later_depth = 0, self._depth
            self._thread_bell.ring()

    def _wake_both(self) -> None:
        self._thread_bell.ring()
        self._consumer_bell.ring()

    def _is_due(self) -> bool:
        has_room = self.count < self._depth and self._bytes < self._most_bytes
        # What the consumer waits for is as good as taken, so the thread need not pause meanwhile.
        has_room |= self._is_awaited and self._depth > 0 and len(self._ready) == 1
        return not self._runner and (self._stopped or self._finished or has_room)

    def _produce(self) -> None:
        with contextlib.closing(self._items):  # Here, since a source may be tied to its thread.
            while self._take_turn():
                self._make_one()
                self._consumer_bell.ring()
                if self._chores:
                    self._chores.help_until(self._is_due)

    def _take_turn(self) -> bool:
        """Waits until the thread is due. Returns whether there is more to make."""
        naps_left = _NAPS * self._naps
        while True:
            with self._lock:
                if self._later_depth and time.perf_counter() - self._taken_at > _AWAY_SECONDS:
                    self._depth, self._later_depth = self._later_depth, 0
                if self._is_due():
                    self._runner = None if self._stopped or self._finished else "thread"
                    return bool(self._runner)
                self._is_napping, naps_left = naps_left > 0 and not self._later_depth, naps_left - 1
                nap = _NAP_SECONDS if self._is_napping else None
                seconds = _AWAY_SECONDS if self._later_depth else nap
            self._thread_bell.wait(seconds)

    def _make_one(self) -> None:
        """Called by the `_runner`."""
        try:
            with jax.enable_x64(self._x64):
                entry = next(self._items, None)
        except BaseException as error:
            entry, self._error = None, None if self._stopped else error
        with self._lock:
            self._runner, self._finished = None, entry is None
            if entry is not None and not self._stopped:
                self._ready.append(entry)
                self.count += entry[1]
                self._bytes += entry[2]
            is_abandoned = self._stopped and not self._has_thread
        if self._finished or self._stopped:
            self._wake_both()
        if is_abandoned:
            self._items.close()

    def get(self) -> T | None:
        """The next item, or None at the end."""
        try:
            while True:
                if self._chores and self._depth and not self._ready:
                    self._chores.help_until(lambda: self._ready)
                with self._lock:
                    if self._stopped:
                        raise Closed
                    if self._ready:
                        return self._take()
                    if self._finished:
                        if self._error is not None:
                            raise self._error
                        return None
                    self._is_awaited = must_wait = bool(self._depth or self._runner)
                    if not must_wait:
                        self._runner = "consumer"
                self._await_item() if must_wait else self._make_one()
        finally:
            if self._runner == "consumer":  # It was interrupted, and the thread must not wait.
                self._runner = None

    def _take(self) -> T:
        item, count, nbytes = self._ready.popleft()
        self.count -= count
        self._bytes -= nbytes
        self._is_awaited = False
        before, self._taken_at = self._taken_at, time.perf_counter()
        can_nap = self._is_napping and self._taken_at - before > 4 * _NAP_SECONDS
        if self._depth and not can_nap:
            self._thread_bell.ring()
        return item

    def _await_item(self) -> None:
        idlers = self._chores.idlers if self._chores else set()
        idlers.add(self._consumer_bell)
        self._thread_bell.ring()
        self._consumer_bell.wait()
        idlers.discard(self._consumer_bell)

    def stop(self) -> None:
        """Drops what is buffered and tells the thread to end, without waiting for it."""
        with self._lock:
            is_idle = not (self._runner or self._stopped or self._has_thread)
            self._stopped, self._error = True, None
            self._ready.clear()
        self._wake_both()
        self._cancel()
        # It refers to the owner of this, and that cycle would keep the whole plan alive.
        self._cancel = lambda: None
        if is_idle:
            self._items.close()
