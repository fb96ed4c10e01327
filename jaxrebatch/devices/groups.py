"""Placing many steps at once.

Placing an array costs tens of microseconds however small it is. For small arrays it is cheaper to
place a group of steps as one array, and to cut that up on the devices.
"""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import final

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxrebatch.devices.placement import Form
from jaxrebatch.elements.arrays import Array

GROUP = 32
_SMALL_BYTES = 1 << 18  # Of one array in one step. Beyond it, the extra copy costs more.
_ARRAYS_PER_CUT = 4  # The time to compile grows with the outputs, and like cuts are shared.
# Compiling takes a few tenths of a second, which a short run would never earn back.
_COMPILE_AFTER_SECONDS = 0.03
_compiling = threading.Lock()

Placed = list[Sequence[jax.Array]]  # For each array, its steps.


@final
class Cutter:
    """Places groups of steps of a few arrays: one by one, until its cut is compiled."""

    def __init__(self, *forms: Form) -> None:
        self._forms = forms
        self._stacked = [
            NamedSharding(s.mesh, PartitionSpec(None, *s.spec), memory_kind=s.memory_kind)
            for s in (form.sharding for form in forms)
        ]
        self._spent = 0.0
        self._cut: Callable[..., Placed] | None = None

    def place(self, groups: Sequence[Array]) -> Placed:
        if self._cut is not None:
            return self._place_whole(groups, self._cut)
        start, was_early = time.perf_counter(), self._spent < _COMPILE_AFTER_SECONDS
        placed: Placed = [list(map(f.place, x)) for f, x in zip(self._forms, groups, strict=True)]
        self._spent += time.perf_counter() - start
        if was_early and self._spent >= _COMPILE_AFTER_SECONDS:
            # Not a daemon: the interpreter must not end in the middle of a compilation.
            threading.Thread(target=self._compile, name="jaxrebatch-compile", daemon=False).start()
        return placed

    def _place_whole(self, groups: Sequence[Array], cut: Callable[..., Placed]) -> Placed:
        pairs = zip(groups, self._stacked, strict=True)
        return cut(*(jax.make_array_from_callback(x.shape, s, x.__getitem__) for x, s in pairs))

    def _compile(self) -> None:
        def cut(*groups: jax.Array) -> Placed:
            return [
                [jax.lax.index_in_dim(x, n, keepdims=False) for n in range(GROUP)] for x in groups
            ]

        specs = [
            jax.ShapeDtypeStruct((GROUP, *form.shape), form.dtype, sharding=stacked)
            for form, stacked in zip(self._forms, self._stacked, strict=True)
        ]
        with _compiling, jax.enable_x64(True):  # The dtypes are settled, so none may be narrowed.
            if threading.main_thread().is_alive():
                shardings = [form.sharding for form in self._forms]
                self._cut = jax.jit(cut, out_shardings=shardings).lower(*specs).compile()


# Cutters outlive iterators and loaders, so that each is compiled once.
_cutter = functools.lru_cache(maxsize=256)(Cutter)


def place_steps(arrays: Sequence[tuple[Form, Array]]) -> Placed:
    """Places some steps of each array: together, where they make a group and that is cheaper."""
    small = [
        number
        for number, (form, steps) in enumerate(arrays)
        if len(steps) == GROUP and steps.nbytes <= _SMALL_BYTES * GROUP
        # A computation across hosts may be launched only from the caller's thread.
        if form.sharding.is_fully_addressable
    ]
    placed: dict[int, Sequence[jax.Array]] = {}
    for first in range(0, len(small), _ARRAYS_PER_CUT):
        numbers = small[first : first + _ARRAYS_PER_CUT]
        forms, groups = zip(*(arrays[number] for number in numbers), strict=True)
        placed.update(zip(numbers, _cutter(*forms).place(groups), strict=True))
    return [placed.get(n) or list(map(form.place, steps)) for n, (form, steps) in enumerate(arrays)]
