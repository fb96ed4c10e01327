"""The fast paths give what the plain ones do."""

import collections
import contextlib
import itertools
import sqlite3
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    as_stream,
    block_sizes,
    eventually,
    listed,
    mesh_of,
    notes,
    plain,
    real_rows,
    shared_copies,
    until_error,
)
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrebatch as jr
from jaxrebatch.devices import groups, pace
from jaxrebatch.devices.parcels import Parcels
from jaxrebatch.devices.placement import Form
from jaxrebatch.elements.blocks import Batches
from jaxrebatch.elements.columns import user_columns
from jaxrebatch.elements.spec import spec_of
from jaxrebatch.elements.stacking import RaggedChoice
from jaxrebatch.runtime import indexing
from jaxrebatch.runtime.pacing import Hurry
from jaxrebatch.stages import nested, parts, randomness, sources

axis_types = pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])


@axis_types
@pytest.mark.parametrize("microbatches", [None, 2])
def test_steps_placed_as_a_group_equal_those_placed_alone(explicit, microbatches, monkeypatch):
    monkeypatch.setattr(groups, "_COMPILE_AFTER_SECONDS", 1e-9)
    monkeypatch.setattr(
        pace.Pace, "record_loop", lambda self, *_: setattr(self, "is_hurried", True)
    )
    groups._group.cache_clear()
    used, place = set(), Parcels.place
    monkeypatch.setattr(Parcels, "place", lambda *a: used.add(len(a[1])) or place(*a))
    dataset = jr.from_arrays({"x": np.arange(999), "r": [[n] * (n % 3) for n in range(999)]})
    dataset = dataset.shuffle().repeat().batch(24)
    mesh = mesh_of((4,), explicit=explicit)
    batches, placed = iter(dataset.distribute(mesh, microbatches=microbatches)), []
    with jax.set_mesh(mesh_of((8,), ("other",), explicit=True)):  # The loop's own affair.
        while used != {1, 3}:  # The mask, and the data.
            placed.append(next(batches))
    placed += [next(batches) for _ in range(80)]
    assert real_rows(placed[-99:]) == listed(dataset.take(len(placed)))[-99:]
    assert len({(b.mask.sharding, b.data["x"].sharding) for b in placed}) == 1


@axis_types
def test_a_parcel_keeps_every_bit_under_any_sharding(explicit):
    mesh, rng = mesh_of((2, 2, 2), ("a", "b", "c"), explicit), np.random.default_rng(0)
    specs = [P("a"), P("b", "a"), P(("c", "a"), None, "b"), P(None, "c"), P(), P("a", "b")]
    dtypes = [np.float32, np.int32, jnp.bfloat16, np.uint8, np.complex64, jnp.float8_e4m3fn, "f8"]
    forms = [
        Form((8, 6, 2), np.dtype(dtype), NamedSharding(mesh, spec), 0, None, 1)
        for dtype, spec in [*zip(dtypes, itertools.cycle(specs)), *itertools.product(["f4"], specs)]
    ]
    # Random bits hold NaNs with payloads, and subnormal numbers.
    steps = [
        np.frombuffer(rng.bytes(3 * 96 * form.dtype.itemsize), form.dtype).reshape(3, *form.shape)
        for form in forms
    ]
    parcels = Parcels(3, forms)
    with jax.enable_x64(True), jax.debug_nans(True):
        placed = parcels.place(steps)
    for form, expected, arrays in zip(forms, steps, placed, strict=True):
        assert np.stack(arrays).tobytes() == expected.tobytes()
        assert {(x.sharding, x.dtype) for x in arrays} == {(form.sharding, form.dtype)}


def full_batches():
    return jr.range(8 * 700 + 3).batch(8).distribute(mesh_of((2,)))


def test_masks_that_were_dropped_are_reused_and_right():
    counts, reused, seen = [], 0, weakref.WeakValueDictionary()
    for _, mask in full_batches():
        counts.append(int(mask.sum()))
        reused += id(mask) in seen
        seen[id(mask)] = mask
    assert counts == [8] * 700 + [3] and reused > 200


def test_masks_are_reused_across_the_short_passes_of_a_hurried_loop(monkeypatch):
    monkeypatch.setattr(Hurry, "__bool__", lambda _: True)
    loader, seen = jr.range(40).batch(8).distribute(), weakref.WeakValueDictionary()
    counts, reused = set(), 0
    for _, mask in (batch for _ in range(60) for batch in loader):
        counts.add(int(mask.sum()))
        reused += id(mask) in seen
        seen[id(mask)] = mask
    assert counts == {8} and reused > 50


def test_batches_that_are_kept_share_no_mask():
    masks = [mask for _, mask in full_batches()]
    for mask in masks:
        assert not mask.is_deleted()
        mask.delete()


@pytest.mark.parametrize("first", [0, 300])
@pytest.mark.parametrize("lag", [0, 20])
def test_a_mask_can_be_donated_at_any_step_also_through_an_alias(first, lag):
    negated, waiting, real = jax.jit(jnp.logical_not, donate_argnums=0), collections.deque(), 0
    for _, mask in itertools.islice(full_batches(), first, None):
        waiting.append(jax.device_put(mask, mask.sharding))
        if len(waiting) > lag:
            real += int((~np.asarray(negated(waiting.popleft()))).sum())
    assert real + sum(int(np.sum(plain(mask))) for mask in waiting) == 8 * (700 - first) + 3


@pytest.fixture
def parts_of_ten_rows(monkeypatch):
    monkeypatch.setattr(parts, "_PART_BYTES", 10 * 16)
    monkeypatch.setattr(parts, "_QUICK_SECONDS", np.inf)
    with block_sizes(1, 64, 37):
        yield


@pytest.mark.usefixtures("parts_of_ten_rows")
def test_a_function_called_in_parts_may_spoil_its_input_and_reuse_its_buffer():
    buffer, sizes = np.empty(99, np.int64), set()

    def double(x):
        sizes.add(len(x))
        result = np.multiply(x, 2, out=buffer[: len(x)])
        x[:] = -1
        assert 400 not in result
        return result

    found, error = until_error(jr.range(999).map(double, batched=True))
    assert found == list(range(0, 400, 2)) and "element 200" in notes(error)
    assert max(sizes) == 40  # Of blocks of 64.


@pytest.mark.usefixtures("parts_of_ten_rows")
@pytest.mark.parametrize("change", [lambda x: x + 0.5, lambda x: {"x": x}, lambda x: x[:, None]])
def test_parts_of_another_form_are_not_forced_into_the_first(change):
    dataset = jr.range(102).map(lambda x: change(x) if x[-1] > 80 else x, batched=True)
    assert listed(dataset)[-1] == listed(jr.from_arrays(change(np.arange(102))))[-1]


@pytest.mark.usefixtures("parts_of_ten_rows")
def test_a_slow_function_gets_whole_blocks_again_and_no_row_twice(monkeypatch):
    monkeypatch.setattr(parts, "_QUICK_SECONDS", 0)
    calls = []
    assert listed(jr.range(204).map(lambda x: calls.append(x) or x, batched=True)) == [*range(204)]
    assert list(map(len, calls)) == [1, 10, 10, 10, 10, 24, 37, 1, 64, 37]


def add_in_place(x):
    x += 1
    assert 71 not in x
    return x


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("before", [lambda ds: ds, lambda ds: ds.map(jnp.positive, vectorize=True)])
def test_a_block_that_a_failing_function_changed_is_read_again(before, in_parts, monkeypatch):
    monkeypatch.setattr(parts, "_PART_BYTES", 160 if in_parts else 1 << 20)
    source = np.arange(100)
    dataset = before(jr.from_arrays(source).repeat(2))
    with block_sizes(1, 128):
        found = listed(dataset.map(add_in_place, batched=True, skip_errors=2))
        batches, error = until_error(dataset.batch(4).map(add_in_place, batched=True))
    assert found == [n for n in range(1, 101) if n != 71] * 2
    assert np.ravel(batches).tolist() == [*range(1, 69)] and "element 17, row 2" in notes(error)
    assert source.tolist() == [*range(100)]


def test_a_failure_does_not_run_an_earlier_function_again():
    calls = []
    dataset = jr.range(100).map(lambda x: calls.append(x) or x, batched=True)
    assert len(listed(dataset.map(add_in_place, batched=True, skip_errors=1))) == 99
    assert np.concatenate(calls).tolist() == [*range(100)]


@pytest.mark.parametrize(
    "other",
    [
        {"a": np.ones(2), "c": 5},
        {"a": np.ones(2)},
        {"a": np.ones(2), "b": 5, "c": 6},
        {"a": np.ones(2), "b": {"c": 5}},
        {"a": np.ones(1), "b": 5},
        {"a": np.full(2, 1j), "b": 5},
        {"a": np.ones(2), "b": 5.5},
        collections.defaultdict(int, a=np.ones(2), c=5),
        (np.ones(2), 5),
    ],
)
def test_a_result_unlike_those_before_it_is_not_forced_into_their_columns(other):
    dataset = jr.range(9).map(lambda n: other if n == 5 else {"b": int(n), "a": np.full(2, n / 2)})
    with block_sizes(9):
        found = listed(dataset.batch(1))
    assert found == listed(dataset.batch(1).with_options(jr.Options(map_and_batch_fusion=False)))


def test_a_function_that_raises_stop_iteration_does_not_end_the_data():
    dataset = jr.range(9).map(lambda n: next(iter([n] * int(n != 5))), skip_errors=1).batch(8)
    assert listed(dataset) == [[0, 1, 2, 3, 4, 6, 7, 8]]


@pytest.mark.parametrize("length", [300, 9000])
@pytest.mark.parametrize("steps", [1, 7, 64])
def test_blocks_across_repetitions_hold_each_one_in_its_own_order(length, steps):
    source = jr.from_arrays({"n": np.arange(length + 5), "r": [[n] for n in range(length + 5)]})
    once = source.shuffle().skip(5)
    stream = once.filter(lambda rows: rows["n"] >= 0, batched=True).repeat(4).batch(999)
    with block_sizes(steps), iter(once.repeat(4).batch(999)) as batches:
        found = listed(batches)
        assert [row.rows for row in batches.stats().stages] == [4 * length] * 5
    assert found == listed(stream)


@pytest.mark.parametrize("size", [257, 100_003, 10**10])
def test_a_permutation_is_the_same_in_runs_of_any_length(size, monkeypatch):
    index, key = np.arange(257), randomness.derive(7)
    whole = randomness.permute(index, size, key)
    monkeypatch.setattr(randomness, "_CACHED", 50)
    for pieces in (1, 70, 257):
        found = [randomness.permute(part, size, key) for part in np.array_split(index, pieces)]
        assert np.concatenate(found).tolist() == whole.tolist()


@pytest.mark.parametrize("size", [257, 5000, 2**14, 2**16 + 1, 100_003, 2**24 - 1])
def test_a_permutation_from_tables_equals_the_computed_one(size, monkeypatch):
    index, key = np.arange(size)[-70_000:], randomness.derive(size)
    randomness._tables.cache_clear()
    looked_up = randomness.permute(index, size, key)
    assert randomness._tables.cache_info().misses == 1
    for cut in (0, 3):
        span = range(index[cut], size - cut)
        np.testing.assert_array_equal(
            randomness.permute(span, size, key), looked_up[cut : len(index) - cut]
        )
    monkeypatch.setattr(randomness, "_TABLES_BELOW", 0)
    np.testing.assert_array_equal(looked_up, randomness.permute(index, size, key))


@pytest.mark.parametrize("offsets", [range(0, 61, 3), range(4, 50), [0] * 20, [*range(20), 22]])
def test_many_batches_of_a_block_equal_its_slices(offsets):
    rows = user_columns(columns_of_every_kind(60), RaggedChoice())
    expected = [rows.slice(*bounds).tree for bounds in itertools.pairwise(offsets)]
    assert listed(Batches(rows, np.array(offsets)).elements()) == listed(expected)


@pytest.mark.parametrize("names", [("scalar", "strided", "half"), ("text", "half"), None])
@pytest.mark.parametrize("order", [lambda ds: ds, lambda ds: ds.shuffle()])
def test_long_parts_of_several_epochs_give_what_short_ones_do(order, names, monkeypatch):
    columns = columns_of_every_kind(3000) | {"text": np.arange(3000).astype(str)}
    source = jr.from_arrays({name: columns[name] for name in names or columns})
    dataset = order(source).repeat(3).batch(700)
    with shared_copies(), block_sizes(3, 6):
        expected = listed(dataset)
        monkeypatch.setattr(sources, "_LONG_PART", 1)
        assert listed(batches := list(dataset)) == expected
    assert all(batch["text"].dtype == object for batch in batches if "text" in batch)


@pytest.mark.parametrize(
    "outer", [jr.range(30), as_stream(jr.range(30)), jr.from_generator(lambda: range(30))]
)
@pytest.mark.parametrize("sizes", [(1,), (3, 7), (100,)])
def test_short_inner_datasets_give_the_elements_states_and_errors_of_opened_ones(
    outer, sizes, monkeypatch
):
    calls, buffer = [], np.zeros(3, int)

    def inner(n):
        calls.append(int(n))
        buffer[:] = n
        if n == 27:
            raise KeyError(n)
        if n % 7 == 6:
            return jr.range(n, n + 2)
        if n % 7 == 3:
            return jr.from_arrays(np.arange(n % 6)).batch(2, drop_remainder=n > 20)
        return jr.from_arrays(buffer[: n % 4]) if n % 5 else jr.from_elements([n, n])

    def run():
        calls.clear()
        with block_sizes(*sizes), iter(dataset) as iterator:
            steps, error = until_error((x, iterator.get_state()) for x in iterator)
        assert calls == list(range(28))
        return steps, type(error), notes(error)

    dataset = outer.flat_map(inner)
    joined = run()
    jr.testing.assert_resumable(outer.take(27).flat_map(inner))
    monkeypatch.setattr(nested, "_SHORT_LENGTH", -1)
    assert joined == run()


def columns_of_every_kind(rows):
    numbers = np.arange(rows)
    return {
        "scalar": numbers.astype(np.int16),
        "strided": np.arange(4.0 * rows).reshape(rows, 4)[:, ::2],
        "half": numbers.astype(jnp.bfloat16),
        "ragged": [[n] * (n % 3) for n in range(rows)],
    }


@pytest.mark.parametrize(
    "extra", [{}, {"text": np.arange(90).astype(str)}], ids=["numbers", "text"]
)
@pytest.mark.parametrize(
    "choose",
    [
        lambda ds: ds,
        lambda ds: ds.shuffle().skip(7).shard(2, 1).repeat(3),
        lambda ds: ds.batch(4).cache().shuffle(buffer_size=5),
    ],
)
def test_indexing_by_pages_equals_iterating(choose, extra, monkeypatch):
    monkeypatch.setattr(indexing, "_PAGE_SIZE", 16)
    monkeypatch.setattr(indexing, "_MOST_PAGES", 4)
    monkeypatch.setattr(indexing, "_READS_PER_PAGE", 2)
    dataset = choose(jr.from_arrays(columns_of_every_kind(90) | extra))
    expected = list(dataset)
    for place in [*range(len(dataset)), *np.random.default_rng(0).integers(len(dataset), size=200)]:
        found = dataset[place]
        assert (plain(found), spec_of(found)) == (plain(expected[place]), spec_of(expected[place]))
        assert jax.tree.map(type, found) == jax.tree.map(type, expected[place])
        found["strided"][...] = -1
    assert 0 < len(dataset._indexer._pages) <= 4


def test_indexing_by_pages_reads_the_source_anew():
    column = np.zeros((99, 2))
    dataset = jr.from_arrays(column).shuffle().repeat()
    before = [dataset[10**12 + n] for n in range(99)]
    column += 1
    assert not np.any(before) and np.all([dataset[10**12 + n] for n in range(99)])


def test_vectorize_pads_a_strided_block():
    dataset = jr.from_arrays(np.arange(200).reshape(50, 4)).map(lambda x: x[:, ::2], batched=True)
    with block_sizes(3):
        assert listed(dataset.map(jnp.positive, vectorize=True)) == listed(dataset)


@pytest.mark.parametrize(
    "place",
    [lambda ds: ds.distribute(), lambda ds: ds.prefetch_to_device(jax.devices()[-1])],
    ids=["distribute", "prefetch_to_device"],
)
def test_a_pass_keeps_64_bits_when_the_loop_leaves_their_context(place, monkeypatch):
    monkeypatch.setattr(Hurry, "__bool__", lambda _: True)  # So the loop's thread places.
    with jax.enable_x64(True):
        steps = iter(place(jr.from_arrays(np.full(800, 2**40)).batch(8)))
        next(steps)
    assert [plain(jax.tree.leaves(step)[0]) for step in steps] == [[2**40] * 8] * 99


def test_a_loop_that_places_its_own_elements_reads_on_one_thread(monkeypatch):
    turns = itertools.cycle([True] * 5 + [False] * 3)
    monkeypatch.setattr(Hurry, "__bool__", lambda _: next(turns))
    threads = set()
    dataset = jr.range(200).map(lambda x: threads.add(threading.get_ident()) or x)
    assert listed(dataset.prefetch_to_device(jax.devices()[-1])) == list(range(200))
    assert len(threads) == 1


def test_indexing_from_many_threads_equals_iterating():
    dataset = jr.range(999).shuffle().map(lambda x: x + 1)
    with ThreadPoolExecutor(4) as pool:
        assert listed(pool.map(dataset.__getitem__, range(999))) == listed(dataset)


@pytest.mark.parametrize("buffer_size", [None, 700])
def test_indexing_at_random_equals_iterating(buffer_size):
    dataset = jr.range(9000).shuffle(buffer_size=buffer_size).repeat(2)
    expected, rng = listed(dataset), np.random.default_rng(0)
    # Long enough in one repetition for its whole order to be kept, and then in both.
    places = [*rng.integers(9000, size=40), *rng.integers(18_000, size=200)]
    assert [dataset[place] for place in places] == [expected[place] for place in places]


@pytest.mark.parametrize("placing_seconds", [0, 1], ids=["slow reads", "cheap reads"])
def test_a_later_pass_sees_a_refilled_source_and_reads_ahead(placing_seconds, monkeypatch):
    monkeypatch.setattr(pace.Pace, "_placing_seconds", placing_seconds)
    column, seen = np.zeros(64, np.int32), []
    dataset = jr.from_arrays(column).map(lambda x: time.sleep(1e-4) or seen.append(x) or x)
    loader = dataset.batch(8).distribute()
    for epoch in range(3):
        column[:], seen[:], batches = epoch, [], iter(loader)
        first = next(batches)
        eventually(lambda: len(seen) > 8)
        assert real_rows([first, *batches]) == [[epoch] * 8] * 8


def test_a_generator_stays_on_one_thread_in_every_pass(monkeypatch):
    monkeypatch.setattr(pace.Pace, "_placing_seconds", 1)  # Beside this, any read is cheap.

    def rows():
        with contextlib.closing(sqlite3.connect(":memory:")) as database:  # Tied to its thread.
            for number in range(40):
                time.sleep(1e-4)
                yield database.execute("select ?", [number]).fetchone()[0]

    loader = jr.range(1).flat_map(lambda _: jr.from_generator(rows)).batch(8).distribute()
    for _ in range(3):
        assert real_rows(loader) == np.arange(40).reshape(5, 8).tolist()


def test_indexing_reads_the_source_anew():
    column = np.zeros(8)
    dataset = jr.from_arrays(column).batch(4).map(lambda x: x, workers=1).rebatch(num_replicas=2)
    assert dataset[0].tolist() == [0, 0]
    column += 1
    assert dataset[1].tolist() == [1, 1]


@pytest.mark.eight_devices
def test_batches_put_together_are_apart_on_their_devices():
    devices = jax.devices()[5:1:-1]
    dataset = jr.from_arrays({"x": np.arange(16), "y": np.ones((16, 2))}).batch(2)
    found = [piece for pieces in jr.MultiDeviceIterator(dataset, devices) for piece in pieces]
    for piece, expected, device in zip(found, dataset, 2 * devices, strict=True):
        assert plain(piece) == plain(expected)
        assert piece["x"].committed and piece["x"].sharding == jax.device_put(0, device).sharding
        piece["x"].delete()


def test_a_large_dense_form_takes_a_numpy_length():
    rows = jr.Ragged.from_lengths(np.arange(50_000), [1, 49_999])
    assert rows.to_dense(rows.lengths.max()).sum() == rows.values.sum()
