"""Several sequences in one row."""

from typing import Any, NamedTuple


class Packed(NamedTuple):
    """A leaf after `Dataset.pack`. `segment_ids` count a row's sequences from 1, and are 0 in
    padding. `positions` count from 0 in each segment.

    >>> next(iter(jr.from_elements([[5, 6], [7]]).pack(4)))  # doctest: +NORMALIZE_WHITESPACE
    Packed(values=array([5, 6, 7, 0]), segment_ids=array([1, 1, 2, 0], dtype=int32),
           positions=array([0, 1, 0, 0], dtype=int32))
    """

    values: Any
    segment_ids: Any
    positions: Any
