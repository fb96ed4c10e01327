"""Keeping a training loop fed, and time and memory as data and runs grow."""

import gc
import itertools
import threading
import time
import tracemalloc
from collections.abc import Iterator

import jax
import numpy as np
import psutil

import jaxrebatch as jr
from benchmarks import workloads
from benchmarks.core import normalise
from benchmarks.harness import TURNS, Contender, Figure, race
from jaxrebatch.elements import buffers


def waited_percent(loader: jr.Loader) -> float:
    batches = workloads.forever(loader)
    for _ in itertools.islice(batches, 450):  # Two passes of each workload.
        time.sleep(0.005)
    return float(np.median([waited_in(batches, 800) for _ in range(3)]))


def waited_in(batches: Iterator[jr.Batch], steps: int) -> float:
    """The time between 5 ms steps, as a share of all. Sleeping stands in for an accelerator."""
    waited, start = 0.0, time.perf_counter()
    for _ in range(steps):
        before = time.perf_counter()
        batch = next(batches)
        waited += time.perf_counter() - before
        time.sleep(0.005)
        del batch  # Freeing its arrays is the step's cost, with any loader.
    return 100 * waited / (time.perf_counter() - start)


def waiting() -> Iterator[Figure]:
    table, tokens = (
        jr.from_arrays(x).shuffle() for x in (workloads.table(200_000), workloads.tokens(50_000))
    )
    columns = {"image": np.ones((10_000, 32, 32, 3), np.uint8), "label": np.ones(10_000, np.int32)}
    images = jr.from_arrays(columns).shuffle()
    datasets = {
        "table rows": table.batch(1024),
        "epochs of 20 steps": table.take(20 * 1024).batch(1024),
        "token rows": tokens.batch(256),
        "packed rows": tokens.pack(1024).batch(32),
        "images, vectorize=True": images.map(normalise, vectorize=True).batch(128),
        "images, per-element map": images.map(normalise).batch(128),
        "the same under repeat()": images.map(normalise).batch(128).repeat(),
    }
    for name, dataset in datasets.items():
        yield Figure(
            f"5 ms step, {name}: waits", waited_percent(dataset.distribute()), "%", "under 1"
        )


def peak_bytes(dataset: jr.Dataset, steps: int, pause: float = 0.0) -> tuple[int, int]:
    """The most that the loader holds at once, on the host and on devices."""
    buffers._idle.clear()  # Memory from an earlier run would go uncounted.
    tracemalloc.start()
    on_devices = 0
    with iter(dataset.distribute()) as batches:
        for _ in itertools.islice(batches, steps):
            if pause:
                time.sleep(pause)
                on_devices = max(on_devices, sum(array.nbytes for array in jax.live_arrays()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, on_devices


def growth() -> Iterator[Figure]:
    small, large = (
        jr.from_arrays(workloads.table(n)).shuffle().repeat().batch(1024) for n in (10**6, 10**7)
    )
    rates = race(
        "", {"small": Contender(small.distribute, 1), "large": Contender(large.distribute, 1)}
    ).rates
    name = "10 million table rows against 1 million"
    yield Figure(f"{name}: time per row", rates["small"] / rates["large"], "x", "at most 1.2")
    peaks = [[peak_bytes(dataset, 3000)[0] for dataset in (large, small)] for _ in range(TURNS)]
    ratio = np.divide(*np.median(peaks, axis=0))
    yield Figure(f"{name}: peak memory", ratio, "x", "at most 1.2")

    rows = (
        jr.from_arrays(np.ones((64, 1 << 18), np.float32))
        .shuffle()
        .repeat()
        .map(np.sqrt, workers=2)
    )
    budget = jr.Options(memory_budget=128 << 20)
    host, device = peak_bytes(rows.batch(8).prefetch(100).with_options(budget), 60, 0.01)
    for where, peak in (("host", host), ("devices", device)):
        yield Figure(
            f"1 MB rows, a budget of 128 MB: peak on the {where}", peak / 2**20, "MB", "at most 128"
        )


def long_run() -> Iterator[Figure]:
    dataset = jr.range(1000).shuffle().filter(lambda x: x > 0, batched=True).repeat().batch(8)
    with iter(dataset.distribute()) as batches:
        batches.skip(100_000)
        gc.collect()
        memory, threads = psutil.Process().memory_info().rss, threading.active_count()
        batches.skip(1_000_000)
        grown = (psutil.Process().memory_info().rss - memory) / 1e6
        yield Figure("A million steps: memory grows by", grown, "MB", "none")
        yield Figure(
            "A million steps: threads grow by", threading.active_count() - threads, "", "none"
        )


def run() -> Iterator[Figure]:
    for part in (waiting, growth, long_run):
        yield from part()
