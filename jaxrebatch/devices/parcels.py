"""Sending the steps of several arrays to the devices in one transfer, and cutting them up there."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxrebatch.devices.placement import Form
from jaxrebatch.devices.target import axes_of
from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array

type Placed = list[Sequence[jax.Array]]  # For each array, its steps.
# Arrays share a parcel if they are sharded over the same mesh axes, and have the same dtype.
type _Kind = tuple[tuple[Any, ...], np.dtype[Any]]


class _Slot(NamedTuple):
    """Where the steps of one array lie in each shard of a parcel."""

    parcel: int
    start: int
    steps: int
    counts: tuple[int, ...]  # Of shards, along each dimension.
    shard_shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + self.steps * math.prod(self.shard_shape)

    def write(self, steps: Array, parcel: Array) -> None:
        split = steps.reshape(
            -1, *itertools.chain(*zip(self.counts, self.shard_shape, strict=True))
        )
        by_shard = split.transpose(*range(1, split.ndim, 2), *range(0, split.ndim, 2))
        room = parcel.reshape(math.prod(self.counts), -1)[:, self.start : self.stop]
        room.reshape(by_shard.shape, copy=False)[...] = by_shard

    def read(self, shard: jax.Array) -> Sequence[jax.Array]:
        size = math.prod(self.shard_shape)
        # With the offsets hidden from the compiler, all steps of one size share their code.
        starts = jax.lax.optimization_barrier([*np.arange(self.start, self.stop, size, dtype="u4")])
        return [jax.lax.dynamic_slice(shard, [n], [size]).reshape(self.shard_shape) for n in starts]


@final
class Parcels:
    """Places `steps` steps of arrays of these `forms`. Making one compiles its cut."""

    def __init__(self, steps: int, forms: Sequence[Form]) -> None:
        self._slots: list[_Slot] = []
        widths: dict[_Kind, int] = {}
        for form in forms:
            kind = (tuple(a for entry in form.sharding.spec for a in axes_of(entry)), form.dtype)
            start, shard = widths.setdefault(kind, 0), form.sharding.shard_shape(form.shape)
            counts = tuple(whole // part for whole, part in zip(form.shape, shard, strict=True))
            self._slots.append(_Slot([*widths].index(kind), start, steps, counts, shard))
            widths[kind] = self._slots[-1].stop
        shardings = [form.sharding for form in forms]
        # The dtypes are settled, so none may be narrowed.
        with jax.enable_x64(True), jax.disable_jit(False):
            self._specs = [_spec(shardings[0].mesh, *entry) for entry in widths.items()]
            on_each_device = jax.shard_map(
                lambda *shards: [slot.read(shards[slot.parcel]) for slot in self._slots],
                mesh=shardings[0].mesh,
                in_specs=tuple(spec.sharding.spec for spec in self._specs),
                out_specs=[sharding.spec for sharding in shardings],
                check_vma=False,
            )
            self._cut = (
                jax.jit(on_each_device, out_shardings=shardings).lower(*self._specs).compile()
            )

    def place(self, groups: Sequence[Array]) -> Placed:
        parcels = [arrays.empty(spec.shape, spec.dtype) for spec in self._specs]
        for slot, steps in zip(self._slots, groups, strict=True):
            slot.write(steps, parcels[slot.parcel])
        sent = [
            jax.make_array_from_callback(spec.shape, spec.sharding, parcel.__getitem__)
            for spec, parcel in zip(self._specs, parcels, strict=True)
        ]
        # The caller may be debugging its own code, and data may hold NaNs.
        with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
            placed: Placed = self._cut(*sent)
        return placed


def _spec(mesh: Any, kind: _Kind, width: int) -> jax.ShapeDtypeStruct:
    axes, dtype = kind
    size = (
        math.prod(mesh.shape[axis] for axis in axes) * -(-width // 64) * 64
    )  # Shards are aligned.
    sharding = NamedSharding(mesh, PartitionSpec(axes or None))
    return jax.ShapeDtypeStruct((size,), dtype, sharding=sharding)
