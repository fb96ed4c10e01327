"""The division among hosts, in one process."""

import itertools

import numpy as np
import pytest
from helpers import as_stream, listed, mesh_of, real_rows, restored, state_after
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jaxrebatch as jr
from jaxrebatch.devices.layout import Layout, natural_lanes
from jaxrebatch.optimize.division import by_rows

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@quick
@given(
    st.integers(1, 1024),
    st.integers(1, 3),
    st.integers(1, 5000),
    st.integers(1, 3),
    st.randoms(use_true_random=False),
)
def test_any_layout_covers_every_lanes_rows_once_and_in_order(
    hosts, per_host, size, microbatches, random
):
    shards = np.random.default_rng(random.getrandbits(32)).permutation(hosts * per_host)
    lanes, cells = random.randint(1, min(size, 1024)), {}
    for held in np.sort(shards.reshape(hosts, per_host)).tolist():
        layout = Layout(size, len(shards), tuple(held), microbatches, lanes)
        for lane, (places, offsets) in layout.lane_slots.items():
            for row, offset in zip(
                layout.local_rows[places].tolist(), offsets.tolist(), strict=True
            ):
                assert row not in cells
                cells[row] = (lane, offset)
    assert sorted(cells) == list(range(layout.rows))
    assert size <= layout.rows < size + len(shards) * microbatches
    sizes = list(map(layout.lane_size, range(lanes)))
    assert sum(sizes) == size and 1 <= min(sizes) >= max(sizes) - 1
    real = [cells[row] for row in range(layout.rows) if cells[row][1] < sizes[cells[row][0]]]
    assert real == [(lane, offset) for lane in range(lanes) for offset in range(sizes[lane])]


@quick
@given(st.lists(st.integers(1, 4), min_size=1, max_size=64), st.integers(1, 3), st.integers(0, 999))
def test_natural_lanes_never_straddle_hosts(runs, microbatches, extra):
    holders = [frozenset({host}) for host, count in enumerate(runs) for _ in range(count)]
    lanes, seen = natural_lanes(holders, microbatches), []
    for host in range(len(runs)):
        held = tuple(shard for shard, hosts in enumerate(holders) if host in hosts)
        seen += Layout(lanes + extra, len(holders), held, microbatches, lanes).lane_slots
    assert sorted(seen) == list(range(lanes))


@pytest.mark.parametrize("hosts", [1, 3, 1024])
def test_hosts_rows_are_together_the_global_batch(hosts):
    batches = jr.range(5000).shuffle().random_map(lambda x, rng: x + rng.random()).batch(2050)
    dataset = jr.concatenate([batches.shuffle().take(2), batches.repeat().skip(2).take(1)])
    expected = listed(dataset)
    found = [[] for _ in expected]
    for host in range(hosts):
        own = Layout(2050, hosts, (host,)).local_rows
        division = by_rows(dataset.plan, own)
        for step, (rows, size) in enumerate(
            zip(jr.Dataset(division.own), jr.Dataset(division.sizes), strict=True)
        ):
            found[step] += rows[: own.searchsorted(size)].tolist()
    assert found == expected


numbers = jr.range(1, 48)
stream = as_stream(numbers)
PLANS = {
    "indexed": numbers.shuffle().batch(6),
    "filter": stream.shuffle(buffer_size=5).batch(6),
    "generator": jr.from_generator(lambda: range(1, 48)).batch(6),
    "flat_map": jr.range(2).shuffle().flat_map(lambda n: numbers.shard(2, n)).batch(6),
    "interleave": jr.range(9).interleave(lambda n: numbers.shard(9, n), 2).batch(6),
    "mix": jr.mix([as_stream(numbers.take(9)), numbers.skip(9)], stop="all").batch(6),
    "groups": stream.group_by_window(lambda x: x % 2, lambda _, w: w, 3).batch(6),
    "map of batches": numbers.batch(6).map(np.copy).prefetch(1),
    "rebatch": stream.batch(10).rebatch(6),
    "pieces": numbers.batch(17).rebatch(num_replicas=3),
    "joined batches": jr.concatenate(
        [as_stream(numbers.take(9)).batch(6), numbers.skip(9).batch(6)]
    ),
    "pack": numbers.map(lambda x: [x]).pack(2, window=3).map(lambda row: row.values).batch(6),
    "padded": stream.map(lambda x: [x] + [0] * (x % 3)).padded_batch(6),
    "buckets": numbers.map(lambda x: [x] + [0] * (x % 3)).bucket_by_length(len, [1, 3], 6),
}


def records(steps):
    return sorted(x for step in steps for x in np.ravel(step).tolist() if x)


@pytest.mark.parametrize("lanes", [2, 5])
@pytest.mark.parametrize("name", PLANS)
def test_lanes_use_every_record_once_whatever_the_mesh(name, lanes):
    loader = PLANS[name].distribute(policy="source", lanes=lanes)
    passes = [real_rows(loader) for _ in range(2)]
    assert list(map(records, passes)) == [list(range(1, 48))] * 2
    other = PLANS[name].distribute(mesh_of((3,)), lanes=lanes, microbatches=2, prefetch=0)
    assert real_rows(other) == passes[0]
    for step in range(len(passes[0]) + 1):
        adopting = PLANS[name].distribute(mesh_of((2,)))
        assert (
            real_rows(restored(adopting, state_after(PLANS[name].distribute(lanes=lanes), step)))
            == passes[0][step:]
        )
    assert real_rows(adopting) == passes[1]


@pytest.mark.parametrize("after", [lambda ds: ds, lambda ds: ds.map(np.copy)])
def test_take_and_skip_after_the_batch_count_global_steps(after):
    everything = real_rows(after(stream.batch(6)).distribute(lanes=3))
    assert real_rows(after(stream.batch(6).skip(2).take(3)).distribute(lanes=3)) == everything[2:5]


def test_lanes_draw_different_random_numbers():
    draws = records(
        real_rows(stream.random_map(lambda _, rng: rng.random()).batch(6).distribute(lanes=3))
    )
    assert len(set(draws)) == 47


def test_a_finished_run_with_lanes_can_be_extended():
    def loader(count):
        return stream.repeat(count).batch(6).distribute(lanes=4)

    first = real_rows(batches := iter(loader(1)))
    assert records(first + real_rows(restored(loader(3), batches.get_state()))) == sorted(
        listed(numbers) * 3
    )


@pytest.mark.parametrize(
    ("dataset", "chosen", "why"),
    [
        (numbers.shuffle().repeat().batch(4).map(abs, batched=True).take(9), "rows", "row-wise"),
        (jr.zip(numbers.batch(4), numbers.batch(4)).rebatch(2), "rows", "row-wise"),
        (stream.cache().batch(4), "rows", "row-wise"),
        (numbers.batch(4).map(abs), "source", "map(fn=abs) works on whole batches"),
        (as_stream(numbers.take(9)).batch(4), "source", "makes a stream"),
        (stream.take(9).batch(4), "whole", "take(n=9) counts"),
        (stream.batch(4).enumerate().map(max), "whole", "enumerate() counts"),
        (stream.scan(0, divmod).batch(4), "whole", "scan("),
        (numbers.batch(4, collate=np.array), "whole", "another shape"),
        (numbers.map(np.arange).padded_batch(4).map(abs), "whole", "padded lengths that vary"),
    ],
)
def test_explain_says_which_policy_applies_and_why(dataset, chosen, why):
    line = dataset.distribute().explain().splitlines()[-1]
    assert line.startswith(f'  policy "{chosen}"') and why in line


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: stream.batch(4).distribute(policy="rows"), "makes a stream"),
        (lambda: stream.take(9).batch(4).distribute(policy="source"), "counts the elements"),
        (lambda: stream.batch(4).distribute(lanes=5), "too few for 5 lanes"),
        (lambda: stream.batch(4).distribute(lanes=2, specs={"": P()}), "replicated"),
        (lambda: stream.batch(4).distribute(lanes=2, policy="whole"), "lanes=2 needs"),
        (lambda: stream.batch(4).rebatch([2, 4]).distribute(lanes=2), "fixed number of rows"),
    ],
)
def test_a_policy_that_is_not_right_for_the_plan_raises(build, message):
    with pytest.raises(ValueError, match=f"distribute:.*{message}"):
        build()


@pytest.fixture
def five_files(tmp_path):
    for number in range(5):
        (tmp_path / f"{number}.txt").write_text("".join(f"{number}{i}\n" for i in range(10)))
    return str(tmp_path / "*.txt")


@pytest.mark.parametrize("policy", ["file", "auto"])
def test_a_shard_passes_through_batches_down_to_the_file_list(five_files, policy):
    opened = []
    lines = jr.list_files(five_files).flat_map(
        lambda path: opened.append(path) or jr.read_text(path)
    )
    shard = lines.batch(5).rebatch(num_replicas=5).auto_shard(5, 3, policy)
    assert listed(shard) == [[f"3{i}"] for i in range(10)]
    assert opened == [five_files.replace("*", "3")]


def test_sharding_by_data_deals_the_final_elements():
    shard = jr.range(10).batch(4).rebatch(num_replicas=4).auto_shard(2, 1, "data")
    assert listed(shard) == [[1], [3], [5], [7], [9], []]


@pytest.mark.parametrize("count", [1, 3, 7])
def test_shards_are_disjoint_and_complete(five_files, count):
    sources = [
        jr.read_text(five_files),
        jr.list_files(five_files).shuffle().interleave(jr.read_text, 2),
    ]
    stages = [
        lambda ds: ds,
        lambda ds: ds.shuffle(buffer_size=9).skip(7),
        lambda ds: ds.cache().repeat(2),
    ]
    for source, stage in itertools.product(sources, stages):
        dataset = stage(source)
        shards = [listed(dataset.auto_shard(count, index).repeat(2)) for index in range(count)]
        assert sorted(itertools.chain(*shards)) == sorted(dataset.repeat(2))
        assert listed(dataset.auto_shard(count, 0, "off")) == listed(dataset)


def test_sharding_by_file_raises_where_it_cannot(five_files):
    for dataset in (jr.range(9), jr.read_text(five_files).take(3)):
        with pytest.raises(ValueError, match=r'auto_shard:.*policy="data"'):
            dataset.auto_shard(2, 0, "file")
    with pytest.raises(ValueError, match=r"6 or more files"):
        jr.read_text(five_files).auto_shard(6, 0, "file")


def test_a_lane_outlasts_the_repetitions_in_which_it_is_dealt_nothing():
    loader = as_stream(jr.range(2)).repeat().batch(128).distribute(lanes=128)
    with iter(loader) as batches:
        assert next(batches).mask.all()
