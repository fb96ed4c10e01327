"""Calling a cheap NumPy function on parts of a block that fit in the processor's cache.

Such a function is bound by memory. In the cache its temporaries, and our copies of its input and
its result, cost a fraction.
"""

import math
import time
from collections.abc import Callable
from typing import final

import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.blocks import Columns
from jaxrebatch.elements.tree import Structure, Tree, flatten

_PART_BYTES = 3 << 18  # Of the input and the result together.
# A function that takes longer gains little, and may have a cost for each call.
_QUICK_SECONDS = 0.0005
_TRIALS = 4
# Larger parts need the GIL less often, which wins where the outer cache is quick. So each multiple
# is timed on some blocks, and its best time counts.
_MULTIPLES, _TIMED_BLOCKS = (1, 2, 4), 9


class UnlikePartsError(Exception):
    """A part's result has another form than earlier ones. From then on, blocks stay whole."""


@final
class Parts:
    """What the calls so far have shown of a function."""

    def __init__(self) -> None:
        self._form: Columns | None = None  # A result without its rows.
        self._part_rows = 0
        self._trials, self._quickest = 0, math.inf
        self._row_seconds: dict[int, list[float]] = {multiple: [] for multiple in _MULTIPLES}

    @property
    def _pays(self) -> bool:
        return self._trials < _TRIALS or self._quickest < _QUICK_SECONDS

    def _multiple(self) -> int:
        timings = self._row_seconds
        least_timed = min(timings, key=lambda multiple: len(timings[multiple]))
        if len(timings[least_timed]) < _TIMED_BLOCKS:
            return least_timed if self._trials >= _TRIALS else 1
        return min(timings, key=lambda multiple: min(timings[multiple]))

    def learn(self, rows: Columns, result: Tree) -> None:
        """Takes note of a checked result for `rows`."""
        leaves, structure = flatten(result, lambda node: isinstance(node, list))
        if not len(rows) or not leaves or not all(map(_is_numeric, [*rows.leaves, *leaves])):
            self._form = None
            return
        nbytes = rows.nbytes() + sum(leaf.nbytes for leaf in leaves)
        self._part_rows = max(1, _PART_BYTES * len(rows) // max(nbytes, 1))
        self._form = Columns(structure, [leaf[:0].copy() for leaf in leaves], 0)

    def call(self, fn: Callable[[Tree], Tree], rows: Columns, *, copies: bool) -> Columns | None:
        """A copy of `fn` of `rows`, or of `copies` of them. None if one call on all is better."""
        form, size = self._form, self._part_rows
        if form is None or not self._pays or len(rows) < 2 * size:
            return None
        if not all(map(_is_numeric, rows.leaves)):
            return None
        results = [arrays.empty((len(rows), *x.shape[1:]), x.dtype) for x in form.leaves]
        start, count, unflatten = 0, len(rows), rows.structure.unflatten
        multiple, first_began = self._multiple(), time.perf_counter()
        size *= multiple
        while start < count:
            part, began = slice(start, start + size), time.perf_counter()
            result = fn(unflatten([x[part].copy() if copies else x[part] for x in rows.leaves]))
            if not _write(result, form.structure, results, part):
                self._trials, self._quickest = _TRIALS, math.inf
                raise UnlikePartsError
            del result  # The next part gets its memory, which is in the cache.
            if (start := start + size) <= count and self._trials < _TRIALS:
                self._quickest = min(self._quickest, time.perf_counter() - began)
                self._trials += 1
                size = size if self._pays else count
        if len(timings := self._row_seconds[multiple]) < _TIMED_BLOCKS:
            timings.append((time.perf_counter() - first_began) / count)
        return Columns(form.structure, list(results), count)


def _write(result: Tree, structure: Structure, columns: list[arrays.Array], part: slice) -> bool:
    """Whether `result` has the form of that `part` of the `columns`, and so has been written."""
    try:
        leaves = structure.flatten_up_to(result)
    except ValueError:
        return False
    for column, leaf in zip(columns, leaves, strict=True):
        place = column[part]
        if type(leaf) is not np.ndarray or leaf.shape != place.shape or leaf.dtype != place.dtype:
            return False
        place[...] = leaf
    return True


def _is_numeric(leaf: object) -> bool:
    return type(leaf) is np.ndarray and arrays.is_placeable(leaf.dtype)
