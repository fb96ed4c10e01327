"""How many steps a loader reads and places at once, going by how fast its loop takes them."""

import math
from typing import final

from jaxrebatch.devices.groups import MOST_STEPS, group_steps
from jaxrebatch.devices.steps import Steps
from jaxrebatch.runtime.pacing import HANDOVER_SECONDS, Hurry

_BRIEF_SECONDS = 0.002  # A pass that is read in less is not worth a thread of its own.
_PLACING_SECONDS = 50e-6  # Of one array.
_READ_STEPS = (MOST_STEPS, MOST_STEPS // 2)


@final
class Pace:
    """What a loader has seen of its loop and its reads, in this pass and earlier ones."""

    def __init__(self) -> None:
        self.is_hurried = False
        self.to_read = 1
        self.last_pass_seconds = math.inf  # That all its reading took.
        self.has_read = False
        self._arrays = 1
        self._hurry = Hurry(after_steps=4)

    @property
    def passes_are_brief(self) -> bool:
        return self.last_pass_seconds < _BRIEF_SECONDS

    @property
    def _placing_seconds(self) -> float:
        """Roughly what a step costs when another thread places it and hands it over."""
        return HANDOVER_SECONDS + _PLACING_SECONDS * self._arrays

    def to_place(self, prefetch: int) -> int:
        return group_steps(self._arrays - 1) if self.is_hurried else prefetch  # Less the mask.

    def record_loop(self, seconds: float, steps: int, waited: float = 0.0) -> None:
        """The loop had `waited` for `steps`, and came back for more after `seconds`."""
        quick = steps * self._placing_seconds
        # While it is starved, our own threads hold the GIL and make it look slower than it is.
        self._hurry.record(steps, was_quick=seconds < max(quick, min(waited, 4 * quick)))
        self.is_hurried = bool(self._hurry)

    def record_read(self, steps: Steps, seconds: float, most_bytes: int) -> None:
        """A hurried loop gets whole groups read, if they are cheap and within `most_bytes`."""
        self._arrays, self.has_read = len(steps.arrays), True
        is_cheap = seconds < 2 * steps.size * self._placing_seconds
        fitting = (n for n in _READ_STEPS if steps.nbytes * n <= steps.size * most_bytes)
        self.to_read = next(fitting, 1) if self.is_hurried and is_cheap else 1
