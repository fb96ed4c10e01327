"""Ragged rows that are chosen but not yet copied, so that they can go straight to their place."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeGuard, final

import numpy as np

from jaxrebatch.elements import arrays, runs
from jaxrebatch.elements.arrays import Array, Index
from jaxrebatch.elements.ragged import Column, Ragged, is_nested


def can_lend(column: Column) -> TypeGuard[Ragged]:
    is_flat = isinstance(column, Ragged) and not is_nested(column)
    return is_flat and arrays.is_placeable(column.dtype)


def lent(column: Ragged, rows: Index | range) -> Ragged:
    """`column[rows]` without a copy. No user may get it: the source could change under it."""
    chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
    return _Lent(column.values, *column._spans(chosen))


def owned(column: Column) -> Column:
    return Ragged(column.values, column.offsets) if isinstance(column, _Lent) else column


@final
class _Lent(Ragged):
    """Its rows lie apart in a source's values. Asking for its own `values` copies them."""

    def __init__(self, source: Any, starts: Index, lengths: Index) -> None:
        self._source, self._source_starts = source, starts
        self.offsets = arrays.offsets_of(lengths)

    @property
    def _store(self) -> Any:
        return self._source

    @property
    def _starts(self) -> Index:
        return self._source_starts

    @cached_property
    def values(self) -> Column:  # type: ignore[override]
        return super()._runs(self._starts, self.lengths).values

    @property
    def nbytes(self) -> int:
        return int(self.offsets[-1]) * int(self._source[:1].nbytes) + self.offsets.nbytes

    def _spans(self, rows: Any) -> tuple[Index, Index]:
        return self._starts[rows], self.offsets[1:][rows] - self.offsets[:-1][rows]

    def _slice(self, start: int, stop: int) -> Ragged:
        return self if stop - start == len(self) else self._chosen(slice(start, stop))

    def _runs(self, starts: Index, lengths: Index, defer: arrays.Defer | None = None) -> Ragged:
        return _Lent(self._source, starts, lengths)

    def _followed_by(self, others: Sequence[Ragged], path: str) -> Ragged:
        if any(other._store is not self._source for other in others):
            return super()._followed_by(others, path)
        spans = zip(*((part._starts, part.lengths) for part in (self, *others)), strict=True)
        return _Lent(self._source, *map(np.concatenate, spans))

    def _values_at(self, index: Index) -> Array:
        rows = self.offsets.searchsorted(index, "right") - 1
        return np.asarray(self._source[self._starts[rows] + index - self.offsets[rows]])

    def _copy_groups(self, target: Array, bounds: Index, defer: arrays.Defer) -> None:
        shifts = np.arange(len(target)) * target.shape[1] - self.offsets[bounds[:-1]]
        places = self.offsets[:-1] + shifts.repeat(np.diff(bounds))
        flat = target.reshape(len(target) * target.shape[1], *target.shape[2:])
        runs.copy_runs(flat, places, self._source, self._starts, self.lengths, defer)
