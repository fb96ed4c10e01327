"""Calling a cheap NumPy function on parts of a block that fit in the processor's cache.

Such a function is bound by memory. In the cache its temporaries, and our copies of its input and
its result, cost a fraction.
"""

import math
import time
from collections.abc import Callable
from typing import Any, final

import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.blocks import Columns
from jaxrebatch.elements.tree import Structure, Tree, flatten

_PART_BYTES = 1 << 20  # Of the input and the result together.
# A function that takes longer gains little, and may have a cost for each call.
_QUICK_SECONDS = 0.0005
_TRIALS = 4


class UnlikePartsError(Exception):
    """A part's result has another form than earlier ones. From then on, blocks stay whole."""


@final
class Parts:
    """What the calls so far have shown of a function."""

    def __init__(self) -> None:
        self._form: Columns | None = None  # A result without its rows.
        self._part_rows = 0
        self._trials, self._quickest = 0, math.inf

    @property
    def _pays(self) -> bool:
        return self._trials < _TRIALS or self._quickest < _QUICK_SECONDS

    def learn(self, rows: Columns, result: Tree) -> None:
        """Takes note of a checked result for `rows`."""
        leaves, structure = _flatten(result)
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
        start = 0
        while start < len(rows):
            part, began = slice(start, start + size), time.perf_counter()
            given = [leaf[part].copy() if copies else leaf[part] for leaf in rows.leaves]
            leaves, structure = _flatten(fn(rows.structure.unflatten(given)))
            if (start := start + size) <= len(rows):
                self._quickest = min(self._quickest, time.perf_counter() - began)
                self._trials += 1
            places = [column[part] for column in results]
            if structure != form.structure or not all(map(_fits, leaves, places)):
                self._trials, self._quickest = _TRIALS, math.inf
                raise UnlikePartsError
            for place in reversed(places):  # Once freed, its memory serves the next part.
                place[...] = leaves.pop()
            size = size if self._pays else len(rows)
        return Columns(form.structure, list(results), len(rows))


def _flatten(result: Tree) -> tuple[list[Any], Structure]:
    return flatten(result, lambda node: isinstance(node, list))


def _is_numeric(leaf: object) -> bool:
    return type(leaf) is np.ndarray and arrays.is_placeable(leaf.dtype)


def _fits(leaf: object, place: arrays.Array) -> bool:
    return type(leaf) is np.ndarray and (leaf.shape, leaf.dtype) == (place.shape, place.dtype)
