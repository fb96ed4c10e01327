"""Daemon threads that run ahead of their consumer, and stop with it."""

import atexit
import collections
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

import jax

T = TypeVar("T")

# How long closing waits for a thread. One that is blocked in a user's code ends when that returns.
_PATIENCE_SECONDS = 1.0
_running: "weakref.WeakKeyDictionary[threading.Thread, Callable[[], None]]" = (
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


class Background(Generic[T]):
    """Runs a generator of `(item, count, bytes)` on a thread. Errors arrive in order.

    The thread pauses while `depth` elements or `most_bytes` wait to be taken.
    """

    def __init__(
        self,
        items: Generator[tuple[T, int, int], None, None],
        depth: int,
        most_bytes: int,
        cancel: Callable[[], None],
    ) -> None:
        self.depth, self._most_bytes, self._cancel = depth, most_bytes, cancel
        self._ready: collections.deque[tuple[T, int, int]] = collections.deque()
        self.count = self._bytes = 0
        self._changed = threading.Condition()
        self._finished = self._stopped = False
        self._error: BaseException | None = None
        self.thread = start_thread(lambda: self._produce(items), self.stop, "prefetch")

    def _has_room(self) -> bool:
        return self._stopped or (self.count < self.depth and self._bytes < self._most_bytes)

    def _produce(self, items: Generator[tuple[T, int, int], None, None]) -> None:
        try:
            with contextlib.closing(items):
                for entry in items:
                    with self._changed:
                        if not self._stopped:
                            self._ready.append(entry)
                            self.count += entry[1]
                            self._bytes += entry[2]
                            self._changed.notify_all()
                        del entry
                        self._changed.wait_for(self._has_room)
                        if self._stopped:
                            return
        except BaseException as error:
            self._error = None if self._stopped else error
        finally:
            with self._changed:
                self._finished = True
                self._changed.notify_all()

    def get(self) -> T | None:
        """The next item, or None at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._finished or self._stopped)
            if self._stopped:
                raise Closed
            if not self._ready:
                if self._error is not None:
                    raise self._error
                return None
            item, count, nbytes = self._ready.popleft()
            self.count -= count
            self._bytes -= nbytes
            self._changed.notify_all()
            return item

    def stop(self) -> None:
        """Drops what is buffered and tells the thread to end, without waiting for it."""
        with self._changed:
            self._stopped, self._error = True, None
            self._ready.clear()
            self._changed.notify_all()
        self._cancel()
