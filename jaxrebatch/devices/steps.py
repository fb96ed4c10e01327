"""From staged steps to the batches that a loader delivers."""

from typing import NamedTuple

from jaxrebatch.devices.groups import place_steps
from jaxrebatch.devices.masks import Masks
from jaxrebatch.devices.placement import Form, assembler
from jaxrebatch.devices.rounds import Ready
from jaxrebatch.elements.arrays import Array
from jaxrebatch.runtime.iterator import Delivery


class Steps(NamedTuple):
    """Staged steps, with their arrays in the order in which they are placed."""

    ready: Ready
    arrays: list[tuple[Form, Array]]

    @property
    def size(self) -> int:
        return len(self.ready.staged.mask)

    @property
    def nbytes(self) -> int:
        return sum(steps.nbytes for _, steps in self.arrays)

    def place(self, start: int, stop: int, masks: Masks) -> Delivery:
        staged, states, capacities = self.ready
        forms, groups = [f for f, _ in self.arrays], [x[start:stop] for _, x in self.arrays]
        mask = masks.place(forms[0], groups[0], are_full=staged.real_rows == staged.mask.size)
        placed = [mask, *place_steps(forms[1:], groups[1:])]
        batches = list(
            map(assembler(staged), zip(*placed, strict=True), range(start, stop), strict=True)
        )
        return Delivery(batches, lambda k: states(start + k), capacities)
