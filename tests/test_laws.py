"""The laws, over a table of every stage and over generated pipelines."""

import functools

import laws
import numpy as np
import pytest
from helpers import as_stream, listed
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import jaxrebatch as jr

TOKENS = [[7 * i + j + 1 for j in range(i * 5 % 7)] for i in range(1, 14)]


def pair_up(carry, x):
    return carry + x, (carry, x)


def tokens(x):
    return TOKENS[x % len(TOKENS)]


SOURCES = {
    "range": lambda lib: lib.range(3, 30, 4),
    "empty": lambda lib: lib.range(0),
    "from_arrays": lambda lib: lib.from_arrays({"x": list(range(13)), "y": (TOKENS, None)}),
    "from_elements": lambda lib: lib.from_elements([{"a": i, "b": [i, i]} for i in range(9)]),
    "from_source": lambda lib: lib.from_source([(i, i / 2) for i in range(9)]),
    "from_source_workers": lambda lib: lib.from_source(range(9), workers=2),
    "from_generator": lambda lib: lib.from_generator(lambda: ((i, [i]) for i in range(9))),
}

# Each takes the library and a dataset of the numbers below 13.
STAGES = {
    "map": lambda lib, ds: ds.map(lambda x: {"x": x, "y": (x * 2, None)}),
    "map_workers": lambda lib, ds: ds.map(lambda x: x + 1, workers=3).batch(4),
    "map_auto": lambda lib, ds: ds.map(lambda x: x + 1, workers="auto"),
    "map_batched": lambda lib, ds: ds.map(lambda x: x * 2, batched=True),
    "map_batched_on_batches": lambda lib, ds: ds.batch(4).map(lambda x: x * 2, batched=True),
    "map_vectorize": lambda lib, ds: ds.map(
        np.negative if lib is not jr else _negative, vectorize=True
    ),
    "random_map": lambda lib, ds: ds.random_map(lambda x, rng: x + int(rng.random())),
    "filter": lambda lib, ds: ds.filter(lambda x: x % 3),
    "filter_nothing_left": lambda lib, ds: ds.filter(lambda x: x < 0),
    "filter_batched": lambda lib, ds: ds.filter(lambda x: x % 3 > 0, batched=True),
    "filter_rows": lambda lib, ds: ds.batch(2).filter(lambda x: x % 5 > 1, batched=True),
    "shuffle": lambda lib, ds: ds.cache().shuffle(seed=3),
    "shuffle_once": lambda lib, ds: ds.cache().shuffle(seed=3, reshuffle=False),
    "shuffle_windows": lambda lib, ds: ds.shuffle(seed=1, buffer_size=5),
    "shuffle_batches": lambda lib, ds: ds.batch(3).shuffle(buffer_size=3).take(4),
    "shuffle_take": lambda lib, ds: ds.shuffle(buffer_size=5).take(7),
    "shuffle_skip": lambda lib, ds: ds.cache().shuffle().skip(4),
    "shuffle_repeat_shard": lambda lib, ds: ds.shuffle(buffer_size=20).repeat(2).shard(3, 1),
    "repeat": lambda lib, ds: ds.repeat(2).batch(5),
    "repeat_endless": lambda lib, ds: ds.repeat().take(30),
    "take": lambda lib, ds: ds.take(5),
    "take_too_many": lambda lib, ds: ds.take(50),
    "skip": lambda lib, ds: ds.skip(5),
    "skip_nothing": lambda lib, ds: ds.skip(0).repeat(1).shard(1, 0),
    "shard": lambda lib, ds: ds.shard(4, 1),
    "enumerate": lambda lib, ds: ds.skip(2).enumerate(),
    "zip": lambda lib, ds: lib.zip(ds, ds.skip(3), lib.range(100)),
    "zip_batches": lambda lib, ds: lib.zip(ds.batch(4), ds.map(tokens).batch(4, ragged=True)),
    "concatenate": lambda lib, ds: lib.concatenate([ds.take(3), lib.range(0), lib.range(5), ds]),
    "batch": lambda lib, ds: ds.batch(4),
    "batch_drop": lambda lib, ds: ds.batch(4, drop_remainder=True),
    "batch_twice": lambda lib, ds: ds.batch(2, drop_remainder=True).batch(4),
    "batch_ragged": lambda lib, ds: ds.map(lambda x: {"t": tokens(x)}).batch(4, ragged=["t"]),
    "batch_collate": lambda lib, ds: ds.batch(4, collate=lambda rows: {"r": list(rows)[::-1]}),
    "unbatch": lambda lib, ds: ds.batch(4).unbatch(),
    "unbatch_after_map": lambda lib, ds: ds.batch(4).map(lambda x: x[1:]).unbatch(),
    "rebatch": lambda lib, ds: ds.batch(4).rebatch(3),
    "rebatch_drop": lambda lib, ds: ds.batch(4, drop_remainder=True).rebatch(5, True),
    "rebatch_cycle": lambda lib, ds: ds.batch(4).rebatch([2, 0, 1]),
    "rebatch_ends_short": lambda lib, ds: ds.batch(4).rebatch([0, 2, 0]),
    "rebatch_replicas": lambda lib, ds: ds.batch(5).rebatch(num_replicas=3),
    "rebatch_fused": lambda lib, ds: ds.batch(4, True).prefetch(1).rebatch(num_replicas=2),
    "rebatch_ragged": lambda lib, ds: ds.map(tokens).batch(5, ragged=True).rebatch(num_replicas=4),
    "prefetch": lambda lib, ds: ds.prefetch(3).batch(2).prefetch(1),
    "apply": lambda lib, ds: ds.apply(lambda d: d.skip(1).batch(3)),
    "cache": lambda lib, ds: ds.shuffle(buffer_size=4).map(lambda x: (x, tokens(x))).cache(),
    "scan": lambda lib, ds: ds.scan(100, pair_up),
    "flat_map": lambda lib, ds: ds.flat_map(lambda x: lib.range(x % 4)),
    "flat_map_shuffles": lambda lib, ds: ds.take(3).flat_map(lambda x: lib.range(x, 5).shuffle()),
    "interleave": lambda lib, ds: ds.interleave(lambda x: lib.range(x, x + x % 5), 3, 2),
    "interleave_workers": lambda lib, ds: ds.interleave(lambda x: lib.range(x % 4), 3, workers=2),
    "window": lambda lib, ds: ds.window(3, 2, 2).flat_map(lambda w: w.batch(3)),
    "window_gaps": lambda lib, ds: ds.window(2, 5, drop_remainder=True).flat_map(lambda w: w),
    "group_by_window": lambda lib, ds: ds.group_by_window(
        lambda x: x % 3, lambda _, w: w.batch(2), 3
    ),
    "padded_batch": lambda lib, ds: ds.map(tokens).padded_batch(4),
    "padded_batch_fixed": lambda lib, ds: ds.map(tokens).padded_batch(4, 8),
    "padded_batch_choice": lambda lib, ds: ds.map(tokens).padded_batch(2, [3, 5, 8]),
    "bucket_by_length": lambda lib, ds: ds.map(tokens).bucket_by_length(len, [2, 4, 6], [3, 2, 4]),
    "pack": lambda lib, ds: ds.map(tokens).pack(8, window=5),
    "pack_split": lambda lib, ds: ds.map(tokens).pack(4, window=6, overlong="split"),
    "pack_truncate": lambda lib, ds: ds.map(tokens).pack(4, overlong="truncate"),
    "pack_concat": lambda lib, ds: ds.map(tokens).pack(4, strategy="concat"),
}


def _negative(x):
    return -x


@pytest.mark.parametrize("law", laws.ALL)
@pytest.mark.parametrize("name", SOURCES)
def test_source(name, law):
    law(SOURCES[name])


@pytest.mark.parametrize("law", laws.ALL)
@pytest.mark.parametrize("prepare", [lambda ds: ds, as_stream], ids=["indexed", "stream"])
@pytest.mark.parametrize("name", STAGES)
def test_stage(name, prepare, law):
    law(lambda lib: STAGES[name](lib, prepare(lib.range(13))))


@pytest.mark.parametrize("law", laws.ALL[1:])
@pytest.mark.parametrize("stop", ["first", "all"])
@pytest.mark.parametrize("prepare", [lambda ds: ds, as_stream], ids=["indexed", "stream"])
def test_mix(prepare, stop, law):
    parts = [jr.range(9).shuffle(), prepare(jr.range(100, 105)), jr.range(200, 212)]
    law(lambda _: jr.mix(parts, [3, 1, 2], seed=5, stop=stop))


@pytest.mark.parametrize("law", laws.ALL[1:])
@pytest.mark.parametrize("batched", [False, True])
def test_skip_errors(batched, law):
    def check(x):
        assert np.all(x % 5)
        return x

    law(lambda _: jr.range(13).map(check, batched=batched, skip_errors=3))


@pytest.mark.parametrize("law", laws.ALL[1:-2])
def test_random_draws(law):
    noisy = jr.range(13).random_map(lambda x, rng: x + rng.integers(1000))
    law(lambda _: jr.zip(noisy, as_stream(noisy).flat_map(lambda _: noisy.take(2))).repeat(2))


small = st.integers(1, 5)


def step(make, *arguments):
    return st.tuples(*arguments).map(lambda values: functools.partial(make, *values))


def batches(size, drop, between, regroup, lib, ds):
    ds = ds.batch(size, drop)
    for apply in (*between, regroup):
        ds = apply(lib, ds)
    return ds.unbatch()


# Steps that work on numbers and on batches of numbers.
any_steps = st.one_of(
    step(lambda n, lib, ds: ds.take(n * 3), small),
    step(lambda n, lib, ds: ds.skip(n - 1), small),
    step(lambda n, i, lib, ds: ds.shard(n, i % n), st.integers(1, 3), small),
    step(lambda n, lib, ds: ds.repeat(n), st.integers(0, 2)),
    step(lambda n, s, lib, ds: ds.shuffle(seed=s, buffer_size=n + 1), small, small),
    step(lambda n, lib, ds: ds.prefetch(n), small),
    step(lambda n, lib, ds: ds.map(lambda x: x + n, batched=True), small),
    step(lambda n, lib, ds: ds.map(lambda x: x, workers=n % 3), small),
    step(lambda n, lib, ds: ds.filter(lambda x: np.sum(x) % (n + 1)), small),
    step(lambda lib, ds: lib.concatenate([ds.take(2), ds])),
    step(lambda lib, ds: ds.cache()),
)
regroupings = st.one_of(
    step(lambda lib, ds: ds),
    step(lambda n, lib, ds: ds.rebatch(num_replicas=n), small),
    step(
        lambda sizes, drop, lib, ds: ds.rebatch(sizes, drop),
        st.lists(st.integers(0, 4), min_size=1, max_size=3).filter(any),
        st.booleans(),
    ),
)
number_steps = st.one_of(
    any_steps,
    step(batches, small, st.booleans(), st.lists(any_steps, max_size=2), regroupings),
    step(lambda s, lib, ds: ds.cache().shuffle(seed=s), small),
    step(lambda lib, ds: lib.zip(ds, ds.skip(1)).map(sum)),
    step(lambda lib, ds: ds.enumerate().map(sum)),
    step(lambda lib, ds: ds.scan(0, lambda carry, x: (x, carry + x))),
    step(
        lambda c, b, lib, ds: ds.take(8).interleave(lambda x: lib.range(x, x + x % 4), c, b),
        small,
        small,
    ),
    step(lambda n, s, lib, ds: ds.take(8).window(n, s).flat_map(lambda w: w), small, small),
    step(
        lambda k, n, lib, ds: ds.group_by_window(lambda x: x % k, lambda _, w: w, n), small, small
    ),
)
endings = st.one_of(
    step(lambda lib, ds: ds),
    step(
        lambda n, drop, regroup, lib, ds: regroup(lib, ds.batch(n, drop)),
        small,
        st.booleans(),
        regroupings,
    ),
)


@settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.integers(0, 20), st.lists(number_steps, min_size=1, max_size=4), endings)
def test_generated_pipeline(size, steps, ending):
    def build(lib):
        return functools.reduce(lambda ds, apply: apply(lib, ds), [*steps, ending], lib.range(size))

    assume(len(listed(build(jr))) <= 40)
    for law in laws.ALL:
        law(build)
