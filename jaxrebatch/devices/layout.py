"""Which rows of the padded global batch a host holds, and which lane fills each. Pure arithmetic."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from jaxrebatch.elements.arrays import Index


def share(total: int, parts: int, part: int) -> int:
    """The size of one of `parts` near-equal parts. The larger ones come first."""
    return total // parts + (part < total % parts)


def share_starts(total: int, parts: int) -> Index:
    numbers = np.arange(parts)
    return numbers * (total // parts) + np.minimum(numbers, total % parts)


def natural_lanes(holders: Sequence[frozenset[int]], microbatches: int) -> int:
    """The fewest equal lanes none of which straddles hosts. `holders` are each shard's hosts."""
    shards = list(holders) * microbatches
    return len(shards) // math.gcd(*(len(list(run)) for _, run in itertools.groupby(shards)))


@dataclasses.dataclass(frozen=True)
class Layout:
    """The rows of a batch, numbered across its microbatches, as one host sees them."""

    size: int  # The rows of a full batch, before padding.
    shards: int
    held: tuple[int, ...]  # This host's shards, ascending.
    microbatches: int = 1
    lanes: int = 1

    @property
    def shard_rows(self) -> int:
        """The rows of one shard in one microbatch."""
        return -(-self.size // (self.shards * self.microbatches))

    @property
    def rows(self) -> int:
        return self.shard_rows * self.shards * self.microbatches

    def rows_of(self, shards: Sequence[int]) -> Index:
        numbers = np.arange(self.microbatches)[:, None] * self.shards + np.array(shards, np.int64)
        return (numbers.reshape(-1, 1) * self.shard_rows + np.arange(self.shard_rows)).reshape(-1)

    @cached_property
    def local_rows(self) -> Index:
        return self.rows_of(self.held)

    def lane_size(self, lane: int) -> int:
        return share(self.size, self.lanes, lane)

    @cached_property
    def lane_slots(self) -> dict[int, tuple[Index, Index]]:
        """For each lane that this host holds rows of: their places among the local rows, and among
        the lane's rows. A lane's padding follows its rows."""
        starts = share_starts(self.rows, self.lanes)
        lanes = starts.searchsorted(self.local_rows, "right") - 1
        places = {lane: np.flatnonzero(lanes == lane) for lane in np.unique(lanes).tolist()}
        return {lane: (at, self.local_rows[at] - starts[lane]) for lane, at in places.items()}
