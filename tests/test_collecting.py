"""Elements that are written straight into a batch give what stacking them does."""

import collections
import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import block_sizes, listed, plain

import jaxrebatch as jr
from jaxrebatch.elements.spec import check_specs, quick_check, spec_of

UNFUSED = jr.Options(map_and_batch_fusion=False)
Pair = collections.namedtuple("Pair", "x y")


class Foreign:
    """Another library's array."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        if self.array is None:
            raise TypeError("it is on another device")
        return self.array


# Each makes a leaf from a small number.
LEAVES = [
    int,
    float,
    bool,
    str,
    np.int32,
    lambda n: None,
    lambda n: 2**63 + 2048 * n,
    lambda n: [n, n + 1],
    lambda n: [n] * n,
    lambda n: [7] * (n + 1),
    lambda n: [n / 2] * (n + 1),
    lambda n: [n, 0.5],
    lambda n: [0.5, 2**53 + 1],
    lambda n: [True, n],
    lambda n: [n, True],
    lambda n: [n, 2**63],
    lambda n: [np.int32(n)] * 2,
    lambda n: [str(n)] * 2,
    lambda n: [[n, 1]] * (n + 1),
    lambda n: np.array(n),
    lambda n: np.full(2, n, np.int16),
    lambda n: np.full(n, n, np.int16),
    lambda n: np.full(2, n, jnp.bfloat16),
    lambda n: np.full(2, n, ">i4"),
    lambda n: np.full((n, 2), n / 2),
    lambda n: np.full((2, n), n / 2),
    lambda n: np.arange(n, n + 6.0).reshape(2, 3).T,
    lambda n: np.full(300, n, np.float32),
    lambda n: np.array([str(n), "a"]),
    lambda n: Foreign(np.full(2, n)),
    lambda n: Foreign(np.full(n, n / 2)),
    lambda n: Foreign(np.array(n)),
    lambda n: Foreign(None),
]
TREES = [lambda a, b: a, lambda a, b: {"y": b, "x": a}, lambda a, b: {"x": Pair(a, {"y": b})}]
MAKERS = [
    jr.from_elements,
    lambda items: jr.from_source(items).shuffle(),
    lambda items: jr.from_generator(lambda: iter(items)).shuffle(buffer_size=5),
    lambda items: jr.range(len(items)).map(items.__getitem__).repeat(2).skip(1),
    lambda items: jr.range(len(items)).scan(0, lambda carry, n: (carry, items[n])),
    lambda items: jr.range(14).map(items.__getitem__, skip_errors=2),
    lambda items: jr.from_generator(lambda: iter(items)).prefetch(64),
    lambda items: jr.concatenate([jr.from_source(items[:5]), jr.from_source(items[5:])]),
    lambda items: jr.zip({"x": jr.from_source(items), "n": jr.range(99)}),
]
BATCHES = [
    lambda ds: ds.batch(3),
    lambda ds: ds.batch(3, ragged=True),
    lambda ds: ds.batch(3, ragged=["x"]),
    lambda ds: ds.batch(3, ragged=False),
    lambda ds: ds.padded_batch(3),
    lambda ds: ds.pack(8, window=5).batch(2),
    lambda ds: ds.pack(4, strategy="concat"),
    lambda ds: ds.map(lambda rows: rows, batched=True).batch(3, ragged=True),
    lambda ds: ds.padded_batch(3, {"x": 4}),
    lambda ds: ds.padded_batch(3, 3, truncate=True),
]


def outcome(make):
    """The values and dtypes of the batches, and whether an error follows."""
    found = []
    try:
        for batch in make():
            leaves, structure = jax.tree.flatten(batch, lambda x: isinstance(x, jr.Ragged))
            found.append([structure, *((type(x), x.dtype.name, plain(x)) for x in leaves)])
    except TypeError, ValueError:
        return found, True
    return found, False


@pytest.mark.parametrize("seed", range(10))
def test_fused_batches_equal_stacked_ones(seed):
    rng, whole = random.Random(seed), 0
    for _ in range(150):
        usual, odd, other = rng.choices(LEAVES, k=3)
        tree, maker, batch = map(rng.choice, (TREES, MAKERS, BATCHES))
        odd_at = rng.randrange(30)
        items = [tree((odd if n == odd_at else usual)(n % 4), other(1)) for n in range(12)]
        with block_sizes(*rng.choices([1, 2, 5, 20], k=3)):
            fused = outcome(lambda: batch(maker(items)))  # noqa: B023
        assert fused == outcome(lambda: batch(maker(items)).with_options(UNFUSED)), items  # noqa: B023
        whole += not fused[1]
    assert whole > 30


@pytest.mark.parametrize("batched", [False, True])
def test_rows_of_unknown_rank_are_padded_to_the_longest_of_their_own_batch(batched):
    rows = jr.from_arrays([[1] * (n // 2 + 1) for n in range(40)])
    dataset = rows.map(lambda x: x, batched=batched, spec=jr.Spec(None, np.int64, ragged=True))
    with block_sizes(8):
        assert [batch.shape[1] for batch in dataset.padded_batch(2)] == list(range(1, 21))


@pytest.mark.parametrize("batched", [False, True])
def test_a_leaf_without_a_length_is_padded_to_the_longest_of_its_own_batch(batched):
    rows = jr.from_arrays({"a": [[1]] * 24, "b": [[1] * (n + 1) for n in range(24)]})
    dataset = rows.map(lambda x: x, batched=batched).padded_batch(4, {"a": 5})
    with block_sizes(4):
        assert [batch["b"].shape[1] for batch in dataset] == [4, 8, 12, 16, 20, 24]
        for halves in (dataset.rebatch(2), dataset.rebatch(num_replicas=2)):
            assert [batch["b"].shape[1] for batch in halves][:4] == [4, 4, 8, 8]


def test_an_empty_array_of_another_dtype_may_come_before_text():
    rows = jr.from_elements([np.array([]), np.array(["a", "b"])])
    assert listed(rows.padded_batch(2)) == [[["", ""], ["a", "b"]]]


def test_an_empty_list_between_rows_of_two_ranks_suits_both():
    rows = jr.from_generator(lambda: [[1], [2], [], [[3, 4]]]).batch(2, ragged=True)
    with block_sizes(4):
        assert [batch.to_list() for batch in rows] == [[[1], [2]], [[], [[3, 4]]]]


def test_a_generator_may_reuse_its_array_and_its_list():
    def generate():
        array, values = np.zeros(2), [0, 0]
        for n in range(4):
            array[:], values[:] = n, [n, n]
            yield array, values

    for batch in (lambda ds: ds.batch(4), lambda ds: ds.padded_batch(4)):
        assert listed(batch(jr.from_generator(generate))) == [([[n, n] for n in range(4)],) * 2]


def test_a_used_iterator_is_refused_under_another_batch_too():
    used = (n for n in range(6))
    dataset = jr.from_generator(lambda: used)
    assert len(list(dataset.batch(2))) == 3
    with pytest.raises(ValueError, match=r"read before"):
        list(dataset.batch(3))


def count_to_three():
    yield from range(3)


def test_a_generator_that_was_read_can_be_pickled():
    dataset = jr.from_generator(count_to_three).batch(2)
    assert listed(dataset) == listed(pickle.loads(pickle.dumps(dataset))) == [[0, 1], [2]]


def test_a_cache_gives_lists_back_as_lists():
    assert list(jr.from_generator(lambda: [[1, 2], [3, 4]]).cache()) == [[1, 2], [3, 4]]


def test_the_quick_check_of_a_spec_passes_nothing_that_the_full_one_refuses():
    elements = [leaf(n) for leaf in LEAVES for n in (0, 2)] + [(1, 2), {"x": 1}, Pair(1, 2)]
    exact = [spec_of(x) for x in elements if not (type(x) is list and 2**53 + 1 in x)]
    loose = [jr.Spec(s, d) for s in ((), (None,), (2, None), None) for d in (int, float, None)]
    passed = 0
    for declared in [*exact, *loose, [jr.Spec((), int)] * 2]:
        for element in filter(quick_check(declared), elements):
            check_specs(spec_of(element), declared)
            passed += 1
    assert passed > len(elements)
