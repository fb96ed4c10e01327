"""Transfers that are still under way when a loader moves on, as they are on an accelerator."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrebatch as jr


@pytest.mark.parametrize("pause", [0, 0.002], ids=["hurried", "calm"])
@pytest.mark.parametrize("width", [16, 1 << 12, 1 << 17])
@pytest.mark.parametrize(
    "place",
    [lambda ds: ds.distribute(), lambda ds: ds.prefetch_to_device(jax.devices()[0])],
    ids=["distribute", "prefetch_to_device"],
)
def test_a_loop_that_never_waits_gets_no_reused_memory(place, width, pause):
    rows = np.arange(64, dtype=np.int32)[:, None].repeat(width, axis=1)
    dataset = jr.from_arrays(rows).shuffle().repeat(12).batch(8)
    ends = jax.jit(lambda x: jnp.stack([x.min(axis=1), x.max(axis=1)]))
    found = []
    for step in place(dataset):
        found.append(ends(jax.tree.leaves(step)[0]))
        time.sleep(pause)
    np.testing.assert_array_equal(found, [[batch[:, 0]] * 2 for batch in dataset])
