"""Errors that the plan shows come when it is built, and name the stage and the remedy."""

import numpy as np
import pytest
from helpers import as_stream, listed, mesh_of
from jax.sharding import PartitionSpec as P

import jaxrebatch as jr

numbers = jr.range(8)
batches = numbers.batch(4)
table = jr.from_arrays({"x": np.ones((8, 2)), "y": np.arange(8)})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: numbers.batch(0), "batch: size is 0. Give 1 or more"),
        (lambda: numbers.batch(2.0), "batch: size is 2.0. Give an integer"),
        (lambda: table.batch(2, ragged=["z"]), r"batch: ragged= names \"z\".*\['x', 'y'\]"),
        (lambda: table.batch(2, ragged=["y"]), 'batch: cannot make leaf "y" ragged'),
        (lambda: table.batch(2, ragged=True, collate=list), "batch: collate="),
        (lambda: batches.rebatch(num_replicas=0), "rebatch: num_replicas is 0"),
        (lambda: batches.rebatch(0), "rebatch: batch_size is 0"),
        (lambda: batches.rebatch([0, 0]), "rebatch:.*one size above 0"),
        (lambda: batches.rebatch([2, -1]), "rebatch: batch_size is -1"),
        (lambda: batches.rebatch(), "rebatch: give either"),
        (lambda: batches.rebatch(2, num_replicas=2), "rebatch: give either"),
        (lambda: table.rebatch(num_replicas=2), 'rebatch: leaf "y" is a scalar.*Add batch'),
        (lambda: table.rebatch(2), 'rebatch: leaf "y" is a scalar.*Add batch'),
        (lambda: table.unbatch(), 'unbatch: leaf "y" is a scalar'),
        (lambda: jr.zip(batches, numbers.batch(2)).rebatch(3), 'leaf "0" has 4, leaf "1" has 2'),
        (lambda: numbers.take(-1), "take: n is -1"),
        (lambda: numbers.repeat(-1), "repeat: count is -1"),
        (lambda: numbers.repeat(2**62), "repeat:.*limit of 2"),
        (lambda: numbers.shard(2, 2), "shard: index is 2. Give one from 0 to 1"),
        (lambda: numbers.shuffle(seed=None), "shuffle: seed is None"),
        (lambda: numbers.shuffle(buffer_size=0), "shuffle: buffer_size is 0"),
        (lambda: as_stream(numbers).shuffle(), "filter makes it a stream. Pass buffer_size="),
        (lambda: numbers.repeat().shuffle(), "endless. Pass buffer_size="),
        (lambda: as_stream(numbers).repeat().cache(), "cache: the input is endless"),
        (lambda: as_stream(numbers.repeat()).cache(), "cache: the input is endless"),
        (lambda: numbers.repeat().reduce(0, max), "reduce: the dataset is endless"),
        (lambda: numbers.map(3), "map: fn is a int"),
        (lambda: numbers.map(int, workers=-1), "map: workers is -1"),
        (lambda: numbers.map(int, workers="all"), "map: workers is 'all'"),
        (lambda: numbers.map(int, executor="ray"), "map: executor is 'ray'"),
        (lambda: numbers.map(int, spec=(2, 3)), "map: spec= has 2"),
        (lambda: numbers.map(int, batched=True, vectorize=True), "map:.*Choose one"),
        (lambda: batches.map(int, batched=True, skip_errors=1), "map:.*before batch"),
        (lambda: numbers.apply(len), "apply: the function returned a int"),
        (lambda: numbers.interleave(jr.range, 0), "interleave: cycle_length is 0"),
        (lambda: numbers.window(0), "window: size is 0"),
        (lambda: numbers.with_options({}), "with_options: got a dict"),
        (lambda: jr.Options(threads=0), "Options: threads is 0"),
        (lambda: jr.range(0, 5, 0), "range:.*step other than 0"),
        (
            lambda: jr.from_arrays({"a": [1, 2], "b": [1]}),
            'from_arrays:.*"a" has 2, leaf "b" has 1',
        ),
        (lambda: jr.from_arrays({"a": 1}), 'from_arrays: leaf "a" is a scalar'),
        (lambda: jr.from_arrays({}), "from_arrays:.*at least one array"),
        (lambda: jr.from_arrays({"a": [[1]]}, ragged=["b"]), 'from_arrays: ragged= names "b"'),
        (lambda: jr.from_arrays(np.ma.masked_equal([1, 2], 1)), "from_arrays:.*mask would be lost"),
        (lambda: jr.from_elements({"a": [1]}), "from_elements: got a dict.*from_arrays"),
        (lambda: jr.from_elements(iter([1])), "from_elements:.*from_generator"),
        (lambda: jr.from_source(iter([1])), "from_source:.*lacks __len__"),
        (lambda: jr.from_generator(x for x in [1]), "from_generator: got a generator.*lambda"),
        (lambda: jr.zip(numbers, [1]), "zip: got"),
        (lambda: jr.concatenate([]), "concatenate:.*one or more"),
        (lambda: jr.concatenate([numbers, table]), "concatenate: the inputs differ in structure"),
        (lambda: jr.mix([numbers, table]), "mix: the inputs differ in structure"),
        (lambda: jr.mix([numbers] * 2, [1, -1]), "mix: the weights"),
        (lambda: jr.mix([numbers] * 2, [0, 0]), "mix: the weights"),
        (lambda: jr.mix([numbers] * 2, [1, np.nan]), "mix: the weights"),
        (lambda: jr.mix([numbers] * 2, [1]), "mix: the weights"),
        (lambda: jr.mix([numbers], stop="last"), "mix: stop is 'last'"),
        (lambda: table.distribute(), r"distribute:.*Add batch\(size\)"),
        (lambda: table.distribute(batch_size=2), 'distribute: leaf "y" is a scalar'),
        (lambda: batches.distribute(axis="model"), r"axis 'model'.*\['data'\]"),
        pytest.param(
            lambda: batches.distribute(mesh_of((4, 2), ("a", "b"))),
            "several axes.*axis='a'",
            marks=pytest.mark.eight_devices,
        ),
        (lambda: batches.distribute("data"), "distribute: mesh is a str"),
        (lambda: table.batch(4).distribute(specs={"z": P()}), 'distribute: specs= names "z"'),
        (lambda: table.batch(4).distribute(specs={"x": P("seq")}), "axis 'seq'"),
        (lambda: table.batch(4).distribute(specs={"x": "data"}), "PartitionSpec or to jr.HOST"),
        (lambda: table.batch(4).distribute(capacity={"x": 3}), 'capacity= names "x"'),
        (lambda: batches.distribute(microbatches=0), "distribute: microbatches is 0"),
        (lambda: batches.distribute(policy="file"), "distribute: policy is 'file'"),
    ],
)
def test_at_build_time(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (numbers.map(int).rebatch(num_replicas=2), "rebatch:.*scalar.*Add batch"),
        (numbers.map(int).rebatch(2), "rebatch:.*scalar.*Add batch"),
        (batches.map(lambda x: (x, x[1:])).rebatch(2), 'rebatch:.*"0" has 4, leaf "1" has 3'),
        (numbers.map(lambda x: {"a": [x]}).batch(2, ragged=["b"]), 'batch: ragged= names "b"'),
        (numbers.map(np.sum, batched=True), "one row for each row"),
        (numbers.filter(lambda x: x, batched=True), "filter:.*one bool for each row"),
        (numbers.flat_map(lambda x: [x]), "flat_map: the function returned a list.*from_elements"),
        (numbers.interleave(int, 2, workers=2), "interleave: the function returned a int"),
        (
            numbers.group_by_window(int, lambda *_: None, 2),
            "group_by_window: the function returned",
        ),
        (batches.group_by_window(lambda x: x, lambda _, w: w, 2), "group_by_window: key_fn"),
        (numbers.scan(0, max), "scan:.*pair"),
        (jr.mix([numbers.map(int), table.map(dict)]), "mix: the inputs differ in structure"),
    ],
)
def test_when_the_data_shows_it(dataset, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(dataset)


@pytest.mark.parametrize(
    "empty",
    [
        jr.range(0),
        jr.from_generator(list),
        numbers.filter(lambda _: False),
        numbers.shuffle().random_map(lambda x, _: x).filter(lambda _: False),
        numbers.batch(9, drop_remainder=True),
    ],
)
def test_repeating_an_empty_dataset_ends(empty):
    assert list(empty.repeat()) == list(empty.repeat(2).repeat().batch(2)) == []


def test_a_repetition_that_is_empty_by_chance_does_not_end_the_others():
    rare = jr.range(1).random_map(lambda _, rng: rng.random()).filter(lambda x: x < 0.3)
    assert len(listed(rare.repeat().take(50))) == 50


def test_an_iterator_that_cannot_start_again_is_refused():
    iterator = iter(range(3))
    with pytest.raises(ValueError, match=r"from_generator:.*Make a new iterator"):
        list(jr.from_generator(lambda: iterator).repeat(2))
