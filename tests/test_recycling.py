"""Vectorized functions write over earlier results, but never over one that is in use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import block_sizes

import jaxrebatch as jr
from jaxrebatch.stages import recycling

ROWS = np.arange(96 << 15, dtype=np.float32).reshape(96, -1)
CONSTANT = np.ones(ROWS.shape[1], np.float32)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(recycling, "_LEAST_BYTES", 1)
    with block_sizes(1):
        yield


@pytest.fixture
def negate():
    with jax.default_device(jax.devices("cpu")[0]):
        yield recycling.Recycling(jnp.negative)


def one_result_twice(x):
    return (result := x + 1), result


@pytest.mark.parametrize("on_devices", [False, True], ids=["host", "devices"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x,
        lambda x: (x, x),
        one_result_twice,
        lambda x: (x + 1, CONSTANT, x.sum() > 0),
        lambda x: (x % 99).astype(jnp.bfloat16),
        lambda x: x.reshape(128, -1).T,
        lambda x: jax.device_put(x + 1, jax.devices("cpu")[-1]),
    ],
)
def test_results_that_are_kept_stay_as_they_were(fn, on_devices):
    dataset = jr.from_arrays(ROWS).repeat(3).map(fn, vectorize=True).batch(8)
    expected, kept = jax.tree.leaves(jax.device_get(jax.vmap(fn)(ROWS))), []
    for step, batch in enumerate(dataset.distribute() if on_devices else dataset):
        leaves = jax.tree.leaves(batch.data if on_devices else batch)
        if step % 5 < 2:
            kept.append((step % 12, step % len(leaves), leaves[step % len(leaves)]))
    for step, number, leaf in kept:
        np.testing.assert_array_equal(leaf, expected[number][8 * step :][:8])


def test_a_result_is_written_over_only_once_its_last_view_is_gone(negate):
    view = negate(ROWS[:9])[:1]
    address = view.ctypes.data
    other = negate(ROWS[9:18])
    assert other.ctypes.data != address
    np.testing.assert_array_equal(view, -ROWS[:1])
    del view
    assert negate(ROWS[18:27]).ctypes.data == address


def test_a_program_may_delete_all_live_arrays(negate):
    before = jax.live_arrays("cpu")
    negate(ROWS[:10])
    new = [x for x in jax.live_arrays("cpu") if not any(x is old for old in before)]
    assert new
    for array in new:
        array.delete()
    np.testing.assert_array_equal(negate(ROWS[10:20]), -ROWS[10:20])


def test_one_function_serves_with_and_without_x64():
    dataset = jr.from_arrays(ROWS[:8]).map(lambda x: x.astype(float), vectorize=True).batch(8)
    for wide in (False, True, False):
        with jax.enable_x64(wide):
            (batch,) = dataset
        assert batch.dtype == (np.float64 if wide else np.float32)
        np.testing.assert_array_equal(batch, ROWS[:8])
