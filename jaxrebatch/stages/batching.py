"""What a plan knows of the sizes of its batches."""

import dataclasses
import functools
import math
from collections.abc import Collection

import numpy as np

from jaxrebatch.elements.arrays import Index, offsets_of

# A count, `ENDLESS`, or None where it is unknown.
type Length = int | float | None
ENDLESS = math.inf


@dataclasses.dataclass(frozen=True)
class Batching:
    """Says that a stage's elements are batches."""

    sizes: tuple[int, ...]  # The sizes of full batches, in a cycle.
    full: bool = False  # Every batch has `sizes[0]` rows.
    rows: Length = None  # If known, the batches are this many rows, cut in order into `sizes`.
    nonempty: bool = False  # Every batch has a row.
    # With buckets, the padded length that goes with each of `sizes`.
    lengths: tuple[int, ...] = ()

    @property
    def static_size(self) -> int | None:
        return self.sizes[0] if self.full else None

    def reordered(self) -> Batching:
        """What still holds after batches are dropped, repeated or moved."""
        return dataclasses.replace(self, rows=None)

    def resized(self) -> Batching:
        """What still holds after rows are dropped from the batches."""
        return Batching(self.sizes, lengths=self.lengths)

    def mapped(self) -> Batching:
        """What still holds after a function has seen whole batches."""
        return Batching(self.sizes, nonempty=self.nonempty, lengths=self.lengths)

    def full_size(self, rows: int, widths: Collection[int]) -> int:
        """The size of a full batch like one of `rows` rows whose leaves have these `widths`."""
        buckets = [
            (min(abs(width - length) for width in widths), size)
            for length, size in zip(self.lengths, self.sizes, strict=False)
            if size >= rows and widths
        ]
        return min(buckets)[1] if buckets else max(self.sizes)

    @functools.cached_property
    def _offsets(self) -> Index:
        return offsets_of(self.sizes)

    def starts(self, batches: Index) -> Index:
        """The row at which each of `batches` starts, if the rows never end."""
        if len(self.sizes) == 1:
            return batches * self.sizes[0]
        cycles, places = np.divmod(batches, len(self.sizes))
        starts: Index = cycles * self._offsets[-1] + self._offsets[places]
        return starts

    def start(self, batch: int) -> int:
        cycles, place = divmod(batch, len(self.sizes))
        return cycles * sum(self.sizes) + sum(self.sizes[:place])

    def containing(self, rows: Index) -> Index:
        """The batch that holds each of `rows`."""
        cycles, rest = np.divmod(rows, self._offsets[-1])
        batches: Index = cycles * len(self.sizes) + self._offsets.searchsorted(rest, "right") - 1
        return batches

    def complete_batches(self, rows: int) -> int:
        """How many batches `rows` rows fill, with the empty batches that follow the last."""
        return (
            rows // self.sizes[0] if len(self.sizes) == 1 else int(self.containing(np.array(rows)))
        )
