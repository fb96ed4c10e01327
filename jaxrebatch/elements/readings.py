"""Rows that were read from a source, kept to tell later whether it has changed."""

from typing import NamedTuple

import numpy as np

from jaxrebatch.elements.arrays import Index
from jaxrebatch.elements.blocks import Columns
from jaxrebatch.elements.columns import gather_rows
from jaxrebatch.elements.ragged import Column, Ragged


class Reading(NamedTuple):
    source: Columns
    positions: Index | range
    rows: Columns

    @classmethod
    def of_all(cls, source: Columns) -> Reading:
        return cls(source, range(len(source)), gather_rows(source, range(len(source))))

    def still_holds(self) -> bool:
        """Whether reading again gives the same bits. Objects other than text never do."""
        again = gather_rows(self.source, self.positions)
        return all(map(_are_identical, again.leaves, self.rows.leaves, strict=True))


def _are_identical(one: Column, other: Column) -> bool:
    if isinstance(one, Ragged) and isinstance(other, Ragged):
        pairs = ((one.offsets, other.offsets), (one.values, other.values))
        return all(_are_identical(*pair) for pair in pairs)
    assert isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if not one.dtype.hasobject:
        return one.tobytes() == other.tobytes()
    ours, theirs = one.ravel().tolist(), other.ravel().tolist()
    return {str, bytes}.issuperset(map(type, ours + theirs)) and ours == theirs
