"""Errors in order, closing, and what an iterator leaves behind."""

import collections
import gc
import itertools
import subprocess
import threading
import traceback
import tracemalloc
import weakref

import jax
import numpy as np
import pytest
from helpers import (
    as_stream,
    block_sizes,
    eventually,
    listed,
    notes,
    our_threads,
    python_command,
    restored,
    shared_copies,
    until_error,
)

import jaxrebatch as jr
from jaxrebatch.elements import buffers

BUDGET = jr.Options(memory_budget=32 << 20)


class OddError(Exception):
    pass


def fail_at_37(x):
    if np.any(x == 37):
        raise OddError("no")
    return x


class Failing:
    def __len__(self):
        return 99

    def __getitem__(self, index):
        return fail_at_37(index)

    def __getitems__(self, indices):
        return list(map(fail_at_37, indices))


FAILING = {
    "map": jr.range(99).map(fail_at_37),
    "map workers": jr.range(99).map(fail_at_37, workers=3),
    "map batched": jr.range(99).map(fail_at_37, batched=True),
    "map stream": as_stream(jr.range(99)).map(fail_at_37, workers=2),
    "filter": jr.range(99).filter(lambda x: fail_at_37(x) >= 0),
    "scan": jr.range(99).scan(0, lambda carry, x: (carry, fail_at_37(x))),
    "flat_map": jr.range(99).flat_map(lambda x: jr.from_elements([fail_at_37(x)])),
    "from_source": jr.from_source(Failing()),
    "from_generator": jr.from_generator(lambda: map(fail_at_37, range(99))),
}
AFTER = {
    "nothing": (lambda ds: ds, list(range(37))),
    "batch": (
        lambda ds: ds.batch(5).prefetch(2).rebatch(num_replicas=1).unbatch(),
        list(range(35)),
    ),
    "zip": (lambda ds: jr.zip(jr.range(99), ds).map(max), list(range(37))),
    "concatenate": (lambda ds: jr.concatenate([jr.range(-2, 0), ds]), list(range(-2, 37))),
}


@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("name", FAILING)
def test_an_error_comes_in_order_and_leaves_the_state_alone(name, after):
    extend, expected = AFTER[after]
    dataset = extend(FAILING[name])
    with block_sizes(16), iter(dataset) as iterator:
        delivered, error = until_error(iterator)
        assert (delivered, type(error), iterator.step) == (expected, OddError, len(expected))
        assert name.split()[0] in notes(error) and "element 37" in notes(error)
        assert "fail_at_37" in "".join(traceback.format_exception(error))
        for again in (iterator, restored(dataset, iterator.get_state())):
            with pytest.raises(OddError):
                next(again)


def test_after_a_passing_fault_the_iterator_goes_on():
    faults = [OSError("busy"), KeyboardInterrupt()]

    def flaky(x):
        if x == 5 and faults:
            raise faults.pop(0)
        return x

    iterator, seen = iter(jr.range(9).map(flaky).batch(2)), []
    for kind in (OSError, KeyboardInterrupt):
        with pytest.raises(kind):
            seen.extend(iterator)
    assert listed(seen + list(iterator)) == [[0, 1], [2, 3], [4, 5], [6, 7], [8]]


def test_a_stop_iteration_in_a_function_does_not_end_the_data_quietly():
    with pytest.raises(RuntimeError):
        list(jr.range(3).map(lambda _: next(iter(()))))


def test_a_function_that_spoils_its_block_before_failing_gives_the_right_rows():
    def double(x):
        x *= 2
        assert 74 not in x
        return x

    assert until_error(jr.range(99).map(double, batched=True))[0] == list(range(0, 74, 2))


def test_a_failing_row_of_a_batch_is_named():
    _, error = until_error(jr.range(99).batch(10).map(fail_at_37, batched=True))
    assert "element 3, row 7" in notes(error)


def test_abandoned_iterators_leave_nothing_behind():
    gc.collect()
    threads, arrays = set(our_threads()), len(jax.live_arrays())
    loader = jr.range(999).map(int, workers=2).repeat().batch(8).prefetch(2).distribute()
    gc.disable()  # Dropping the last reference must be enough.
    try:
        for _ in range(200):
            next(iter(loader))
        eventually(lambda: set(our_threads()) <= threads and len(jax.live_arrays()) <= arrays)
    finally:
        gc.enable()


@pytest.mark.parametrize("workers", [0, 2])
def test_close_returns_while_the_source_is_blocked(workers):
    blocked, release = threading.Event(), threading.Event()

    def generate():
        yield from range(24)
        blocked.set()
        release.wait(60)
        yield 0

    dataset = jr.from_generator(generate).batch(8).prefetch(2).map(np.copy, workers=workers)
    batches = iter(dataset.distribute())
    assert [int(next(batches).data[0]) for _ in range(3)] == [0, 8, 16]
    assert blocked.wait(20)
    batches.close()
    assert batches.get_state()["step"] == 3
    with pytest.raises(ValueError, match=r"closed"):
        next(batches)
    release.set()
    eventually(lambda: not our_threads())


def test_closing_stops_a_search_without_end_and_closes_generators():
    closed = threading.Event()

    def generate():
        try:
            yield from range(10**12)
        finally:
            closed.set()

    with iter(jr.from_generator(generate).filter(lambda x: x == 0).prefetch(1)) as iterator:
        assert next(iterator) == 0
    assert closed.wait(20)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_an_exception_in_main_ends_the_process(executor):
    script = f"""
        import time
        stuck = jr.range(999).map(lambda x: time.sleep(600 * (x > 7)) or x, workers=2, executor="{executor}")
        iterators = [iter(ds.batch(8).distribute()) for ds in (stuck, jr.range(99).repeat())]
        [next(iterator) for iterator in iterators]
        raise KeyError("the end")
    """
    done = subprocess.run(python_command(script), capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.strip().endswith("KeyError: 'the end'")


@pytest.mark.parametrize(
    "stage",
    [
        lambda ds: ds.map(np.copy).batch(2),
        lambda ds: ds.map(np.copy, workers=2).batch(2).prefetch(1),
        lambda ds: ds.map(np.copy, batched=True).batch(4).map(np.copy).rebatch(num_replicas=2),
        lambda ds: as_stream(ds).shuffle(buffer_size=3).batch(4).rebatch(2),
        lambda ds: ds.window(2).interleave(lambda w: w, 2).pack(1 << 16, window=2).batch(2),
        lambda ds: jr.mix([as_stream(ds), ds]).bucket_by_length(len, [1 << 16], 2),
    ],
)
def test_memory_stays_within_the_budget_without_the_garbage_collector(stage):
    rows = jr.from_arrays(np.ones((8, 1 << 16), np.float32)).repeat()
    assert peak_bytes(stage(rows)) < 32 << 20


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (np.ones((8, 1 << 14), np.float32), {"microbatches": 4}),
        (jr.Ragged.from_rows([[1.0, 2.0]] * 8), {"capacity": 1 << 16}),
    ],
)
def test_padding_counts_towards_the_budget(rows, settings):
    assert peak_bytes(jr.from_arrays(rows).repeat().batch(1), **settings) < 32 << 20


@pytest.mark.parametrize(
    "combine",
    [
        lambda mapped, wide: jr.zip(mapped, wide),
        lambda mapped, wide: jr.mix([mapped, wide], [1, 1]),
        lambda mapped, wide: jr.concatenate([mapped.take(8), wide]),
    ],
)
@pytest.mark.parametrize("leaves", [1, 16])  # Only large leaves are copied by other threads.
def test_keeping_workers_busy_reads_another_input_within_the_budget(combine, leaves):
    mapped = jr.range(400).map(lambda n: (np.ones(1),) * leaves, workers=64)
    wide = jr.from_arrays((np.ones((4, (1 << 17) // leaves)),) * leaves).repeat(100)
    assert peak_of(combine(mapped, wide).with_options(BUDGET)) < BUDGET.memory_budget


@pytest.fixture
def uneven(monkeypatch):
    """Batches of many sizes, under a budget of 8 MB."""
    monkeypatch.setattr(buffers, "_allowances", weakref.WeakKeyDictionary())  # Of other tests.
    lengths = np.geomspace(1 << 15, 1 << 21, 40).astype(int)
    rows = jr.Ragged.from_lengths(np.ones(lengths.sum(), np.uint8), lengths)
    with block_sizes(1):
        yield jr.from_arrays(rows).padded_batch(1).with_options(jr.Options(memory_budget=8 << 20))


def test_freed_blocks_stay_within_the_budget_beside_what_no_longer_runs(uneven):
    indexed, finished = jr.range(4).batch(2), iter(jr.range(4))
    assert listed([indexed[0], *finished]) == [[0, 1], 0, 1, 2, 3]
    assert peak_of(uneven) < 8 << 20


def test_freed_blocks_stay_within_the_budget_when_indexing(uneven):
    with shared_copies():
        assert peak_of(uneven[i] for i in range(len(uneven))) < 8 << 20


def test_blocks_that_are_freed_after_their_pass_stay_within_its_budget(uneven):
    batches = list(uneven)
    del batches
    assert 0 < sum(idle.size for idle in buffers._idle.values()) < 8 << 20


def peak_bytes(dataset, **settings):
    return peak_of(dataset.with_options(BUDGET).distribute(**settings))


def peak_of(items):
    buffers._idle.clear()  # Memory from before would go uncounted.
    gc.disable()
    tracemalloc.start()
    try:
        collections.deque(itertools.islice(items, 400), maxlen=0)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("steps", [1, 300, 999])
@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_loader_lets_go_of_its_source_at_once(steps, stream):
    column = np.arange(4000)
    source, dataset = weakref.ref(column), jr.from_arrays(column).shuffle()
    dataset = (as_stream(dataset).prefetch(2) if stream else dataset).batch(8)
    gc.disable()
    try:
        assert sum(1 for _ in itertools.islice(dataset.distribute(), steps)) == min(steps, 500)
        del column, dataset
        eventually(lambda: source() is None, 5)
    finally:
        gc.enable()
