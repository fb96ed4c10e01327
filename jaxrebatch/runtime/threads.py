"""Daemon threads that run ahead of their consumer, and stop with it."""

import atexit
import collections
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Generator
from typing import Protocol

import jax

# How long closing waits for a thread. One that is blocked in a user's code ends when that returns.
_PATIENCE_SECONDS = 1.0
_NAP_SECONDS, _NAPS = 0.001, 32
_AWAY_SECONDS = 0.01
_running: weakref.WeakKeyDictionary[threading.Thread, Callable[[], None]] = (
    weakref.WeakKeyDictionary()
)


class Closed(BaseException):
    """Unwinds a thread whose consumer is gone. Not an `Exception`, so that no stage catches it."""


def start_thread(
    target: Callable[[], None], stop: Callable[[], None], role: str
) -> threading.Thread:
    """Starts a thread that has the calling thread's JAX settings. `stop` is called at exit."""
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run() -> None:
        try:
            with jax.enable_x64(x64), jax.default_device(device), contextlib.suppress(Closed):
                target()
        finally:
            _running.pop(thread, None)

    thread = threading.Thread(target=run, name=f"jaxrebatch-{role}", daemon=True)
    _running[thread] = stop
    thread.start()
    return thread


def is_ours() -> bool:
    """Whether this package started the calling thread."""
    return threading.current_thread() in _running


def wait_for(threads: list[threading.Thread]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for thread in threads:
        if thread is not threading.current_thread() and thread.is_alive():
            thread.join(max(0.0, deadline - time.monotonic()))


@atexit.register
def _stop_all() -> None:
    # A daemon thread that is inside JAX when the interpreter ends aborts the process.
    threads = _running.copy()
    for stop in threads.values():
        stop()
    wait_for(list(threads))


class Chores(Protocol):
    """Work that any thread may do. When there is more, the `idlers` are notified."""

    idlers: set[threading.Condition]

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
        self._changed = threading.Condition()
        self._is_awaited = self._has_thread = self._is_running = self._finished = self._stopped = (
            False
        )
        self._error: BaseException | None = None
        self._x64 = jax.enable_x64.value  # The consumer may have left that context by its turn.
        self._naps, self._is_napping, self._taken_at = naps, False, 0.0

    def run_ahead(self, depth: int) -> None:
        if depth == self._depth:
            return
        with self._changed:
            self._depth, self._later_depth = depth, 0
            self._changed.notify_all()
            self.start()

    def start(self) -> None:
        """Starts the thread, which does nothing until there is a depth."""
        with self._changed:
            if not (self._has_thread or self._finished or self._stopped):
                self._has_thread = True
                self._watch(start_thread(self._produce, self.stop, "prefetch"))

    def stand_by(self) -> None:
        """Leaves the generator to the consumer, until that stays away for a moment."""
        if self._depth:
            with self._changed:
                self._depth, self._later_depth = 0, self._depth
                self._changed.notify_all()

    def _is_due(self) -> bool:
        has_room = self.count < self._depth and self._bytes < self._most_bytes
        # What the consumer waits for is as good as taken, so the thread need not pause meanwhile.
        has_room |= self._is_awaited and self._depth > 0 and len(self._ready) == 1
        return not self._is_running and (self._stopped or self._finished or has_room)

    def _produce(self) -> None:
        with contextlib.closing(self._items):  # Here, since a source may be tied to its thread.
            while True:
                with self._changed:
                    self._pause()
                    if self._stopped or self._finished:
                        return
                    self._is_running = True
                self._make_one(is_for_another=True)
                if self._chores:
                    self._chores.help_until(self._is_due)

    def _pause(self) -> None:
        naps_left = _NAPS * self._naps
        while not self._is_due():
            if self._later_depth:
                self._changed.wait(_AWAY_SECONDS)
                if self._later_depth and time.perf_counter() - self._taken_at > _AWAY_SECONDS:
                    self._depth, self._later_depth = self._later_depth, 0
                continue
            self._is_napping, naps_left = naps_left > 0, naps_left - 1
            self._changed.wait(_NAP_SECONDS if self._is_napping else None)

    def _make_one(self, *, is_for_another: bool) -> None:
        """Called by whichever thread has set `_is_running`."""
        entry = None
        try:
            with jax.enable_x64(self._x64):
                entry = next(self._items, None)
        except BaseException as error:
            self._error = None if self._stopped else error
        with self._changed:
            self._is_running, self._finished = False, entry is None
            if entry is not None and not self._stopped:
                self._ready.append(entry)
                self.count += entry[1]
                self._bytes += entry[2]
            if is_for_another or self._finished or self._stopped:
                self._changed.notify_all()
            is_abandoned = self._stopped and not self._has_thread
        if is_abandoned:
            self._items.close()

    def get(self) -> T | None:
        """The next item, or None at the end."""
        while True:
            if self._chores and self._depth and not self._ready:
                self._chores.help_until(lambda: self._ready)
            with self._changed:
                if self._stopped:
                    raise Closed
                if self._ready:
                    item, count, nbytes = self._ready.popleft()
                    self.count -= count
                    self._bytes -= nbytes
                    before, self._taken_at = self._taken_at, time.perf_counter()
                    can_nap = self._is_napping and self._taken_at - before > 4 * _NAP_SECONDS
                    if self._depth and not can_nap:
                        self._changed.notify_all()
                    return item
                if self._finished:
                    if self._error is not None:
                        raise self._error
                    return None
                if self._depth or self._is_running:
                    self._await_item()
                    continue
                self._is_running = True
            self._make_one(is_for_another=False)

    def _await_item(self) -> None:
        idlers = self._chores.idlers if self._chores else set()
        self._changed.notify_all()
        self._is_awaited = True
        idlers.add(self._changed)
        self._changed.wait()
        idlers.discard(self._changed)
        self._is_awaited = False

    def stop(self) -> None:
        """Drops what is buffered and tells the thread to end, without waiting for it."""
        with self._changed:
            is_idle = not (self._is_running or self._stopped or self._has_thread)
            self._stopped, self._error = True, None
            self._ready.clear()
            self._changed.notify_all()
            # It refers to the owner of this, and that cycle would keep the whole plan alive.
            cancel, self._cancel = self._cancel, lambda: None
        cancel()
        if is_idle:
            self._items.close()
