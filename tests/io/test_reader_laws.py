"""What holds for the reader of every format."""

import json
import os
import pickle
import shutil
import tracemalloc

import jax
import laws
import numpy as np
import pytest
from file_helpers import FORMATS, bytes_read, small_reads, write
from helpers import block_sizes, listed, restored, state_after, until_error

import jaxrebatch as jr
from jaxrebatch.io import parquet
from jaxrebatch.stages.stage import Share


@pytest.fixture(params=FORMATS.values(), ids=FORMATS)
def form(request):
    return request.param


def part(dataset, index, count, *, rotates=False, whole_files=False):
    plan = dataset.plan.divided(Share(index, count, rotates), whole_files=whole_files)
    return plan and jr.Dataset(plan)


def loaded_numbers(form, loader):
    numbers = []
    for batch in loader:
        if batch.host:
            (rows,) = batch.host.values()
        else:
            rows = jr.from_arrays(batch.to_host(batch.data))
        numbers.append(form.numbers(rows))
    return numbers


@pytest.mark.parametrize("sizes", [[1], [2, 7], [1000]])
def test_files_are_read_in_order_whatever_the_block_size(form, tmp_path, sizes):
    with small_reads(), block_sizes(*sizes):
        dataset = form.read(form.write(tmp_path, [0, 9, 1, 0, 20, 0]))
        assert form.numbers(dataset.repeat(2)) == [*range(30)] * 2


@pytest.mark.parametrize(
    "law",
    [
        laws.ignores_how_it_runs,
        laws.resumes_at_any_step,
        laws.keeps_its_spec_and_length,
    ],
)
def test_laws(form, tmp_path, law):
    pattern = form.write(tmp_path, [9, 0, 4])
    with small_reads():
        law(lambda _: form.read(pattern))


def test_delivered_rows_share_no_memory(form, tmp_path):
    dataset = form.read(form.write(tmp_path, [9, 4])).repeat(2)
    numbers = []
    for element in dataset.batch(3):
        numbers += form.numbers(jr.from_arrays(element))
        for leaf in jax.tree.leaves(element):
            (leaf.values if isinstance(leaf, jr.Ragged) else leaf).fill(0)
    assert numbers == [*range(13)] * 2


def test_a_loader_gives_the_rows_in_order(form, tmp_path):
    loader = form.read(form.write(tmp_path, [9, 4])).batch(8).distribute()
    assert loaded_numbers(form, loader) == [[*range(8)], [*range(8, 13)]]


def test_the_state_does_not_depend_on_how_much_is_read_at_once(form, tmp_path):
    dataset = form.read(form.write(tmp_path, [9, 4]))
    states = [state_after(dataset, steps) for steps in range(14)]
    with small_reads():
        assert [state_after(dataset, steps) for steps in range(14)] == states


def test_readers_resume_inside_interleave_and_a_shuffle(form, tmp_path):
    files = jr.list_files(form.write(tmp_path, [9, 4, 0, 6])).shuffle()
    dataset = files.interleave(form.read, 2, workers=2).shuffle(buffer_size=5)
    assert sorted(form.numbers(dataset)) == [*range(19)]
    jr.testing.assert_resumable(dataset.batch(4))


def test_two_readers_of_one_file_in_memory_keep_their_own_places(form, tmp_path):
    dataset = form.read(form.write(f"memory://{tmp_path.name}", [20]))
    with small_reads(), block_sizes(1):
        pairs = listed(jr.zip(dataset, dataset.skip(5)))
    assert [form.numbers(pair) for pair in pairs] == [[n, n + 5] for n in range(15)]


def test_a_reader_can_be_pickled(form, tmp_path):
    dataset = form.read(form.write(tmp_path, [3, 2]))
    assert form.numbers(pickle.loads(pickle.dumps(dataset))) == [*range(5)]


def test_a_state_follows_files_to_another_folder_but_not_to_other_files(form, tmp_path):
    state = state_after(form.read(form.write(tmp_path / "a", [3, 4, 5])), 5)
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert form.numbers(restored(form.read(tmp_path / "b/*"), state)) == [*range(5, 12)]
    with pytest.raises(ValueError, match=r"another pipeline, which has read_\w+\(files=<part000"):
        restored(form.read(form.write(tmp_path / "b", [3, 40, 5])), state)


def test_a_file_that_changes_after_building_is_an_error_in_its_turn(form, tmp_path):
    dataset = form.read(form.write(tmp_path, [3, 4]))
    form.write(tmp_path, [3, 40])
    elements, error = until_error(dataset)
    assert form.numbers(elements) == [0, 1, 2]
    assert "part001" in str(error) and "build the dataset again" in str(error)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="lists open files as Linux does")
def test_closing_an_iterator_closes_its_file(form, tmp_path):
    def open_files():
        with os.scandir("/proc/self/fd") as links:
            return [x for x in links if os.path.realpath(x).startswith(str(tmp_path))]

    with small_reads(), iter(form.read(form.write(tmp_path, [50]))) as iterator:
        next(iterator)
        assert len(open_files()) == 1 or form is FORMATS["fixed"]
    assert not open_files()


def test_the_state_stays_small_with_many_files(tmp_path):
    dataset = jr.read_text(FORMATS["text"].write(tmp_path, [1] * 500))
    assert len(json.dumps(state_after(dataset, 700))) < 500


def test_auto_shard_deals_whole_files_and_opens_no_other(form, tmp_path):
    dataset = form.read(form.write(tmp_path, [1, 2, 3, 4, 5]))
    with bytes_read() as counts:
        assert form.numbers(dataset.auto_shard(2, 1, "file")) == [1, 2, 6, 7, 8, 9]
    assert {name[:7] for name in counts} == {"part001", "part003"}
    twice = dataset.auto_shard(2, 0, "file").auto_shard(2, 0, "file")
    assert form.numbers(twice) == [0, 10, 11, 12, 13, 14]
    assert "part=0 of 2 then 0 of 2" in repr(twice)
    with pytest.raises(ValueError, match=r"does not read 6 or more files"):
        dataset.auto_shard(6, 0, "file")
    assert form.numbers(dataset.auto_shard(6, 0)) == [0, 6, 12]


def test_list_files_is_sharded_by_file(tmp_path):
    form = FORMATS["text"]
    dataset = jr.list_files(form.write(tmp_path, [1, 2, 3])).flat_map(form.read)
    assert form.numbers(dataset.auto_shard(2, 0, "file")) == [0, 3, 4, 5]


@pytest.mark.parametrize(
    ("counts", "lanes"),
    [([400], 4), ([200, 200, 200], 2), ([900, 270], 2), ([300, 0, 700, 100, 250], 3)],
)
def test_parts_are_disjoint_complete_and_even(form, tmp_path, counts, lanes):
    dataset = form.read(form.write(tmp_path, counts))
    with small_reads(512):
        parts = [part(dataset, index, lanes) for index in range(lanes)]
        if form.suffix and len(counts) == 1:
            assert parts == [None] * lanes  # Each would decompress it all, as plain dealing does.
            return
        numbers = [form.numbers(one) for one in parts]
    assert sorted(np.concatenate(numbers)) == [*range(sum(counts))]
    assert max(map(len, numbers)) <= 1.1 * sum(counts) / lanes


def test_parts_are_complete_wherever_the_cuts_fall(form, tmp_path):
    dataset = form.read(form.write(tmp_path, [3, 0, 5]))
    with small_reads():
        for lanes in (2, 3, 7, 31):
            numbers = [n for i in range(lanes) for n in form.numbers(part(dataset, i, lanes))]
            assert sorted(numbers) == [*range(8)]


@pytest.mark.parametrize("law", [laws.ignores_how_it_runs, laws.resumes_at_any_step])
def test_a_part_obeys_the_laws(form, tmp_path, law):
    dataset = form.read(form.write(tmp_path, [11, 8]))
    with small_reads():
        law(lambda _: part(dataset, 1, 3, rotates=True).repeat(2))


@pytest.mark.parametrize("whole_files", [False, True])
def test_a_rotating_part_reads_everything_in_turn_even_after_an_empty_one(
    form, tmp_path, whole_files
):
    dataset = form.read(form.write(tmp_path, [0, 1, 0, 1]))
    with small_reads():
        rotating = part(dataset, 0, 4, rotates=True, whole_files=whole_files)
        assert sorted(form.numbers(rotating.repeat(4))) == [0, 1]
    assert part(rotating, 0, 2) is None


@pytest.mark.parametrize(("counts", "lanes"), [([21], 4), ([10, 3], 2), ([5, 6, 7], 2)])
def test_lanes_use_every_record_once_in_each_pass(form, tmp_path, counts, lanes):
    dataset = form.read(form.write(tmp_path, counts)).batch(8)
    with small_reads(64):
        loader = dataset.distribute(policy="source", lanes=lanes)
        for _ in range(2):
            assert sorted(np.concatenate(loaded_numbers(form, loader))) == [*range(sum(counts))]
        jr.testing.assert_resumable(loader)


def test_lanes_divide_a_shard(form, tmp_path):
    shard = form.read(form.write(tmp_path, [5, 4, 9])).auto_shard(2, 0, "file")
    loader = shard.batch(8).distribute(policy="source", lanes=4)
    assert sorted(np.concatenate(loaded_numbers(form, loader))) == [*range(5), *range(9, 18)]


def test_equal_files_are_dealt_whole(form, tmp_path):
    data = (tmp_path / form.write(tmp_path, [5]).replace("*", "000" + form.suffix)).read_bytes()
    paths = [write(tmp_path / f"{name}{form.suffix}", data) for name in "abcd"]
    with small_reads():
        second = part(form.read(paths), 1, 2)
    assert form.numbers(second) == [*range(5)] * 2
    with bytes_read() as counts:
        list(second)
    assert {name[0] for name in counts} - {"a"} == {"b", "d"}  # Parquet takes its types from "a".
    assert counts.get("a", 0) == 0


def test_plain_and_compressed_files_are_balanced_apart(tmp_path):
    FORMATS["text"].write(tmp_path / "a", [1000])
    FORMATS["text, gzip"].write(tmp_path / "b", [1000])
    with small_reads(512):
        dataset = jr.read_text(tmp_path / "*/*", skip_lines=1)
        assert all(abs(len(list(part(dataset, i, 4))) - 500) < 5 for i in range(4))


def test_many_parquet_files_are_balanced_by_their_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "COUNTED_FILES", 2)
    form = FORMATS["parquet"]
    dataset = form.read(form.write(tmp_path, [70, 210, 70]))
    with bytes_read() as counts:
        parts = [form.numbers(part(dataset, 0, 2))]
    assert "part002" not in counts
    parts.append(form.numbers(part(dataset, 1, 2)))
    assert parts[0] + parts[1] == [*range(350)] and abs(len(parts[0]) - 175) < 10


@pytest.mark.parametrize("name", ["text", "text in UTF-16", "fixed", "tfrecord"])
def test_restoring_and_lanes_read_little_else(name, tmp_path):
    form = FORMATS[name]
    dataset = form.read(form.write(tmp_path, [20_000]))
    size = (tmp_path / "part000").stat().st_size
    last = part(dataset, 9, 10)
    state = state_after(last, 1990)
    with small_reads(256), block_sizes(10):
        with bytes_read() as counts:
            assert form.numbers(restored(last, state))[-1] == 19_999
        assert counts["part000"] < 1000
        with bytes_read() as counts:
            assert form.numbers(part(dataset, 0, 10))[0] == 0
        assert counts["part000"] < size / 9


@pytest.mark.parametrize("name", ["text", "text, gzip", "fixed", "tfrecord", "tfrecord, zlib"])
def test_memory_does_not_grow_with_the_file(name, tmp_path):
    def peak(count):
        dataset = FORMATS[name].read(FORMATS[name].write(tmp_path, [count])).batch(100)
        with small_reads(1024), iter(dataset.with_options(jr.Options(autotune=False))) as batches:
            next(batches)
            tracemalloc.start()
            try:
                assert sum(map(len, batches)) == count - 100
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    assert peak(40_000) < peak(4000) + 100_000
