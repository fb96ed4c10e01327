"""Laying ragged rows out in shards of one size."""

import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array, Index
from jaxrebatch.elements.ragged import Ragged, flat_values


def in_shards(rows: Ragged, counts: Index, capacity: int, defer: arrays.Defer) -> Array:
    """For each of `counts`, which is `[steps, shards]`, the values of so many rows back to back."""
    bounds, trailing = arrays.offsets_of(counts.reshape(-1)), flat_values(rows).shape[1:]
    starts = rows.offsets[bounds[:-1]].reshape(counts.shape)
    totals = rows.offsets[bounds[1:]].reshape(counts.shape) - starts
    # Padding copies a real value, since zeros give NaN gradients even when they are masked. An
    # empty shard takes one from its step, so that the size of the block does not matter.
    padding, has_values = np.ones((*counts.shape, *trailing), rows.dtype), totals.any(axis=1)
    padding[has_values] = rows._values_at(np.where(totals, starts, starts[:, :1])[has_values])
    shards = arrays.empty((counts.size, capacity, *trailing), rows.dtype)
    shards[:, totals.min(initial=capacity) :] = padding.reshape(counts.size, 1, *trailing)
    rows._copy_groups(shards, bounds, defer)
    return shards.reshape(*counts.shape, capacity, *trailing)
