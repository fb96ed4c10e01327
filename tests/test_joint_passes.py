"""Tiny passes of a hurried loop are read together, and nobody can tell."""

import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import block_sizes, eventually, notes, our_threads, real_rows, restored
from test_head_start import columns, contents, table

import jaxrebatch as jr
from jaxrebatch.devices import joint_passes, pace
from jaxrebatch.runtime.pacing import Hurry


@pytest.fixture(autouse=True)
def joint(monkeypatch):
    """The epochs that were read with others. No timing has a say."""
    monkeypatch.setattr(Hurry, "__bool__", lambda _: True)
    monkeypatch.setattr(pace, "_BRIEF_SECONDS", 600)
    epochs, start = [], joint_passes._Pass.__init__

    def record(self, passes, stream, position, meters):
        epochs.append(position.epoch)
        start(self, passes, stream, position, meters)

    monkeypatch.setattr(joint_passes._Pass, "__init__", record)
    return epochs


def trace(loader, passes=12):
    for _ in range(passes):
        for batch in (batches := iter(loader)):
            shapes = [leaf.shape for leaf in jax.tree.leaves(batch)]
            yield contents([batch]), shapes, batches.get_state()
        yield batches.step, batches.epoch


def after_three_passes(dataset):
    loader = dataset.distribute()
    for _ in range(3):
        list(loader)
    return loader


@pytest.mark.parametrize(
    "dataset",
    [
        table().batch(8),
        table().batch(64),
        table().batch(8, drop_remainder=True).shuffle(),
        table().take(30).padded_batch(8),
        table().repeat(2).batch(16).rebatch(8),
        jr.concatenate([table(), table().take(3)]).batch(8),
        jr.from_arrays([[n] * (n**3 // 999) for n in range(40)]).shuffle().batch(32).take(1),
        jr.range(37)
        .shuffle()
        .random_map(lambda n, key: n + jax.random.randint(key, (), 0, 99), vectorize=True)
        .batch(8),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"microbatches": 2}, {"policy": "off"}])
def test_passes_are_the_same_as_alone(dataset, settings, joint):
    found = list(trace(dataset.distribute(**settings)))
    assert found == list(trace(dataset.distribute(prefetch=0, **settings)))
    assert joint == [*range(1, 12)]


def test_each_pass_has_the_order_of_its_repetition_and_no_thread(joint):
    dataset = jr.range(300).shuffle().batch(64)
    loader, expected = after_three_passes(dataset), dataset.repeat(60).skip(15)
    eventually(lambda: not our_threads())
    assert real_rows(b for _ in range(57) for b in loader) == [b.tolist() for b in expected]
    assert len(joint) == 59


@pytest.mark.parametrize(
    "refill",
    [
        lambda data: data["x"].put(0, -0.0),
        lambda data: data["rows"].values.fill(7),
        lambda data: data["name"].put(3, "new"),
    ],
)
def test_a_source_that_was_refilled_is_read_anew(refill, joint):
    dataset = jr.from_arrays(data := columns()).batch(8)
    loader = after_three_passes(dataset)
    refill(data)
    for _ in range(3):
        assert repr(contents(loader)) == repr(contents(dataset.distribute()))
    assert joint == [1, 2]


def test_a_change_that_is_undone_within_a_pass_reaches_no_later_one():
    source = np.arange(40)
    loader = after_three_passes(jr.from_arrays(source).batch(8))
    for _ in range(80):
        first = real_rows([next(batches := iter(loader))])
        source += 100
        rest = real_rows(batches)
        source -= 100
        assert first == [[*range(8)]] and (np.ravel(first + rest) % 100).tolist() == [*range(40)]


@pytest.mark.parametrize(
    "dataset",
    [
        jr.range(40).map(lambda n: n).batch(8),
        jr.range(40).batch(8).prefetch(2),
        jr.range(40).filter(bool).batch(8),
        jr.from_arrays(np.ones((40, 9999))).batch(8),
    ],
)
def test_other_plans_are_not_read_early(dataset, joint):
    assert len(list(after_three_passes(dataset))) == 5 and not joint


def test_passes_may_be_left_chosen_restored_and_mixed():
    def walk(loader):
        yield contents(loader), contents(loader), contents(loader)
        yield contents(itertools.islice(loader, 5)), contents(loader)
        yield contents(itertools.islice(loader, 2)), contents(loader), contents(loader)
        one, other = iter(loader), iter(loader)
        yield contents([next(other), next(one)])
        state = one.get_state()
        other.skip(2)
        yield contents(one), contents(other), contents(restored(loader, state))
        yield contents(loader), contents(loader.epoch(2)), contents(loader), contents(loader)

    dataset = table().batch(8)
    assert list(walk(dataset.distribute())) == list(walk(dataset.distribute(prefetch=0)))


def test_a_pass_under_x64_gets_no_step_that_was_made_without():
    loader = after_three_passes(jr.range(40).batch(8))
    with jax.enable_x64(True):
        assert {batch.data.dtype for batch in loader} == {jnp.dtype("int64")}


def test_an_error_comes_in_its_own_pass_and_names_its_batch(joint):
    def outcomes(loader):
        for passes in range(99):
            steps, batches = [], iter(loader)
            try:
                steps.extend(batch.to_host(batch.data).tolist() for batch in batches)
            except OverflowError as error:
                return passes, steps, notes(error), batches.get_state()
        raise AssertionError("no pass took the large number")

    dataset = jr.from_arrays(np.append(np.arange(199), 2**40)).shuffle().batch(8).take(3)
    found = outcomes(dataset.distribute())
    assert found == outcomes(dataset.distribute(prefetch=0)) and joint[-1] == found[0] > 1


def test_dropping_the_loader_frees_what_was_made_ahead():
    source = np.arange(40)
    loader, alive = after_three_passes(jr.from_arrays(source).batch(8)), weakref.ref(source)
    del loader, source
    eventually(lambda: (gc.collect(), alive())[1] is None)


@pytest.mark.parametrize(("steps_taken", "are_joined"), [(None, True), (1, False)])
def test_few_steps_are_joined_on_a_slow_machine_if_passes_end(
    steps_taken, are_joined, joint, monkeypatch
):
    monkeypatch.setattr(pace, "_BRIEF_SECONDS", 0)
    loader = jr.range(480).batch(8).distribute(prefetch=1)
    monkeypatch.setattr(pace.Pace, "record_read", lambda *_: None)  # One step is read at a time.
    for _ in range(4):
        with block_sizes(1), iter(loader) as batches:
            assert len(list(itertools.islice(batches, steps_taken))) == (steps_taken or 60)
    assert bool(joint) == are_joined


@pytest.mark.parametrize(
    ("away", "waited", "is_hurried"),
    [(1e-4, 0, True), (1e-3, 0, False), (1e-3, 3e-3, True), (5e-3, 1, False)],
)
def test_a_starved_loop_counts_as_hurried_unless_its_step_is_long(
    away, waited, is_hurried, monkeypatch
):
    monkeypatch.undo()
    loop = pace.Pace()
    for _ in range(4):
        loop.record_loop(away, 1, waited)
    assert loop.is_hurried == is_hurried
