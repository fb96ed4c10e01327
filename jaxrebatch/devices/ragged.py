"""Ragged rows on a mesh."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxrebatch.elements.ragged import Ragged


@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DeviceRagged:
    """A `Ragged` leaf on the mesh: each shard holds its own rows' values back to back.

    `values` has shape `[shards, capacity, ...]` and `lengths` has shape `[rows]`. With microbatches
    both have one more axis in front, which the methods keep. They work under `jit`, `grad` and
    `shard_map`, move nothing between devices, and never let padding into a result.

    >>> mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    >>> dataset = jr.from_arrays([[1, 2, 3], [], [4], [5, 6]]).batch(4)
    >>> rows, _ = next(iter(dataset.distribute(mesh, capacity=4)))
    >>> print(rows.sum(), rows.mean(), rows.max(), rows.offsets())
    [ 6  0  4 11] [2.  0.  4.  5.5] [3 0 4 6] [0 3 0 1]
    >>> print(rows.row_ids()[1], rows.positions()[1], rows.value_mask()[1], rows.mask(2)[2])
    [0 1 1 2] [0 0 1 0] [ True  True  True False] [ True False]
    >>> rows.to_host().to_list()
    [[1, 2, 3], [], [4], [5, 6]]
    """

    values: jax.Array
    lengths: jax.Array

    @property
    def capacity(self) -> int:
        """How many values each shard has room for."""
        return self.values.shape[self.lengths.ndim]

    def with_values(self, values: jax.Array) -> DeviceRagged:
        """The same rows with other values, such as the embeddings of ids.

        >>> rows, _ = next(iter(jr.from_arrays([[1, 2], [3]]).batch(2).distribute()))
        >>> rows.with_values(rows.values * 10).to_host()[:2].to_list()
        [[10, 20], [30]]
        """
        expected = self.values.shape[: self.lengths.ndim + 1]
        if values.shape[: len(expected)] != expected:
            raise ValueError(
                f"DeviceRagged.with_values: the values have shape {values.shape}. Give one for each "
                f"old value, padding included: a shape that starts with {expected}."
            )
        return DeviceRagged(values, self.lengths)

    def offsets(self) -> jax.Array:
        """Where each row starts among its shard's values. Shape `[rows]`."""
        return self._each_shard(_offsets, per_row=True)

    def row_ids(self) -> jax.Array:
        """The row of each value within its shard. In padding it is the shard's number of rows, which
        segment operations drop. Shape `[shards, capacity]`."""
        return self._each_shard(_row_ids, per_row=False)

    def positions(self) -> jax.Array:
        """The position of each value in its row, and 0 in padding. Shape `[shards, capacity]`."""
        return self._each_shard(_positions, per_row=False)

    def value_mask(self) -> jax.Array:
        """Which values are real. Shape `[shards, capacity]`."""
        return self._each_shard(_value_mask, per_row=False)

    def mask(self, length: int) -> jax.Array:
        """Which entries of `to_dense(length)` are real. Shape `[rows, length]`."""
        return self._each_shard(_mask, per_row=True, static=(length,))

    def to_dense(self, length: int, pad_value: ArrayLike = 0) -> jax.Array:
        """The first `length` values of each row, padded. Shape `[rows, length, ...]`.

        >>> rows, _ = next(iter(jr.from_arrays([[1, 2], [3]]).batch(2).distribute()))
        >>> np.asarray(rows.to_dense(3))[:2]
        array([[1, 2, 0],
               [3, 0, 0]], dtype=int32)
        """
        dense = self._each_shard(_dense, per_row=True, static=(length,))
        return jnp.where(
            _widened(self.mask(length), dense), dense, jnp.asarray(pad_value, dense.dtype)
        )

    def sum(self) -> jax.Array:
        """The sum of each row. Shape `[rows, ...]`."""
        return self._each_shard(_sum, per_row=True)

    def mean(self) -> jax.Array:
        """The mean of each row, and 0 for an empty one. Shape `[rows, ...]`."""
        return self._each_shard(_mean, per_row=True)

    def max(self) -> jax.Array:
        """The largest value of each row, and 0 for an empty one. Shape `[rows, ...]`."""
        return self._each_shard(_max, per_row=True)

    def to_host(self) -> Ragged:
        """All rows, padding rows included, as a `Ragged`. With many hosts, use `Batch.to_host`."""
        if not self.values.is_fully_addressable:
            raise ValueError(
                "DeviceRagged.to_host: other hosts hold some of the rows. Use batch.to_host(leaf) "
                "for this host's rows."
            )
        leading = self.lengths.ndim
        values = jax.device_get(self.values).reshape(-1, *self.values.shape[leading:])
        return unpacked(values, jax.device_get(self.lengths).reshape(len(values), -1))

    def _each_shard(
        self, fn: Callable[..., jax.Array], *, per_row: bool, static: tuple[int, ...] = ()
    ) -> jax.Array:
        result: jax.Array = _map_shards(self.values, self.lengths, fn, per_row, static)
        return result


def unpacked(values: np.ndarray[Any, Any], lengths: np.ndarray[Any, Any]) -> Ragged:
    """The rows in `values[shards, capacity]`, whose `lengths` have shape `[shards, rows]`."""
    is_real = np.arange(values.shape[1]) < lengths.sum(axis=1, keepdims=True)
    return Ragged.from_lengths(values[is_real], lengths.reshape(-1))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _map_shards(
    values: jax.Array,
    lengths: jax.Array,
    fn: Callable[..., jax.Array],
    per_row: bool,
    static: tuple[int, ...],
) -> jax.Array:
    """Applies `fn(values, lengths, *static)` to each shard."""
    axis = lengths.ndim - 1

    def local(values: jax.Array, lengths: jax.Array) -> jax.Array:
        def one(values: jax.Array, lengths: jax.Array) -> jax.Array:
            return fn(values, lengths, *static)

        # A batch dimension is one along which the compiler splits work without communication.
        mapped = jax.vmap(jax.vmap(one)) if axis else jax.vmap(one)
        result = mapped(values, lengths.reshape(*values.shape[: axis + 1], -1))
        return result.reshape(*lengths.shape, *result.shape[axis + 2 :]) if per_row else result

    sharding = jax.typeof(values).sharding
    spec = tuple(sharding.spec)
    if not any(spec):
        return local(values, lengths)
    # On Explicit axes, gathers and scatters need annotations, unless they see one shard only.
    rows, features = spec[: axis + 1], spec[axis + 2 :]
    if fn is _dense:
        features = (None, *features)
    elif fn not in (_sum, _mean, _max):
        features = ()
    return jax.shard_map(
        local,
        mesh=sharding.mesh,
        in_specs=(sharding.spec, PartitionSpec(*rows)),
        out_specs=PartitionSpec(*rows, *features),
        axis_names=set(sharding.mesh.explicit_axes),
    )(values, lengths)


def _widened(mask: jax.Array, like: jax.Array) -> jax.Array:
    return mask.reshape(*mask.shape, *[1] * (like.ndim - mask.ndim))


def _offsets(values: jax.Array, lengths: jax.Array) -> jax.Array:
    return jnp.cumsum(lengths) - lengths


def _row_ids(values: jax.Array, lengths: jax.Array) -> jax.Array:
    row_ends = jax.ops.segment_sum(jnp.ones_like(lengths), jnp.cumsum(lengths), len(values))
    return jnp.cumsum(row_ends)


def _value_mask(values: jax.Array, lengths: jax.Array) -> jax.Array:
    return jnp.arange(len(values)) < lengths.sum()


def _positions(values: jax.Array, lengths: jax.Array) -> jax.Array:
    starts = _offsets(values, lengths).at[_row_ids(values, lengths)].get(mode="clip")
    places = jnp.arange(len(values), dtype=lengths.dtype)
    return jnp.where(_value_mask(values, lengths), places - starts, 0)


def _mask(values: jax.Array, lengths: jax.Array, length: int) -> jax.Array:
    return jnp.arange(length)[None] < lengths[:, None]


def _dense(values: jax.Array, lengths: jax.Array, length: int) -> jax.Array:
    places = _offsets(values, lengths)[:, None] + jnp.arange(length)[None]
    return values.at[places].get(mode="clip")


def _wide_sum(values: jax.Array, lengths: jax.Array, dtype: Any) -> jax.Array:
    ids = _row_ids(values, lengths)
    return jax.ops.segment_sum(values.astype(dtype), ids, len(lengths), indices_are_sorted=True)


def _sum(values: jax.Array, lengths: jax.Array) -> jax.Array:
    # As in `jnp.sum`: small integers widen, and half floats add up in float32.
    dtype = jax.eval_shape(jnp.sum, jax.ShapeDtypeStruct((), values.dtype)).dtype
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    return _wide_sum(values, lengths, wide_float(dtype) if is_float else dtype).astype(dtype)


def wide_float(dtype: Any) -> Any:
    """The dtype to add up in. Half floats cannot count past a few hundred, and integers overflow."""
    return dtype if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 4 else jnp.float32


def _mean(values: jax.Array, lengths: jax.Array) -> jax.Array:
    total = _wide_sum(values, lengths, wide_float(values.dtype))
    mean = total / _widened(jnp.maximum(lengths, 1), total).astype(total.dtype)
    return mean.astype(values.dtype) if jnp.issubdtype(values.dtype, jnp.inexact) else mean


def _max(values: jax.Array, lengths: jax.Array) -> jax.Array:
    real = jnp.where(_widened(_value_mask(values, lengths), values), values, jnp.zeros_like(values))
    ids = _row_ids(values, lengths)
    largest = jax.ops.segment_max(real, ids, len(lengths), indices_are_sorted=True)
    return jnp.where(_widened(lengths > 0, largest), largest, jnp.zeros_like(largest))
