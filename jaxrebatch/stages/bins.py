"""Planning packed rows from lengths alone. The plans are part of the checkpoint format."""

import bisect
from typing import NamedTuple

import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Index


class Segments(NamedTuple):
    """The parts of elements that fill some rows, in the order in which they lie there."""

    rows: Index
    elements: Index
    starts: Index  # Within the element.
    lengths: Index  # One line for each leaf.


def best_fit(lengths: Index, limits: Index, *, split: bool) -> Segments:
    """Puts the longest first, each in the fullest row that it fits. Longer ones are split or cut."""
    limit = limits[:, None]
    parts: Index = lengths.max(axis=0).clip(max=1)
    if split:
        parts = np.maximum(parts, -(-lengths[0] // limits[0]))
    elements = np.arange(len(parts)).repeat(parts)
    starts = arrays.runs(np.zeros_like(parts), parts) * limits[0]
    lengths = np.minimum(lengths[:, elements] - starts, limit)
    order = np.argsort(-(lengths / limit).max(axis=0), kind="stable")
    rows = _assign(lengths[:, order], limits)
    in_rows = np.argsort(rows, kind="stable")
    order = order[in_rows]
    return Segments(rows[in_rows], elements[order], starts[order], lengths[:, order])


def _assign(lengths: Index, limits: Index) -> Index:
    # Rows are ranked by their room in the leaf that fills up first. Leaves like it add nothing.
    main = int((lengths.sum(axis=1) / limits).argmax())
    limit, sizes = int(limits[main]), lengths[main].tolist()
    others = [
        (int(other_limit), other.tolist(), [0] * len(sizes))
        for other_limit, other in zip(limits, lengths, strict=True)
        if other_limit < limit or (other > lengths[main]).any()
    ]
    scale, smallest = len(sizes), min(sizes, default=0)
    ranked: list[int] = []  # room * scale + row, ascending.
    rows, opened = [], 0
    for item, size in enumerate(sizes):
        place = bisect.bisect_left(ranked, size * scale)
        while others and place < len(ranked):
            if all(used[ranked[place] % scale] + need[item] <= most for most, need, used in others):
                break
            place += 1
        if place < len(ranked):
            room, row = divmod(ranked.pop(place), scale)
        else:
            room, row, opened = limit, opened, opened + 1
        if room - size >= smallest:
            bisect.insort(ranked, (room - size) * scale + row)
        for _, need, used in others:
            used[row] += need[item]
        rows.append(row)
    return np.array(rows, np.int64)


def end_to_end(offsets: Index, start: int, stop: int, limit: int, leaves: int) -> Segments:
    """Cuts the values from `start` to `stop`, of elements that begin at `offsets`, into rows."""
    inside = offsets[(offsets > start) & (offsets < stop)]
    cuts = np.union1d(np.arange(start, stop, limit), inside)
    elements = offsets.searchsorted(cuts, "right") - 1
    lengths = np.tile(np.diff(cuts, append=stop), (leaves, 1))
    return Segments((cuts - start) // limit, elements, cuts - offsets[elements], lengths)
