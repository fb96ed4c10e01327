"""Dividing files into parts of equal weight. The parts are part of the checkpoint format."""

import itertools
import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxrebatch.elements.arrays import Index

# Whole files are dealt if the heaviest part is within this factor of the lightest.
_BALANCED = Fraction(21, 20)
# Gives an empty file a place in some part, and next to no weight.
_SCALE = 1 << 20
_GOLDEN = np.uint32(0x9E3779B9)


class Span(NamedTuple):
    """The stretch of a file between two fractions of its length."""

    number: int
    start: Fraction = Fraction(0)
    stop: Fraction = Fraction(1)

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.stop == 1

    def within(self, length: int) -> tuple[int, int]:
        return math.ceil(self.start * length), math.ceil(self.stop * length)

    def dealt(self, first: int, count: int) -> Index:
        """For a file of unknown length: which of `count` records from `first` on are this span's.

        Multiples of the golden ratio fall evenly into every interval, however few they are.
        """
        places = (np.arange(first, first + count).astype(np.uint32) * _GOLDEN).astype(np.int64)
        start, stop = self.within(1 << 32)
        return np.flatnonzero((start <= places) & (places < stop))


def balanced_spans(
    weights: Sequence[int], kinds: Sequence[Hashable], part: int, count: int
) -> list[Span]:
    """One of `count` parts, in file order. Only weights of one kind are compared."""
    spans = []
    for kind in set(kinds):
        numbers = [number for number, other in enumerate(kinds) if other == kind]
        own = _spans([max(weights[number] * _SCALE, 1) for number in numbers], part, count)
        spans += [span._replace(number=numbers[span.number]) for span in own]
    return sorted(spans)


def _spans(weights: list[int], part: int, count: int) -> list[Span]:
    loads = [sum(weights[first::count]) for first in range(count)]
    if max(loads) <= _BALANCED * min(loads):
        return [Span(number) for number in range(part, len(weights), count)]
    # With the files laid end to end, a part is one stretch, and shares two files at most.
    bounds = [0, *itertools.accumulate(weight * count for weight in weights)]
    start, stop = part * sum(weights), (part + 1) * sum(weights)
    return [
        Span(number, *(Fraction(x - low, high - low) for x in (max(start, low), min(stop, high))))
        for number, (low, high) in enumerate(itertools.pairwise(bounds))
        if low < stop and start < high
    ]
