"""Daemon threads that stop with their owner, or at exit."""

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable

import jax

# How long closing waits for a thread. One that is blocked in a user's code ends when that returns.
_PATIENCE_SECONDS = 1.0
_running: weakref.WeakKeyDictionary[threading.Thread, Callable[[], object]] = (
    weakref.WeakKeyDictionary()
)


class Closed(BaseException):
    """Unwinds a thread whose consumer is gone. Not an `Exception`, so that no stage catches it."""


def start_thread(
    target: Callable[[], None], stop: Callable[[], object], role: str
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
