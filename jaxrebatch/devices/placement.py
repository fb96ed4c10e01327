"""Handing staged steps to JAX."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, final

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxrebatch.devices.batch import Batch
from jaxrebatch.devices.ragged import DeviceRagged
from jaxrebatch.devices.staging import Rowless, Sharded, Staged
from jaxrebatch.devices.target import Target
from jaxrebatch.elements.arrays import Array
from jaxrebatch.elements.tree import leaf_name, leaf_paths

# Copying a larger array into a parcel and out of it costs about as much as placing it. On many
# devices, placing costs by the shard.
_PARCEL_BYTES, _PARCEL_SHARD_BYTES = 1 << 17, 1 << 14


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """The shape and sharding of one array of a step."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sharding: NamedSharding
    row_axis: int | None
    held: tuple[int, ...] | None  # This host's shards along that axis, unless it has all.
    shards: int

    def place(self, local: Array) -> jax.Array:
        if self.held is None:  # Checking a dtype takes a sixth of the time.
            return jax.make_array_from_callback(self.shape, self.sharding, local.__getitem__)
        fetch = functools.partial(self._fetch, local)
        return jax.make_array_from_callback(self.shape, self.sharding, fetch, self.dtype)

    def _fetch(self, local: Array, index: Any) -> Array:
        assert self.held is not None and self.row_axis is not None
        axis = self.row_axis
        rows = range(self.shape[axis])[index[axis]]
        shard_rows = self.shape[axis] // self.shards
        start = self.held.index(rows.start // shard_rows) * shard_rows
        part: Array = local[(*index[:axis], slice(start, start + len(rows)), *index[axis + 1 :])]
        return part

    @functools.cached_property
    def suits_parcel(self) -> bool:
        sharding = self.sharding
        shard_bytes = math.prod(sharding.shard_shape(self.shape)) * self.dtype.itemsize
        return (
            0 < shard_bytes <= max(_PARCEL_BYTES // sharding.num_devices, _PARCEL_SHARD_BYTES)
            and sharding.memory_kind == NamedSharding(sharding.mesh, sharding.spec).memory_kind
            # A computation across hosts may be launched only from the caller's thread.
            and sharding.is_fully_addressable
        )

    @property
    def spec(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=self.sharding)


# Equal forms are one object, which makes them cheap keys.
_shared_form = functools.lru_cache(maxsize=1024)(Form)


@final
class Placer:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._forms: dict[Any, Form] = {}

    def _form(self, path: str, spec: Any, local: Array, rows: int | None) -> Form:
        key = (path, local.shape[1:], local.dtype, rows)
        if (form := self._forms.get(key)) is None:
            if len(self._forms) > 4096:
                self._forms.clear()
            form = self._forms[key] = self._new_form(path, spec(), local, rows)
        return form

    def _new_form(self, path: str, spec: PartitionSpec, local: Array, rows: int | None) -> Form:
        target, shape = self._target, local.shape[1:] if rows is None else (rows, *local.shape[2:])
        if len(spec) > len(shape) or any(
            n % target.count(e) for n, e in zip(shape, spec, strict=False)
        ):
            raise ValueError(
                f"distribute: {leaf_name(path)} has shape {shape}, which {spec} does not divide on "
                f"the mesh {dict(target.mesh.shape)}. Pad the leaf, or give it another spec."
            )
        leading = () if rows is None or target.microbatches is None else (target.microbatches,)
        held = None if rows is None or len(target.held) == target.shards else target.held
        sharding = target.sharding(spec, leading=len(leading))
        row_axis = None if rows is None else len(leading)
        return _shared_form(
            (*leading, *shape), local.dtype, sharding, row_axis, held, target.shards
        )

    def arrays(self, staged: Staged) -> list[tuple[Form, Array]]:
        """Each array of the steps, the mask first, as `[steps, *local shape]`."""
        target, layout = self._target, staged.side.layout
        rows = layout.rows // layout.microbatches
        found: list[tuple[Form, Array]] = []

        def add(path: str, spec: Callable[[], Any], local: Array, rows: int | None) -> None:
            form = self._form(path, spec, local, rows)
            if rows is not None and target.microbatches is not None:
                width = local.shape[1] // layout.microbatches
                local = local.reshape(len(local), layout.microbatches, width, *local.shape[2:])
            found.append((form, local))

        add("/mask", lambda: target.row_spec, staged.mask, rows)
        for path, leaf in zip(leaf_paths(staged.structure), staged.leaves, strict=True):
            if isinstance(leaf, Sharded):
                add(
                    path,
                    functools.partial(self._ragged_spec, path),
                    leaf.values,
                    target.count(target.axes),
                )
                add("/lengths", lambda: target.row_spec, leaf.lengths, rows)
            elif isinstance(leaf, Rowless):
                add(
                    path,
                    functools.partial(target.spec, path, leaf.value.ndim),
                    leaf.value[None],
                    None,
                )
            elif leaf is not None:
                add(path, functools.partial(target.spec, path, leaf.ndim - 1), leaf, rows)
        return found

    def _ragged_spec(self, path: str) -> PartitionSpec:
        spec, rows = self._target.spec(path, 1), self._target.row_spec
        if (
            not isinstance(spec, PartitionSpec)
            or tuple(spec)[:1] != tuple(rows)
            or any(tuple(spec)[1:2])
        ):
            raise ValueError(
                f"distribute: {leaf_name(path)} is ragged, so only its rows can be sharded, as "
                f"{rows}. Leave it out of specs=, or make it dense with padded_batch."
            )
        return spec


def assembler(staged: Staged) -> Callable[[Sequence[Any], int], Batch]:
    """Makes a step's batch of its placed arrays, which are in the order of `Placer.arrays`."""
    unflatten, side = staged.structure.unflatten, staged.side
    widths = [
        0 if leaf is None else 2 if isinstance(leaf, Sharded) else 1 for leaf in staged.leaves
    ]
    if set(widths) == {1}:
        return lambda placed, step: Batch(unflatten(placed[1:]), placed[0], side, step)

    def assemble(placed: Sequence[Any], step: int) -> Batch:
        rest = iter(placed[1:])
        leaves = [
            DeviceRagged(next(rest), next(rest)) if width == 2 else next(rest) if width else None
            for width in widths
        ]
        return Batch(unflatten(leaves), placed[0], side, step)

    return assemble
