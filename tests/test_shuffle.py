import jax
import numpy as np
import pytest
import scipy.stats
from helpers import as_stream, listed

import jaxrebatch as jr
from jaxrebatch.stages.randomness import derive, permute


def order(dataset):
    return np.concatenate([np.zeros(0, int), *dataset.batch(1 << 16)])


def orders(size, index, count=4000):
    """Where `index` goes under each of many seeds."""
    return permute(np.full(count, index), size, derive(np.arange(count)))


def test_orders_are_stored_format():
    """Checkpoints hold only positions. If these change, restored runs lose and repeat data."""
    noisy = jr.range(2).random_map(lambda _, rng: rng.bit_generator.random_raw() % 1000, seed=2)
    keys = jr.range(2).random_map(lambda _, key: jax.random.key_data(key)[0] % 1000, vectorize=True)
    found = {
        "small": listed(jr.range(8).shuffle(seed=0).repeat(2)),
        "large": listed(jr.range(1000).shuffle(seed=1).repeat(2).skip(998).take(4)),
        "huge": listed(jr.range(10**10).shuffle(seed=2).take(3)),
        "windows": listed(jr.range(10).shuffle(seed=3, buffer_size=4)),
        "selection": listed(jr.range(9).shuffle(seed=4).take(4).repeat(2)),
        "mix": listed(jr.mix([jr.range(9), jr.range(10, 19), jr.range(20, 29)], [3, 2, 1]).take(9)),
        "generators": listed(noisy.repeat(2)),
        "keys": listed(keys.repeat(2)),
    }
    assert found == {
        "small": [6, 0, 3, 4, 7, 1, 2, 5, 6, 5, 1, 2, 7, 3, 4, 0],
        "large": [392, 55, 438, 526],
        "huge": [420539723, 9498979525, 3858351042],
        "windows": [0, 2, 1, 3, 5, 6, 4, 7, 8, 9],
        "selection": [0, 5, 8, 3, 5, 3, 8, 0],
        "mix": [10, 0, 20, 1, 11, 2, 21, 3, 4],
        "generators": [113, 769, 484, 216],
        "keys": [536, 973, 746, 923],
    }


@pytest.mark.parametrize("size", [0, 1, *(2**k + d for k in range(2, 21) for d in (-1, 0, 1)), 2])
def test_a_shuffle_is_a_permutation(size):
    assert np.array_equal(np.sort(order(jr.range(size).shuffle(seed=size))), np.arange(size))


@pytest.mark.parametrize("size", [2, 5, 256, 257, 1000, 65537, 10**10])
def test_positions_are_uniform_over_seeds(size):
    cells = min(size, 16)
    expected = np.diff(-(-np.arange(cells + 1) * size // cells)) / size * 4000
    for index in (0, 1, size - 1):
        counts = np.bincount(orders(size, index) * cells // size, minlength=cells)
        assert scipy.stats.chisquare(counts, expected).pvalue > 1e-4


@pytest.mark.parametrize("size", [64, 512, 4096, 65536])
def test_neighbours_land_independently(size):
    for other in (1, size // 2):
        gaps = (orders(size, 0, 50_000) - orders(size, other, 50_000)) % size
        expected = np.bincount(np.arange(1, size) % 32) / (size - 1) * len(gaps)
        assert scipy.stats.chisquare(np.bincount(gaps % 32), expected).pvalue > 1e-4


@pytest.mark.parametrize("size", [4096, 65537])
def test_low_bits_of_a_position_say_nothing_of_the_record(size):
    cells = np.arange(size) % 4 * 4 + order(jr.range(size).shuffle()) % 4
    assert scipy.stats.chisquare(np.bincount(cells)).pvalue > 1e-4


def test_seeds_and_epochs_do_not_trade_places():
    second_epoch = order(jr.range(99).shuffle(seed=0).repeat(2))[99:]
    assert not np.array_equal(second_epoch, order(jr.range(99).shuffle(seed=1)))


def test_every_repetition_has_a_new_order_whatever_the_counts():
    shuffled = jr.range(20).shuffle()
    nested = order(shuffled.repeat(2).repeat(3)).reshape(6, 20)
    assert len(np.unique(nested, axis=0)) == 6
    assert np.array_equal(order(shuffled.repeat(3).repeat(3)).reshape(9, 20)[3], nested[2])
    assert (
        len(
            np.unique(order(jr.range(20).shuffle(reshuffle=False).repeat(3)).reshape(3, 20), axis=0)
        )
        == 1
    )


@pytest.mark.parametrize("source", [jr.range(10), as_stream(jr.range(10))])
def test_a_window_shuffle_gives_each_record_once(source):
    shuffled = listed(source.shuffle(buffer_size=4))
    assert [sorted(shuffled[i : i + 4]) for i in (0, 4, 8)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert shuffled != list(range(10))


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_jax_keys_are_seeds(make_key):
    first, again, second = (listed(jr.range(50).shuffle(seed=make_key(n))) for n in (0, 0, 1))
    assert first == again != second


@pytest.mark.parametrize(
    "shuffled",
    [
        jr.range(50).shuffle(),
        jr.range(50).shuffle().map(int),
        as_stream(jr.range(50).shuffle()),
        as_stream(jr.range(50)).shuffle(buffer_size=30),
        jr.range(5).shuffle().flat_map(lambda i: jr.range(10 * i, 10 * i + 10)),
        jr.range(5).flat_map(lambda i: jr.range(10 * i, 10 * i + 10).shuffle()),
        jr.range(50).shuffle().batch(5).unbatch(),
    ],
)
def test_a_split_of_shuffled_data_cannot_leak(shuffled):
    train, held_out = order(shuffled.skip(15).repeat(3)), order(shuffled.take(15).repeat(3))
    assert sorted([*set(train), *set(held_out)]) == list(range(50))
    assert len(np.unique(train.reshape(3, 35), axis=0)) == 3


def test_taking_batches_gives_other_records_each_epoch():
    assert len(np.unique(list(jr.range(99).shuffle().batch(5).take(1).repeat(4)))) > 5


def test_random_draws_differ_by_epoch_position_stage_and_outer_element():
    noisy = jr.range(6).random_map(lambda _, rng: rng.random())
    datasets = [
        noisy.shuffle().take(4).repeat(3),
        jr.zip(noisy, noisy).map(np.array).unbatch(),
        jr.range(3).flat_map(lambda _: noisy),
        jr.range(6)
        .batch(3)
        .random_map(lambda _, key: jax.random.uniform(key), vectorize=True)
        .unbatch()
        .repeat(2),
        jr.range(6).random_map(lambda _, rng: rng.spawn(1)[0].random()),
    ]
    for dataset in datasets:
        draws = listed(dataset)
        assert len(set(draws)) == len(draws)
        assert listed(dataset) == draws


def test_a_stage_that_does_nothing_leaves_the_randomness_alone():
    def build(between):
        return listed(
            between(between(jr.range(9)).shuffle()).random_map(lambda x, rng: x + rng.random())
        )

    assert build(lambda ds: ds) == build(lambda ds: ds.map(lambda x: x).prefetch(1).skip(0))


@pytest.mark.parametrize("inner", [jr.range(4), jr.range(4).shuffle()], ids=["plain", "shuffled"])
def test_a_selection_from_a_cache_of_inner_datasets_keeps_its_order(inner):
    chosen = jr.range(5).flat_map(lambda _: inner).cache().batch(2).unbatch().take(12)
    assert listed(chosen.repeat(3)) == 3 * listed(chosen)


@pytest.mark.parametrize(
    "combine",
    [
        lambda ds: ds.batch(2).map(lambda x: x[0]),
        lambda ds: ds.enumerate().map(lambda x: x[1] + 9 * x[0]),
        lambda ds: jr.zip(ds, jr.range(4)).map(lambda x: x[0] + 9 * x[1]),
        lambda ds: ds.scan(0, lambda count, x: (count + 1, x + 9 * count)),
        lambda ds: ds.window(1, 4).flat_map(lambda window: window),
        lambda ds: ds.batch(3, drop_remainder=True).unbatch(),
    ],
    ids=["batch", "enumerate", "zip", "scan", "window", "drop_remainder"],
)
def test_repeat_goes_on_after_a_repetition_that_the_order_left_empty(combine):
    combined = combine(jr.range(4).shuffle())
    expected = [x for x in listed(combined.repeat(40)) if x == 0]
    assert 0 < len(expected) < 40
    assert listed(combined.filter(lambda x: x == 0).repeat(40)) == expected


def test_repeating_shuffled_elements_that_are_all_dropped_ends():
    nothing = jr.range(4).shuffle().map(int).filter(lambda x: x < 0)
    assert listed(nothing.repeat(10**15)) == listed(nothing.batch(2).repeat()) == []
