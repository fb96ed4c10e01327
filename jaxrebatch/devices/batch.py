"""One step of a loader."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from jaxrebatch.devices.layout import Layout
from jaxrebatch.devices.ragged import DeviceRagged, unpacked, wide_float
from jaxrebatch.elements.arrays import Array, Index
from jaxrebatch.elements.ragged import Column
from jaxrebatch.elements.tree import Tree, leaf_name, path_name


class HostSide(NamedTuple):
    """What stays on the host of some steps' batches."""

    layout: Layout
    reported: tuple[int, ...]  # The shards whose rows this host reports.
    real: Array  # For each step, which of those shards' rows are real.
    columns: Callable[[int], dict[str, Column]]


@final
@jax.tree_util.register_pytree_node_class
class Batch:
    """A step of a `Loader`. It unpacks as `data, mask`, and is a pytree of the two.

    `data` is the batch as sharded arrays, padded with copies of real rows. `mask` marks the real
    rows. Strings and `jr.HOST` leaves are `None` in `data`, and are found by path in `host`.

    >>> table = {"name": ["a", "b", "c"], "x": np.array([1, 2, 3])}
    >>> batch = next(iter(jr.from_arrays(table).batch(3).distribute()))
    >>> batch.data["x"].shape, int(batch.mask.sum())
    ((8,), 3)
    >>> batch.host["name"], batch.to_host(batch.data["x"] * 2)
    (array(['a', 'b', 'c'], dtype=object), array([2, 4, 6], dtype=int32))
    """

    __slots__ = ("_side", "_step", "data", "mask")

    def __init__(self, data: Tree, mask: Any, side: HostSide | None = None, step: int = 0) -> None:
        self.data: Tree = data
        self.mask: jax.Array = mask
        self._side, self._step = side, step

    def __iter__(self) -> Iterator[Any]:
        return iter((self.data, self.mask))

    def __getitem__(self, index: int) -> Any:
        if not isinstance(index, int):
            raise TypeError(f"a Batch is the pair (data, mask). Use batch.data[{index!r}].")
        return (self.data, self.mask)[index]

    def __repr__(self) -> str:
        return f"Batch(data={self.data!r}, mask={self.mask!r})"

    def tree_flatten(self) -> tuple[tuple[Any, Any], None]:
        return (self.data, self.mask), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> Batch:
        return cls(children[0], children[1])

    def _host_side(self) -> HostSide:
        if self._side is None:
            raise ValueError(
                "this Batch was rebuilt by a JAX transformation, which keeps only data and mask. "
                "Use host and to_host of the batch that the loader gave."
            )
        return self._side

    @property
    def host(self) -> dict[str, Column]:
        """The real rows of the leaves that stay on the host, by path, aligned with `to_host`."""
        return self._host_side().columns(self._step)

    def to_host(self, outputs: Tree) -> Tree:
        """The real rows of per-row results, in NumPy. Each row is on exactly one host."""
        layout, reported, real, _ = self._host_side()
        rows, is_real = layout.rows_of(reported), real[self._step]

        def fetch(keys: Any, leaf: Any) -> Any:
            path = path_name(keys)
            if not isinstance(leaf, DeviceRagged):
                return _local_rows(leaf, rows[is_real], self.mask.shape, path)
            leading = leaf.values.shape[: leaf.lengths.ndim]
            shard_rows = layout.rows // int(np.prod(leading))
            values = _local_rows(leaf.values, np.unique(rows // shard_rows), leading, path)
            lengths = _local_rows(leaf.lengths, rows, self.mask.shape, path)
            return unpacked(values, lengths.reshape(-1, shard_rows))[is_real]

        with jax.transfer_guard_device_to_host("allow"):  # The caller has asked for this one.
            return jax.tree.map_with_path(
                fetch, outputs, is_leaf=lambda x: isinstance(x, DeviceRagged)
            )


def _local_rows(array: Any, rows: Index, leading: tuple[int, ...], path: str) -> Array:
    """Rows of an array whose `leading` dimensions, or their product, count the rows."""
    shape, total = np.shape(array), int(np.prod(leading))
    if shape[: len(leading)] != leading:
        if shape[:1] != (total,):
            raise ValueError(
                f"to_host: {leaf_name(path)} has shape {shape}, not one result for each row. Give "
                f"arrays whose shapes start with {leading}."
            )
        leading = (total,)
    index = np.unravel_index(rows, leading)
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return np.asarray(array)[index]
    out = np.empty((len(rows), *shape[len(leading) :]), array.dtype)
    filled = np.zeros(out.shape, bool)
    for shard in array.addressable_shards:
        bounds = [range(size)[cut] for size, cut in zip(leading, shard.index, strict=False)]
        inside = np.all(
            [(i >= b.start) & (i < b.stop) for i, b in zip(index, bounds, strict=True)], 0
        )
        part = tuple(i[inside] - b.start for i, b in zip(index, bounds, strict=True))
        where = (inside, *shard.index[len(leading) :])
        out[where], filled[where] = np.asarray(shard.data)[part], True
    if not filled.all():
        raise ValueError(
            f"to_host: other hosts hold parts of this host's rows of {leaf_name(path)}. Shard it "
            "like the mask, with out_shardings=batch.mask.sharding."
        )
    return out


def masked_mean(values: Any, mask: Any) -> jax.Array:
    """The mean of all entries of `values` that `mask` marks as real, and 0 if there are none.

    The mask covers the leading dimensions of `values`: rows, or rows and positions.

    >>> float(jr.masked_mean(np.array([1.0, 3.0, np.nan]), np.array([True, True, False])))
    2.0
    """
    values, mask = jnp.asarray(values), jnp.asarray(mask)
    if values.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            f"masked_mean: the values have shape {values.shape} and the mask {mask.shape}. Give "
            "values whose shape starts with the mask's: one loss for each row, not their mean."
        )
    dtype = wide_float(values.dtype)
    values, mask = values.astype(dtype), mask.astype(bool)
    real = jnp.where(mask.reshape(*mask.shape, *[1] * (values.ndim - mask.ndim)), values, 0)
    count = mask.sum().astype(dtype) * (values.size // max(mask.size, 1))
    return real.sum() / jnp.where(count == 0, 1, count)
