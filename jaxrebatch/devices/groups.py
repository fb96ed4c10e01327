"""Choosing which arrays are placed together.

Placing an array costs tens of microseconds however small it is, so the small arrays of a group of
steps travel in parcels.
"""

import functools
import threading
import time
from collections.abc import Sequence
from typing import final

import jax

from jaxrebatch.devices.parcels import Parcels, Placed
from jaxrebatch.devices.placement import Form
from jaxrebatch.elements.arrays import Array

MOST_STEPS = 64
# With fewer arrays, launching a cut costs more than it saves. With more, JAX's records of them
# no longer fit in the processor's cache, and the cut takes seconds to compile.
_FEWEST_ARRAYS, _MOST_ARRAYS = 12, 200
# Compiling takes about a second, which a short run would never earn back.
_COMPILE_AFTER_SECONDS = 0.03
_compiling = threading.Lock()


def group_steps(arrays_in_step: int) -> int:
    """How many steps are best placed at once. A power of two, as blocks have."""
    return 1 << max(1, min(_MOST_ARRAYS // max(arrays_in_step, 1), MOST_STEPS)).bit_length() - 1


@final
class _Group:
    """Places `steps` steps of some arrays: one by one, until its parcels are compiled."""

    def __init__(self, steps: int, *forms: Form) -> None:
        self._steps, self._forms = steps, forms
        self._spent = 0.0
        self._parcels: Parcels | None = None

    def place(self, groups: Sequence[Array]) -> Placed:
        if self._parcels is not None:
            return self._parcels.place(groups)
        start = time.perf_counter()
        placed: Placed = [list(map(f.place, x)) for f, x in zip(self._forms, groups, strict=True)]
        before, self._spent = self._spent, self._spent + time.perf_counter() - start
        if before < _COMPILE_AFTER_SECONDS <= self._spent:
            # Not a daemon: the interpreter must not end in the middle of a compilation.
            threading.Thread(target=self._compile, name="jaxrebatch-compile", daemon=False).start()
        return placed

    def _compile(self) -> None:
        with _compiling:
            if threading.main_thread().is_alive():
                self._parcels = Parcels(self._steps, self._forms)


# Groups outlive iterators and loaders, so that each is compiled once.
_group = functools.lru_cache(maxsize=256)(_Group)


def place_steps(forms: Sequence[Form], groups: Sequence[Array]) -> Placed:
    """Places the same steps of each array: together, where that is cheaper."""
    small = [number for number, form in enumerate(forms) if form.suits_parcel]
    placed: dict[int, Sequence[jax.Array]] = {}
    with jax.transfer_guard_host_to_device("allow"):  # The guard is for transfers by accident.
        if small and len(small) * (steps := len(groups[0])) >= _FEWEST_ARRAYS:
            group = _group(steps, *(forms[number] for number in small))
            placed = dict(zip(small, group.place([groups[n] for n in small]), strict=True))
        return [placed.get(n) or list(map(form.place, groups[n])) for n, form in enumerate(forms)]
