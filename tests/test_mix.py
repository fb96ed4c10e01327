import numpy as np
import pytest
from helpers import as_stream, listed

import jaxrebatch as jr


def picks(weights, count, seed=0):
    sources = [jr.from_arrays([number]).repeat() for number in range(len(weights))]
    return jr.mix(sources, weights, seed).batch(count)[0]


@pytest.mark.parametrize("weights", [[1, 1], [1, 1e-5], [5, 3, 2], [1] * 7, [8, 4, 2, 1, 0, 1e-3]])
def test_shares_hold_on_every_prefix(weights):
    drawn = picks(weights, 300_000)
    for number, share in enumerate(np.divide(weights, sum(weights))):
        due = np.arange(1, len(drawn) + 1) * share
        assert np.abs(np.cumsum(drawn == number) - due).max() < (1 if len(weights) == 2 else 1.5)


def test_the_seed_changes_the_pattern_and_no_shard_gets_one_source():
    assert picks([1, 1], 99, 0).tolist() != picks([1, 1], 99, 1).tolist()
    assert set(picks([1, 1], 99)[::2]) == {0, 1}


@pytest.mark.parametrize("stop", ["first", "all"])
@pytest.mark.parametrize("seed", range(5))
def test_streams_mix_as_indexed_inputs_do(stop, seed):
    rng = np.random.default_rng(seed)
    parts = [jr.range(100 * n, 100 * n + size) for n, size in enumerate(rng.integers(40, size=4))]
    weights = rng.random(4)
    indexed = jr.mix(parts, weights, seed, stop)
    mixed = listed(indexed)
    assert mixed == listed(jr.mix(map(as_stream, parts), weights, seed, stop))
    assert len(indexed.shuffle()) == len(mixed)
    taken = [[x for x in mixed if x // 100 == n] for n in range(4)]
    assert all(own == listed(part.take(len(own))) for own, part in zip(taken, parts, strict=True))
    used_up = [len(own) == len(part) for own, part in zip(taken, parts, strict=True)]
    assert all(used_up) if stop == "all" else any(used_up)


def test_a_weight_of_zero_is_never_drawn():
    assert listed(jr.mix([jr.range(3), jr.range(0), jr.range(9)], [1, 0, 0], stop="all")) == [
        0,
        1,
        2,
    ]
