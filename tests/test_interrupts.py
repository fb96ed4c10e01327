"""Ctrl-C at any place reaches the loop as itself, and leaves an iterator that can go on."""

import gc
import inspect
import subprocess
import sys
import threading
import traceback

import jax
import numpy as np
import pytest
from helpers import eventually, our_threads, plain, python_command, shared_copies

import jaxrebatch as jr

ROWS = jr.from_arrays(np.arange(24 * 16).reshape(24, 16)).shuffle()


def is_beyond_us(frame):
    """Python drops an interrupt in a finalizer, and JAX's and `Thread.start`'s state is theirs."""
    return any(
        caller.f_globals["__name__"].split(".")[0] in ("weakref", "_weakrefset", "jax")
        or caller.f_code is threading.Thread.start.__code__
        for caller, _ in traceback.walk_stack(frame)
    )


def until_interrupt(iterator, tried):
    """Interrupts at the first place that was not tried. Returns the elements before, and the place.

    Python handles a signal when a function starts, and when a built-in one returns.
    """
    seen, struck, here = [], [], sys._getframe()

    def interrupt(frame, event, called):
        starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        returns = event == "c_return" and called.__name__ != "__enter__"
        place = (frame.f_code, frame.f_lasti)
        if (starts or returns) and frame is not here and place not in tried:
            tried.add(place)
            if not is_beyond_us(frame):
                struck.append(f"{frame.f_code.co_qualname}, line {frame.f_lineno}")
                raise KeyboardInterrupt

    gc.disable()
    try:
        sys.setprofile(interrupt)
        seen.extend(iterator)
        assert not struck, "the interrupt was lost"
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        gc.enable()
    return seen, struck


@pytest.mark.parametrize(
    "iterate",
    [
        lambda: iter(ROWS.batch(4)),
        lambda: iter(ROWS.batch(4).prefetch(2)),
        lambda: iter(ROWS.map(np.copy, workers=2).batch(4)),
        lambda: iter(ROWS.map(np.copy, workers=2, executor="process").batch(4)),
        lambda: iter(ROWS.batch(8).distribute()),
        lambda: iter(ROWS.batch(8).distribute(prefetch=0)),
        lambda: jr.MultiDeviceIterator(ROWS.batch(4), jax.devices()[:2]),
    ],
    ids=["plain", "prefetch", "threads", "processes", "loader", "threadless loader", "devices"],
)
def test_an_interrupt_at_any_place_loses_nothing(iterate):
    expected, tried, struck = plain(jax.tree.leaves(list(iterate()))), set(), True
    with shared_copies():
        while struck:
            with iterate() as iterator:
                seen, struck = until_interrupt(iterator, tried)
                seen.extend(iterator)
            assert plain(jax.tree.leaves(seen)) == expected, struck
    assert len(tried) > 100
    eventually(lambda: not our_threads())


def in_new_session(script):
    """The output of a script that must succeed, with no complaint from any of its processes."""
    done = subprocess.run(
        python_command(script), capture_output=True, text=True, timeout=60, start_new_session=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_ctrl_c_spares_workers_that_are_starting():
    script = """
        import gc, os, psutil, signal, threading, time
        gc.disable()  # Python drops an interrupt that lands in JAX's collection callback.
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

        def press():
            while sum("LokyProcess" in str(x.cmdline()) for x in psutil.Process().children()) < 2:
                time.sleep(0.001)
            os.killpg(0, signal.SIGINT)

        iterator = iter(jr.range(4).map(np.negative, workers=2, executor="process"))
        try:
            threading.Thread(target=press, daemon=True).start()
            print(next(iterator), end=" ")
            time.sleep(30)
        except KeyboardInterrupt:
            print(*iterator)
    """
    assert in_new_session(script) == "0 -1 -2 -3\n"


def test_an_exit_with_tasks_still_waiting_is_quiet():
    script = """
        import time
        stuck = jr.range(999).map(lambda x: time.sleep(600 * int(x)), workers=1, executor="process")
        with iter(jr.zip(*[stuck] * 8).prefetch(9)) as iterator:
            next(iterator)
            time.sleep(0.2)
    """
    assert in_new_session(script) == ""


def test_an_exit_while_the_workers_are_being_started_is_quiet():
    script = """
        import contextlib, psutil, threading

        def train():
            with contextlib.suppress(Exception):
                list(jr.range(4).map(np.negative, workers=4, executor="process"))

        threading.Thread(target=train, daemon=True).start()
        while not psutil.Process().children():
            pass
    """
    assert in_new_session(script) == ""
