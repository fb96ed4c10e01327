"""Placing many small arrays at once.

Placing an array costs tens of microseconds however small it is. It is cheaper to send all small
arrays of a group of steps as one parcel, and to cut that up on the devices.
"""

import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxrebatch.devices.placement import Form
from jaxrebatch.devices.target import axes_of
from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array

MOST_STEPS = 32
# With fewer arrays, launching a cut costs more than it saves. With more, JAX's records of them
# no longer fit in the processor's cache.
_FEWEST_ARRAYS, _MOST_ARRAYS = 12, 200
# Compiling takes a few tenths of a second, which a short run would never earn back.
_COMPILE_AFTER_SECONDS = 0.03
_compiling = threading.Lock()

Placed = list[Sequence[jax.Array]]  # For each array, its steps.


def group_steps(arrays_in_step: int) -> int:
    """How many steps are best placed at once. A power of two, as blocks have."""
    return 1 << max(1, min(_MOST_ARRAYS // max(arrays_in_step, 1), MOST_STEPS)).bit_length() - 1


class _Slot(NamedTuple):
    """Where the steps of one array lie in a parcel, which has a row for each shard."""

    parcel: int
    shards: int
    columns: slice
    shard_shape: tuple[int, ...]
    # The steps with each dimension split into shards and their contents, and shards moved first.
    split: tuple[int, ...]
    order: tuple[int, ...]

    def steps_in(self, row: jax.Array) -> Sequence[jax.Array]:
        size = math.prod(self.shard_shape)
        offsets = np.arange(self.columns.start, self.columns.stop, size, dtype=np.uint32)
        # With the offsets hidden from the compiler, all steps of one size share their code.
        starts = jax.lax.optimization_barrier(list(offsets))
        return [jax.lax.dynamic_slice(row, [at], [size]).reshape(self.shard_shape) for at in starts]


@final
class Cutter:
    """Places `steps` steps of some arrays: one by one, until its cut is compiled."""

    def __init__(self, steps: int, *forms: Form) -> None:
        self._steps, self._forms = steps, forms
        self._spent = 0.0
        self._cut: Callable[..., Placed] | None = None
        self._slots: list[_Slot] = []
        self._parcels: list[jax.ShapeDtypeStruct] = []

    def place(self, groups: Sequence[Array]) -> Placed:
        if self._cut is not None:
            return self._place_whole(groups, self._cut)
        start = time.perf_counter()
        placed: Placed = [list(map(f.place, x)) for f, x in zip(self._forms, groups, strict=True)]
        before, self._spent = self._spent, self._spent + time.perf_counter() - start
        if before < _COMPILE_AFTER_SECONDS <= self._spent:
            # Not a daemon: the interpreter must not end in the middle of a compilation.
            threading.Thread(target=self._compile, name="jaxrebatch-compile", daemon=False).start()
        return placed

    def _place_whole(self, groups: Sequence[Array], cut: Callable[..., Placed]) -> Placed:
        parcels = [arrays.empty(spec.shape, spec.dtype) for spec in self._parcels]
        for slot, steps in zip(self._slots, groups, strict=True):
            by_shard = steps.reshape(slot.split).transpose(slot.order)
            rows = parcels[slot.parcel].reshape(slot.shards, -1)
            rows[:, slot.columns].reshape(by_shard.shape, copy=False)[...] = by_shard
        sent = [
            jax.make_array_from_callback(spec.shape, spec.sharding, parcel.__getitem__)
            for spec, parcel in zip(self._parcels, parcels, strict=True)
        ]
        with jax.debug_nans(False), jax.debug_infs(False):  # Data may hold them.
            return cut(*sent)

    def _lay_out(self) -> None:
        """Gives arrays of one dtype, sharded over the same axes, slots in one parcel."""
        mesh, widths = self._forms[0].sharding.mesh, dict[tuple[Any, np.dtype[Any]], int]()
        for form in self._forms:
            kind = (tuple(a for entry in form.sharding.spec for a in axes_of(entry)), form.dtype)
            shard = form.sharding.shard_shape(form.shape)
            start = widths.get(kind, 0)
            widths[kind] = stop = start + self._steps * math.prod(shard)
            pairs = ((whole // part, part) for whole, part in zip(form.shape, shard, strict=True))
            split = (self._steps, *itertools.chain(*pairs))
            order = (*range(1, len(split), 2), *range(0, len(split), 2))
            self._slots.append(
                _Slot(
                    [*widths].index(kind),
                    math.prod(split[1::2]),
                    slice(start, stop),
                    shard,
                    split,
                    order,
                )
            )
        for (axes, dtype), width in widths.items():
            shards = math.prod(mesh.shape[axis] for axis in axes)
            sharding = NamedSharding(mesh, PartitionSpec(axes or None))
            shape = (shards * -(-width // 64) * 64,)  # Every shard is aligned.
            self._parcels.append(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))

    def _compile(self) -> None:
        def cut(*parcels: jax.Array) -> Placed:
            return [slot.steps_in(parcels[slot.parcel]) for slot in self._slots]

        with _compiling, jax.enable_x64(True):  # The dtypes are settled, so none may be narrowed.
            if not threading.main_thread().is_alive():
                return
            self._lay_out()
            shardings = [form.sharding for form in self._forms]
            on_each_device = jax.shard_map(
                cut,
                mesh=shardings[0].mesh,
                in_specs=tuple(parcel.sharding.spec for parcel in self._parcels),
                out_specs=[sharding.spec for sharding in shardings],
                check_vma=False,
            )
            lowered = jax.jit(on_each_device, out_shardings=shardings).lower(*self._parcels)
            self._cut = lowered.compile()


# Cutters outlive iterators and loaders, so that each is compiled once.
_cutter = functools.lru_cache(maxsize=256)(Cutter)


def place_steps(forms: Sequence[Form], groups: Sequence[Array]) -> Placed:
    """Places the same steps of each array: together, where that is cheaper."""
    small = [number for number, form in enumerate(forms) if form.suits_parcel]
    placed: dict[int, Sequence[jax.Array]] = {}
    if small and len(small) * (steps := len(groups[0])) >= _FEWEST_ARRAYS:
        cutter = _cutter(steps, *(forms[number] for number in small))
        placed = dict(zip(small, cutter.place([groups[number] for number in small]), strict=True))
    return [placed.get(n) or list(map(form.place, groups[n])) for n, form in enumerate(forms)]
