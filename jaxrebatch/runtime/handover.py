"""How threads wait for each other, in ways that Ctrl-C cannot break.

The standard `Condition`, `Event` and `Future` are Python code. An interrupt inside one can leave it
locked for good, so the thread of a user's loop must not use them.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import final


@final
class Bell:
    """Wakes one thread that waits, or else the next one to wait. A finalizer may ring it."""

    def __init__(self) -> None:
        self._rings = queue.SimpleQueue[None]()

    def is_rung(self) -> bool:
        return not self._rings.empty()

    def ring(self) -> None:
        if not self.is_rung():
            self._rings.put(None)

    def wait(self, seconds: float | None = None) -> None:
        with contextlib.suppress(queue.Empty):
            self._rings.get(timeout=seconds)


@final
class Task[T]:
    """A call that is made by the first thread to `run` it, for one thread that awaits its result."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call = [call]
        self._outcomes = queue.SimpleQueue[tuple[T] | BaseException]()  # The first one counts.

    def run(self) -> None:
        try:
            if (call := popped(self._call)) is not None:
                self._outcomes.put((call(),))
        except BaseException as error:
            self._outcomes.put(error)
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and not isinstance(error, Exception):
                raise  # Ctrl-C is meant for this thread too.

    def cancel(self, error: BaseException) -> None:
        if popped(self._call) is not None:
            self._outcomes.put(error)

    def is_done(self) -> bool:
        return not self._outcomes.empty()

    def result(self) -> T:
        if isinstance(outcome := self._outcomes.get(), BaseException):
            raise outcome
        return outcome[0]


def popped[T](items: list[T]) -> T | None:
    """The last item, for just one of the threads that ask. None for the others."""
    try:
        return items.pop()
    except IndexError:
        return None
