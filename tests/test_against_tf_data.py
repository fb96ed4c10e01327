"""Random deterministic pipelines give the same elements here as in tf.data."""

import random
import warnings

import numpy as np
import pytest
from helpers import listed

import jaxrebatch as jr

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def tf():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("tensorflow")


class Ours:
    range, zip = staticmethod(jr.range), staticmethod(lambda a, b: jr.zip(a, b).map(sum))
    concatenate = staticmethod(lambda a, b: jr.concatenate([a, b]))
    split = staticmethod(lambda ds, n: ds.rebatch(num_replicas=n))
    numbered = staticmethod(lambda ds: ds.enumerate().map(sum))
    padded = staticmethod(lambda ds, n: ds.map(lambda x: np.arange(x % 4)).padded_batch(n))


def theirs(tf):
    from tensorflow.python.data.experimental.ops.distribute import _LegacyRebatchDataset

    class Theirs:
        range, concatenate = tf.data.Dataset.range, tf.data.Dataset.concatenate
        zip = staticmethod(lambda a, b: tf.data.Dataset.zip(a, b).map(tf.add))
        split = _LegacyRebatchDataset
        numbered = staticmethod(lambda ds: ds.enumerate().map(tf.add))
        padded = staticmethod(lambda ds, n: ds.map(lambda x: tf.range(x % 4)).padded_batch(n))

    return Theirs


def build(lib, seed):
    rng = random.Random(seed)

    def grow(ds):
        a, b, c, flag = rng.randint(1, 5), rng.randint(1, 4), rng.randint(1, 3), rng.random() < 0.5
        zero = np.int64(0)
        steps = [
            lambda: ds.map(lambda x: x * a + b),
            lambda: ds.filter(lambda x: x % (a + 1) > 0),
            lambda: ds.take(4 * a),
            lambda: ds.skip(a - 1),
            lambda: ds.shard(c, a % c),
            lambda: ds.repeat(c),
            lambda: ds.cache().prefetch(a),
            lambda: lib.numbered(ds),
            lambda: lib.zip(ds, lib.range(a, 6 * b)),
            lambda: lib.concatenate(ds, lib.range(a)),
            lambda: ds.scan(zero, lambda carry, x: (carry + x, carry)),
            lambda: ds.batch(a, flag).unbatch(),
            lambda: ds.flat_map(lambda x: lib.range(x % (c + 1))),
            lambda: ds.interleave(lambda x: lib.range(x, x + x % 5), b, c),
            lambda: ds.window(a, b, c, flag).flat_map(lambda w: w),
            lambda: ds.group_by_window(lambda x: x % b, lambda key, w: w.take(3), a),
        ]
        return rng.choice(steps)()

    ds = lib.range(rng.randint(0, 25))
    for _ in range(rng.randint(1, 4)):
        ds = grow(ds)
    size, pieces, flag = rng.randint(1, 7), rng.randint(1, 5), rng.random() < 0.3
    cycle = [rng.randint(1, 4), rng.randint(0, 3), rng.randint(0, 3)]
    endings = [
        lambda: ds,
        lambda: lib.padded(ds, size),
        lambda: lib.split(ds.batch(size, flag), pieces),
        lambda: lib.split(ds.batch(2, True).batch(size), pieces),
        lambda: ds.batch(size).rebatch(pieces, flag),
        lambda: ds.batch(size).rebatch(cycle, flag),
    ]
    return rng.choice(endings)()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", range(0, 300, 50))
def test_the_same_elements_in_the_same_order(tf, first):
    for seed in range(first, first + 50):
        ours, expected = build(Ours, seed), build(theirs(tf), seed)
        assert listed(ours) == listed(expected.as_numpy_iterator()), f"seed {seed}: {ours}"
        if expected.cardinality() >= 0 and ours.plan.length is not None:
            assert len(ours) == len(listed(ours))
