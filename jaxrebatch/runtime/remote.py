"""Tasks that leave this process: for worker processes, or for a user's executor."""

import collections
import copy
import dataclasses
import functools
import hashlib
import multiprocessing.util
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import Any, cast, final

import jax

from jaxrebatch.elements.blocks import Block, Elements
from jaxrebatch.extras import require
from jaxrebatch.runtime.handover import Task
from jaxrebatch.runtime.pickling import dumps
from jaxrebatch.runtime.pools import ThreadPool, Timed, timed
from jaxrebatch.runtime.portable import portable
from jaxrebatch.stages.calls import Failure
from jaxrebatch.stages.flow import Outcome, Rows, Work
from jaxrebatch.stages.workers import ExecutorChoice

# A function that pickles to more than this goes only to the workers that lack it.
_SMALL_BYTES = 1 << 16
_IDLE_SECONDS = 600
_WORKER_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
}

_pools: dict[int, Any] = {}  # By size. They outlive iterators, so that later epochs start at once.
_pools_lock = threading.Lock()
_kept_until_exit: list[Executor] = []
_known: collections.OrderedDict[bytes, Work] = collections.OrderedDict()  # In a worker.


@final
class RemotePool:
    """A thread of its own deals with the executor, whose locks Ctrl-C could leave held."""

    def __init__(self, executor: ExecutorChoice, size: int, label: str) -> None:
        self._executor, self._size, self._label = executor, size, label
        self._parcel: tuple[Work, bytes, bytes] | None = None
        self._sender = ThreadPool()
        self._futures: set[Future[Any]] = set()

    def submit(self, work: Work, block: Block, rows: Rows, size: int) -> Callable[[], Timed]:
        """Starts a task. Returns the function that waits for it."""
        if isinstance(self._executor, ThreadPoolExecutor):
            return self._start(timed, work, block, rows)
        if self._parcel is None or self._parcel[0] is not work:
            code = self._pickled(work, "the function")
            self._parcel = (work, hashlib.blake2b(code).digest(), code)
        _, token, code = self._parcel
        task = self._pickled((block, rows, jax.enable_x64.value), "an element")
        reply = self._start(_run_task, token, code if len(code) < _SMALL_BYTES else None, task)

        def wait() -> Timed:
            try:
                pickled = reply() or self._start(_run_task, token, code, task)()
            except BrokenExecutor as error:
                raise self._died() from error
            done: Timed = pickle.loads(pickled or b"")
            return done

        return wait

    @property
    def unfinished(self) -> int:
        return self._sender.queued + len(self._futures)

    @functools.cached_property
    def _pool(self) -> Executor:
        return self._executor if isinstance(self._executor, Executor) else _process_pool(self._size)

    def _start[T](self, function: Callable[..., T], *arguments: object) -> Callable[[], T]:
        def send() -> Task[T]:
            self._futures.add(future := self._pool.submit(function, *arguments))
            reply = Task(future.result)
            future.add_done_callback(self._futures.discard)
            future.add_done_callback(lambda _: reply.run())
            return reply

        sent = self._sender.start(send, 1)
        return lambda: sent.result().result()

    def _pickled(self, value: object, what: str) -> bytes:
        require("cloudpickle", "process")  # Its absence is no fault of the value.
        try:
            return dumps(value)
        except Exception as error:
            raise TypeError(
                f"{self._label}: {what} cannot be pickled for another process ({error}). Create "
                'locks, files and connections inside the function, or use executor="thread".'
            ) from error

    def _died(self) -> RuntimeError:
        if _pools.get(self._size) is self._pool:
            _pools.pop(self._size, None)
        return RuntimeError(
            f"{self._label}: a worker process was killed or died. The usual causes are too little "
            "memory and a crash in compiled code. Use fewer workers, or none to see the crash."
        )

    def close(self) -> list[threading.Thread]:
        threads = self._sender.close()
        # Most of loky's tasks are past cancelling, and a cancelled one would break its shutdown.
        if isinstance(self._executor, Executor):
            for future in list(self._futures):
                future.cancel()
        return threads


def _process_pool(size: int) -> Executor:
    """Called on the thread that will submit tasks, and so may start workers."""
    if hasattr(signal, "pthread_sigmask"):  # They inherit it, so Ctrl-C spares them as they start.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    with _pools_lock:
        if (pool := _pools.get(size)) is None:
            _kill_workers_at_exit()  # So an exit from now on waits until the pool is made.
            pool = _pools[size] = require("loky", "process").ProcessPoolExecutor(
                size,
                timeout=_IDLE_SECONDS,
                initializer=_follow_parent,
                initargs=(os.getpid(),),
                env=_WORKER_ENVIRONMENT,
            )
            # The pool's exit handler, which its first task registers, would wait for a task that
            # is blocked. Ours comes later, and so runs before it.
            pool.submit(int)
            _kill_workers_at_exit()
        return cast(Executor, pool)


def _kill_workers_at_exit() -> None:
    threading._register_atexit(_kill_workers)  # type: ignore[attr-defined]
    # A process that `multiprocessing` started waits for its children even before that.
    multiprocessing.util.Finalize(None, _kill_workers, exitpriority=100)


def _kill_workers() -> None:
    with _pools_lock:
        while _pools:
            _, pool = _pools.popitem()
            # Or a daemon thread would free its semaphores, and the exit could cut that short.
            _kept_until_exit.append(copy.copy(pool))
            pool.shutdown(kill_workers=True)


def _follow_parent(parent: int) -> None:
    """Leaves Ctrl-C to the parent, and ends the worker if the parent is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _run_task(token: bytes, code: bytes | None, task: bytes) -> bytes | None:
    """Runs in a worker. Returns None if it needs the function's code."""
    if (work := _known.pop(token, None)) is None:
        if code is None:
            return None
        work = pickle.loads(code)
    _known[token] = work
    while len(_known) > 8:
        _known.popitem(last=False)
    block, rows, x64 = pickle.loads(task)
    with jax.enable_x64(x64):
        done = timed(work, block, rows)
    block, error = done.outcome
    if isinstance(block, Elements):
        items = [Failure(portable(x.error)) if isinstance(x, Failure) else x for x in block.items]
        block = dataclasses.replace(block, items=items)
    outcome = Outcome(block, error and portable(error))
    try:
        return dumps(done._replace(outcome=outcome))
    except Exception as failure:
        raise TypeError(
            f"a result cannot be pickled to leave its worker ({failure}). Return arrays, numbers "
            'and strings, or use executor="thread".'
        ) from None
