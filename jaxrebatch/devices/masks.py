"""Giving out the masks of full batches again, which spares placing one array in every step."""

import collections
import sys
from collections.abc import Sequence
from typing import final

import jax

from jaxrebatch.devices.groups import place_steps
from jaxrebatch.devices.placement import Form
from jaxrebatch.elements.arrays import Array

# A mask is reused only after this many others. By then, a loop that donates it has done so.
_AGE = 128
_MOST_ROWS = 1 << 16


@final
class Masks:
    """Batches never share a mask: one is reused only if it is intact and nothing refers to it."""

    def __init__(self) -> None:
        self._full: dict[Form, collections.deque[jax.Array]] = {}

    def place(self, form: Form, steps: Array, *, are_full: bool) -> Sequence[jax.Array]:
        if not are_full or steps[0].size > _MOST_ROWS:
            return place_steps([form], [steps])[0]
        given, count = self._full.setdefault(form, collections.deque()), len(steps)
        oldest = [given.popleft() for _ in range(count * (len(given) >= _AGE + count))]
        masks = oldest if _are_free(oldest) else place_steps([form], [steps])[0]
        given.extend(masks)
        return masks


def _are_free(masks: list[jax.Array]) -> bool:
    """Whether there are masks, and only the list refers to them, as it would to a new object."""
    new = [object()]
    is_unshared = set(map(sys.getrefcount, masks)) == set(map(sys.getrefcount, new))
    return is_unshared and not any(mask.is_deleted() for mask in masks)
