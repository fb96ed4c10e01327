"""Copies that are shared among threads, or put off until their rows have a final place."""

import functools
import threading

import jax
import numpy as np
import pytest
from helpers import block_sizes, eventually, listed, mesh_of, our_threads, shared_copies

import jaxrebatch as jr
from jaxrebatch.elements import arrays, lending, runs
from jaxrebatch.elements.blocks import Columns
from jaxrebatch.elements.ragged import join_columns
from jaxrebatch.runtime import copiers
from jaxrebatch.runtime.copiers import Copiers


def ragged(rows, longest, trailing=(), dtype=np.int32):
    rng = np.random.default_rng(0)
    lengths = rng.integers(longest + 1, size=rows)
    values = rng.integers(1, 99, size=(lengths.sum(), *trailing)).astype(dtype)
    return jr.Ragged.from_lengths(values, lengths)


@pytest.fixture(params=[1, 8], ids=["1 core", "8 cores"])
def cores(request, monkeypatch):
    monkeypatch.setattr(copiers, "usable_cores", lambda: request.param)


@pytest.mark.usefixtures("cores")
def test_large_gathers_are_whole_on_the_host_and_on_devices():
    rows = np.arange(3_000_000, dtype=np.int32).reshape(-1, 1000)
    order = np.concatenate(list(jr.range(3000).shuffle().repeat(2).batch(999)))
    dataset = jr.from_arrays(rows).shuffle().repeat(2).batch(999)
    placed = [batch.to_host(batch.data) for batch in dataset.distribute()]
    for batches in (list(dataset), placed):
        np.testing.assert_array_equal(np.concatenate(batches), rows[order])
    eventually(lambda: not our_threads())


def test_one_thread_means_no_helpers():
    dataset = jr.from_arrays(np.ones((64, 1 << 17))).batch(8).with_options(jr.Options(threads=1))
    before = set(our_threads())
    assert [set(our_threads()) - before for _ in dataset] == [set()] * 8


@pytest.mark.parametrize("trailing", [(), (3,)])
def test_runs_of_every_length_are_copied_and_nothing_beside_them(trailing, monkeypatch):
    monkeypatch.setattr(runs, "_CACHED_BYTES", 2048)
    lengths = np.random.default_rng(0).permutation([*range(300), 1023, 1024, 1025, 9999, 0])
    source = np.arange(20_000 * np.prod(trailing, dtype=int), dtype=np.int32).reshape(-1, *trailing)
    starts, places = len(source) - lengths, arrays.offsets_of(lengths + 1)[:-1]
    found, expected = np.full((2, places[-1] + lengths[-1], *trailing), -1, np.int32)
    for place, start, length in zip(places, starts, lengths, strict=True):
        expected[place : place + length] = source[start:]
    parts = []
    with shared_copies():
        runs.copy_runs(found, places, source, starts, lengths, lambda part, _: parts.append(part))
    assert (found == -1).all()
    for part in reversed(parts):
        part()
    np.testing.assert_array_equal(found, expected)


@pytest.mark.usefixtures("cores")
@pytest.mark.parametrize(
    ("longest", "trailing", "dtype"),
    [(3, (), "i4"), (400, (), "i8"), (200, (2,), "f4"), (0, (), "u1")],
)
@pytest.mark.parametrize(
    "batch",
    [
        lambda ds: ds.batch(52),
        lambda ds: ds.batch(52).shuffle().repeat(2),
        lambda ds: ds.padded_batch(52, {"rows": 400}, pad_value={"rows": 7}),
        lambda ds: ds.padded_batch(52, {"rows": 90}, truncate=True),
        lambda ds: ds.padded_batch(52),
    ],
)
def test_rows_copied_straight_from_the_source_equal_those_copied_first(
    batch, longest, trailing, dtype
):
    columns = {"rows": ragged(250, longest, trailing, dtype), "name": np.arange(250).astype(str)}
    source = jr.from_arrays(columns).shuffle().skip(3).repeat(2)

    def on_devices(dataset):
        """With the padding, too."""
        return [
            [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(step)]
            for step in dataset.distribute(mesh_of((8,)))
        ]

    copied_first = batch(source.map(lambda x: x, batched=True))
    with shared_copies(), block_sizes(1, 4):
        assert listed(batch(source)) == listed(copied_first)
        assert on_devices(batch(source)) == on_devices(copied_first)


def test_ragged_rows_are_copied_once(monkeypatch):
    copied, copy_runs = [], runs.copy_runs
    monkeypatch.setattr(runs, "copy_runs", lambda *a: copied.append(a[4].sum()) or copy_runs(*a))
    monkeypatch.setattr(runs, "copy_into_rows", None)
    source = jr.from_arrays(rows := ragged(100, 9)).shuffle().repeat(2)
    for batches in (source.padded_batch(8, 9), source.batch(8).distribute()):
        copied.clear()
        assert len(list(batches)) == 25 and sum(copied) == 2 * len(rows.values)
    assert "gather_fusion" in source.padded_batch(8, 9).explain()


def test_a_ragged_leaf_that_stays_on_the_host_is_a_copy():
    rows = ragged(16, 5)
    expected = rows.to_list()
    loader = jr.from_arrays({"x": np.arange(16), "rows": rows}).batch(8)
    batches = list(loader.distribute(specs={"rows": jr.HOST}))
    rows.values[:] = 0
    assert [row for batch in batches for row in batch.host["rows"].to_list()] == expected
    assert type(batches[0].host["rows"]) is jr.Ragged


def test_lent_rows_of_different_sources_join():
    one, other = ragged(5, 4), ragged(7, 3)
    parts = [lending.lent(one, np.array([4, 0])), lending.lent(other, range(2, 5)), one]
    assert join_columns(parts).to_list() == [row for part in parts for row in part.to_list()]


@pytest.mark.parametrize("every", [2, 9])
def test_filtered_rows_of_any_layout_reach_their_batches(every):
    numbers = np.arange(500)
    columns = {"n": numbers, "text": numbers.astype(str), "wide": np.c_[numbers, numbers, numbers]}
    dataset = jr.from_arrays(columns).map(lambda x: x | {"wide": x["wide"][:, ::2]}, batched=True)
    dataset = dataset.filter(lambda x: x["n"] % every == 0, batched=True).batch(7)
    with shared_copies(), block_sizes(3, 40, 11):
        found = listed(dataset.unbatch())
    assert found == [{"n": n, "text": str(n), "wide": [n, n]} for n in range(0, 500, every)]


@pytest.mark.parametrize(("leaves", "is_shared"), [(1, False), (100, True)])
def test_narrow_leaves_are_shared_among_threads_if_they_are_many(leaves, is_shared):
    columns = np.arange(leaves * 4096, dtype=np.int32).reshape(leaves, -1)
    take = functools.partial(Columns.of(tuple(columns), 4096).take, np.arange(4096)[::-1])
    shared = Copiers()
    np.testing.assert_array_equal(shared.copy(take, None).leaves, columns[:, ::-1])
    assert shared.was_used == is_shared
    shared.close()


def test_a_part_that_fails_on_a_helper_fails_the_copy(monkeypatch):
    monkeypatch.setattr(copiers, "usable_cores", lambda: 2)
    shared, failed = Copiers(), threading.Event()

    def fail():
        failed.set()
        raise OSError("unreadable")

    _, finish = shared.start(lambda defer: defer(fail, 1 << 20), None)
    assert failed.wait(20)
    with pytest.raises(OSError, match="unreadable"):
        finish()
    shared.close()


def test_ctrl_c_reaches_a_loop_that_is_helping():
    def interrupt():
        raise KeyboardInterrupt

    shared = Copiers()
    shared.start(lambda defer: defer(interrupt, 1 << 20), 1)
    with pytest.raises(KeyboardInterrupt):
        shared.help_until()
