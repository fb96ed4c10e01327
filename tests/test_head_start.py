"""The first step of a pass may be made before the pass starts, and nobody can tell."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import eventually, listed, our_threads, real_rows, restored, until_error

import jaxrebatch as jr
from jaxrebatch.devices import head_start
from jaxrebatch.devices.supply import MeshSupply
from jaxrebatch.runtime.pacing import Hurry


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    """For each head start that a pass found, whether it took it. No timing has a say."""
    monkeypatch.setattr(Hurry, "__bool__", lambda _: False)
    monkeypatch.setattr(head_start, "_SHORT_PAUSE_SECONDS", 60)
    monkeypatch.setattr(head_start, "_SHORT_PASS_SECONDS", 600)
    verdicts, claim = [], head_start._HeadStart.claim

    def record(self, position):
        supply = claim(self, position)
        verdicts.append(isinstance(supply, MeshSupply))
        return supply

    monkeypatch.setattr(head_start._HeadStart, "claim", record)
    yield verdicts
    gc.collect()  # A loader that is still alive would keep its threads for that long pause.


def with_head_start(dataset, **settings):
    """A loader after two passes, with the first step of the third made."""
    loader = dataset.distribute(**settings)
    for _ in range(2):
        list(loader)
    eventually(loader._feed.head_starts._next[0]._made.is_rung)
    return loader


def columns():
    return {
        "x": np.arange(37.0),
        "rows": jr.Ragged.from_rows([[n] * (n % 5) for n in range(37)]),
        "name": np.arange(37).astype(str).astype(object),
    }


def table():
    return jr.from_arrays(columns()).shuffle()


def contents(batches):
    return [(real_rows([b]), b.host and b.host["name"].tolist()) for b in batches]


@pytest.mark.parametrize(
    "dataset",
    [
        table().batch(8),
        table().take(30).padded_batch(8),
        jr.mix([table(), table()], [2, 1]).batch(8).shuffle(),
        jr.from_arrays(columns()["rows"]).shuffle().pack(9, window=4).batch(2),
        jr.range(37).shuffle().map(jnp.square, vectorize=True).batch(8),
    ],
)
@pytest.mark.parametrize("prefetch", [1, 3])
def test_passes_are_the_same_with_it(dataset, prefetch, taken):
    def trace(loader):
        for _ in range(5):
            for batch in (batches := iter(loader)):
                shapes = [leaf.shape for leaf in jax.tree.leaves(batch)]
                yield contents([batch]), shapes, batches.get_state()
            yield [row.rows for row in batches.stats().stages][-1]

    assert list(trace(dataset.distribute(prefetch=prefetch))) == list(
        trace(dataset.distribute(prefetch=0))
    )
    assert taken == [True] * 3


def test_it_holds_for_several_lanes_or_is_not_made(taken):
    dataset = table().batch(8)
    loaders = dataset.distribute(lanes=2), dataset.distribute(lanes=2, prefetch=0)
    found, expected = ([contents(loader) for _ in range(4)] for loader in loaders)
    assert found == expected and all(taken)


@pytest.mark.parametrize(
    "refill",
    [
        lambda data: np.negative(data["x"], out=data["x"]),
        lambda data: data["x"].put(0, -0.0),
        lambda data: data["rows"].values.fill(7),
        lambda data: data["rows"].offsets.put(2, 0),
        lambda data: data["name"].put(3, "new"),
    ],
)
def test_a_source_that_was_refilled_is_read_anew(refill, taken):
    dataset = jr.from_arrays(data := columns()).batch(8)
    loader = with_head_start(dataset)
    refill(data)
    for _ in range(3):
        assert repr(contents(loader)) == repr(contents(dataset.distribute()))
    assert taken == [False]


def test_later_rows_that_were_refilled_are_not_read_early(taken):
    loader = with_head_start(jr.from_arrays(column := np.zeros(64, np.int32)).batch(8))
    column[8:] = 1
    assert real_rows(loader) == [[0] * 8] + [[1] * 8] * 7
    assert taken == [True]


def test_objects_that_may_have_changed_are_read_anew():
    notes = np.array([{"seen": 0} for _ in range(16)])
    loader = with_head_start(jr.from_arrays({"x": np.arange(16), "note": notes}).batch(8))
    notes[0]["seen"] = 1
    assert next(iter(loader)).host["note"][0] == {"seen": 1}


class Records:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.read(index)


@pytest.mark.parametrize(
    ("build", "is_opened"),
    [
        (lambda fn: jr.range(16).map(fn).batch(8), True),
        (lambda fn: jr.range(16).map(fn, batched=True).batch(8), True),
        (lambda fn: jr.range(16).map(fn, workers=2).prefetch(4).batch(8), True),
        (lambda fn: jr.range(16).batch(8, collate=lambda rows: fn(np.array(rows))), True),
        (lambda fn: jr.from_source(Records(fn)).batch(8), True),
        (lambda fn: jr.range(64).filter(lambda x: x // 16 == fn(x)).batch(8), False),
        (lambda fn: jr.from_generator(lambda: map(fn, range(16))).batch(8), False),
    ],
)
def test_a_function_is_never_called_before_its_pass(build, is_opened, taken):
    calls = []
    loader = build(lambda x: calls.append(x) or x * 0 + epoch).distribute()
    for epoch in range(4):
        assert real_rows(loader) == listed(build(lambda x, n=epoch: x * 0 + n))
        calls.clear()
        eventually(lambda: all(start._made.is_rung() for start in loader._feed.head_starts._next))
        assert not calls
    assert taken == [True] * 2 * is_opened


def test_functions_see_the_default_device_of_their_pass(taken):
    dataset = jr.range(64).map(lambda _: jax.default_device.value is None).batch(8)
    loader = with_head_start(dataset)
    with jax.default_device(jax.devices()[-1]):
        assert not np.any(real_rows(loader))
    assert taken == [False]


def test_another_pass_or_position_does_not_get_it(taken):
    dataset = table().batch(8)
    expected = [contents(dataset.distribute().epoch(n)) for n in range(3)]
    assert contents(with_head_start(dataset).epoch(1)) == expected[1]
    (batches := dataset.distribute().epoch(2)).skip(2)
    assert contents(restored(with_head_start(dataset), batches.get_state())) == expected[2][2:]
    loader = with_head_start(dataset)
    with jax.enable_x64(True):
        assert next(iter(loader)).data["x"].dtype == np.float64
    assert taken == [False] * 3


def test_an_error_waits_for_its_pass():
    column = np.zeros(16, np.int64)
    loader = jr.from_arrays(column).batch(8).distribute(prefetch=1)
    list(loader)
    batches = iter(loader)
    next(batches)
    column[0] = 2**40
    assert len(list(batches)) == 1
    found, error = until_error(loader)
    assert not found and isinstance(error, OverflowError)


@pytest.mark.parametrize(("rows", "expected"), [(0, []), (3, [True] * 2)])
def test_passes_of_no_step_or_one(rows, expected, taken):
    dataset = jr.range(rows).batch(8)
    loader = dataset.distribute()
    assert [real_rows(loader) for _ in range(4)] == [listed(dataset)] * 4
    assert taken == expected


def test_large_steps_get_none(taken, monkeypatch):
    monkeypatch.setattr(head_start, "_MOST_BYTES", 10)
    loader = with_head_start(jr.from_arrays(np.arange(16)).batch(8))
    assert [real_rows(loader) for _ in range(3)] == [listed(jr.range(16).batch(8))] * 3
    assert taken == [False]


def test_one_that_no_pass_takes_ends_by_itself(taken, monkeypatch):
    monkeypatch.setattr(head_start, "_SHORT_PAUSE_SECONDS", 0.01)
    loader = jr.range(16).batch(8).distribute()
    loader._feed.head_starts._ended_at = (
        np.inf
    )  # So the first pass follows one, however slow we are.
    list(loader)
    eventually(lambda: not our_threads())
    assert real_rows(loader) == listed(jr.range(16).batch(8))
    assert taken == [False]


def test_a_dropped_loader_ends_it_and_lets_go_of_the_source():
    source = weakref.ref(column := np.arange(16))
    gc.disable()
    try:
        loader = with_head_start(jr.from_arrays(column).batch(8))
        del column, loader
        eventually(lambda: source() is None and not our_threads())
    finally:
        gc.enable()
