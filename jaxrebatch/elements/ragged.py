"""Rows of different lengths, stored back to back on the host."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from jaxrebatch.elements import arrays, runs
from jaxrebatch.elements.arrays import Array, Index
from jaxrebatch.elements.leaves import as_array, join_rows
from jaxrebatch.elements.padding import pad_value_for


class Ragged:
    """Rows of different lengths: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    Build one with `from_rows`, `from_lengths` or `from_offsets`. It is one leaf of a pytree.

    >>> rows = jr.Ragged.from_rows([[1, 2, 3], [], [4]])
    >>> rows.lengths, rows.values
    (array([3, 0, 1]), array([1, 2, 3, 4]))
    >>> rows[[2, 0]].to_list()
    [[4], [1, 2, 3]]
    """

    __slots__ = ("offsets", "values")

    def __init__(self, values: Column, offsets: Index) -> None:
        self.values = values
        self.offsets = offsets

    @classmethod
    def from_offsets(cls, values: ArrayLike | Ragged, offsets: ArrayLike) -> Ragged:
        """Rows between `offsets`, which rise from 0 to `len(values)`. The values are not copied.

        >>> jr.Ragged.from_offsets([1, 2, 3], [0, 2, 3])
        Ragged([[1, 2], [3]], dtype=int64)
        """
        column, bounds = _as_values(values), _as_integers(offsets, "offsets")
        if not len(bounds) or bounds[0] != 0 or bounds[-1] != len(column):
            raise ValueError(
                f"Ragged: the offsets are {bounds}, but there are {len(column)} values. Give one "
                "offset more than there are rows, starting at 0 and ending at len(values)."
            )
        if len(falls := np.flatnonzero(bounds[1:] < bounds[:-1])):
            raise ValueError(
                f"Ragged: the offsets fall from {bounds[falls[0]]} to {bounds[falls[0] + 1]} at "
                f"row {falls[0]}. Give offsets that never decrease."
            )
        return cls(column, bounds)

    @classmethod
    def from_lengths(cls, values: ArrayLike | Ragged, lengths: ArrayLike) -> Ragged:
        """Rows of the given `lengths`, which add up to `len(values)`. The values are not copied.

        >>> jr.Ragged.from_lengths([1, 2, 3], [2, 0, 1])
        Ragged([[1, 2], [], [3]], dtype=int64)
        """
        column, counts = _as_values(values), _as_integers(lengths, "lengths")
        if (counts < 0).any() or (counts > len(column)).any() or counts.sum() != len(column):
            raise ValueError(
                f"Ragged: the lengths are {counts}, but there are {len(column)} values. Give "
                "lengths of 0 or more that add up to len(values)."
            )
        return cls(column, arrays.offsets_of(counts))

    @classmethod
    def from_rows(cls, rows: Iterable[ArrayLike | Ragged]) -> Ragged:
        """Copies `rows`, which differ in their first dimension. `Ragged` rows make a nested one.

        >>> jr.Ragged.from_rows([["a"], ["b", "c"]]).lengths
        array([1, 2])
        """
        return stack_rows(list(rows), "")

    @property
    def _store(self) -> Column:
        """The column in which the rows lie."""
        return self.values

    @property
    def _starts(self) -> Index:
        return self.offsets[:-1]

    @property
    def lengths(self) -> Index:
        """The length of each row."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the values."""
        return self._store.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The number of rows, `None` for each ragged dimension, then the trailing dimensions."""
        return (len(self), None, *self._store.shape[1:])

    @property
    def ndim(self) -> int:
        """The number of dimensions, ragged ones included."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the values and offsets take."""
        return self.values.nbytes + self.offsets.nbytes

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Column]:
        values = self.values
        return (values[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist()))

    @overload
    def __getitem__(self, rows: int | np.integer[Any]) -> Column: ...
    @overload
    def __getitem__(self, rows: slice | Sequence[int] | Array) -> Ragged: ...
    def __getitem__(self, rows: Any) -> Column:
        if isinstance(rows, int | np.integer):
            if not -len(self) <= rows < len(self):
                raise IndexError(f"Ragged: row {rows} is out of range for {len(self)} rows.")
            row = int(rows) % len(self)
            return self.values[self.offsets[row] : self.offsets[row + 1]]
        if isinstance(rows, tuple):
            raise TypeError("Ragged is indexed by rows only. Use truncate(n) or to_dense().")
        if isinstance(rows, slice) and rows.step in (None, 1):
            start, stop, _ = rows.indices(len(self))
            return self._slice(start, max(start, stop))
        return self._chosen(rows)

    def _slice(self, start: int, stop: int) -> Ragged:
        bounds = self.offsets[start : stop + 1]
        return Ragged(self.values[bounds[0] : bounds[-1]], bounds - bounds[0])

    def _spans(self, rows: Any) -> tuple[Index, Index]:
        """Where each of `rows` starts in the store, and its length."""
        starts = self._starts[rows]
        return starts, self.offsets[1:][rows] - starts

    def _chosen(self, rows: Any, defer: arrays.Defer | None = None) -> Ragged:
        return self._runs(*self._spans(rows), defer)

    def _runs(self, starts: Index, lengths: Index, defer: arrays.Defer | None = None) -> Ragged:
        offsets, source = arrays.offsets_of(lengths), self._store
        if isinstance(source, Ragged):
            return Ragged(source._chosen(arrays.runs(starts, lengths), defer), offsets)
        values = arrays.empty((int(offsets[-1]), *source.shape[1:]), source.dtype)
        runs.copy_runs(values, offsets[:-1], source, starts, lengths, defer)
        return Ragged(values, offsets)

    def _followed_by(self, others: Sequence[Ragged], path: str) -> Ragged:
        parts = [self, *others]
        values = [part.values for part in parts if len(part.values)] or [self.values]
        lengths = np.concatenate([part.lengths for part in parts])
        return Ragged(join_columns(values, path), arrays.offsets_of(lengths))

    def _values_at(self, index: Index) -> Array:
        return np.asarray(self.values[index])

    def _copy_groups(self, target: Array, bounds: Index, defer: arrays.Defer) -> None:
        """Copies the rows between each two `bounds` to the start of a row of `target`."""
        runs.copy_into_rows(target, np.asarray(self.values), self.offsets[bounds])

    def with_values(self, values: ArrayLike | Ragged) -> Ragged:
        """The same rows with other values, one for each of the old ones.

        >>> rows = jr.Ragged.from_rows([[1, 2], [3]])
        >>> rows.with_values(rows.values * 10).to_list()
        [[10, 20], [30]]
        """
        column = _as_values(values)
        if len(column) != len(self.values):
            raise ValueError(
                f"Ragged.with_values: got {len(column)} values for rows that hold "
                f"{len(self.values)}. Give one value for each old one, or use from_lengths."
            )
        return Ragged(column, self.offsets)

    def truncate(self, length: int) -> Ragged:
        """The first `length` values of each row.

        >>> jr.Ragged.from_rows([[1, 2, 3], [4]]).truncate(2).to_list()
        [[1, 2], [4]]
        """
        if operator.index(length) < 0:
            raise ValueError(f"Ragged.truncate: length is {length}. Give 0 or more.")
        return self._runs(self._starts, np.minimum(self.lengths, length))

    def to_list(self) -> list[Any]:
        """The rows as nested lists.

        >>> jr.Ragged.from_lengths([1, 2, 3], [1, 2]).to_list()
        [[1], [2, 3]]
        """
        values = self.values.to_list() if isinstance(self.values, Ragged) else self.values.tolist()
        return [values[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]

    def to_dense(self, length: int | None = None, pad_value: Any = 0) -> Array:
        """The rows padded to `length`, by default that of the longest. A longer row is an error.

        >>> jr.Ragged.from_rows([[1, 2], [3]]).to_dense(3)
        array([[1, 2, 0],
               [3, 0, 0]])
        """
        return self._dense(length, pad_value)

    def _dense(
        self, length: int | None, pad_value: Any, defer: arrays.Defer | None = None
    ) -> Array:
        values, lengths = self._store, self.lengths
        if isinstance(values, Ragged):
            values = values.to_dense(pad_value=pad_value)
        longest = int(lengths.max(initial=0))
        length = longest if length is None else length
        if length < longest:
            raise ValueError(
                f"Ragged.to_dense: a row has {longest} values, more than length={length}. Give a "
                f"larger length, or call truncate({length}) first."
            )
        padding = pad_value_for(values, pad_value, "")
        dense = arrays.full((len(self) * length, *values.shape[1:]), padding, values.dtype)
        runs.copy_runs(dense, np.arange(len(self)) * length, values, self._starts, lengths, defer)
        return dense.reshape(len(self), length, *values.shape[1:])

    def copy(self) -> Ragged:
        """A copy that shares no memory with this one.

        >>> rows = jr.Ragged.from_rows([[1], []])
        >>> rows.copy() == rows
        True
        """
        return Ragged(copy_column(self.values), self.offsets.copy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise TypeError("a Ragged is not an array. Use its to_dense(), to_list() or values.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ragged) and self.to_list() == other.to_list()

    def __repr__(self) -> str:
        if self.nbytes > 1024:
            return f"Ragged(shape={self.shape}, values={len(self.values)}, dtype={self.dtype})"
        return f"Ragged({self.to_list()}, dtype={self.dtype})"


type Column = Array | Ragged


def _as_values(values: Any) -> Column:
    if isinstance(values, Ragged):
        return values
    array = as_array(values, "")
    if not array.ndim:
        raise ValueError("Ragged: the values are a scalar. Give an array of all rows' values.")
    return array


def _as_integers(numbers: ArrayLike, argument: str) -> Index:
    array = np.asarray(numbers)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"Ragged: the {argument} have shape {array.shape} and dtype {array.dtype}. "
            "Give one dimension of integers."
        )
    return array.astype(np.int64, copy=False)


def as_ragged(column: Column) -> Ragged:
    """A column whose second dimension is taken as ragged."""
    if isinstance(column, Ragged):
        return column
    rows, length, *rest = column.shape
    return Ragged(column.reshape(rows * length, *rest), np.arange(rows + 1) * length)


def flat_values(column: Column) -> Array:
    """The array in which the values below all ragged levels lie."""
    return flat_values(column._store) if isinstance(column, Ragged) else column


def is_nested(column: Column) -> bool:
    return isinstance(column, Ragged) and isinstance(column._store, Ragged)


def padded(rows: Ragged, length: int, pad_value: Any, defer: arrays.Defer) -> Array:
    return rows._dense(length, pad_value, defer)


def take_rows(column: Column, index: Index, defer: arrays.Defer | None = None) -> Column:
    if isinstance(column, Ragged):
        return column._chosen(index, defer)
    return arrays.gather(column, index, defer)


def copy_column(column: Column, defer: arrays.Defer | None = None) -> Column:
    return column.copy() if isinstance(column, Ragged) else arrays.copy(column, defer)


def join_columns(columns: Sequence[Column], path: str = "") -> Column:
    """A fresh column of all rows of `columns`. It is ragged if any of them is."""
    dense = [column for column in columns if not isinstance(column, Ragged)]
    if len(dense) == len(columns):
        return arrays.join(dense, path)
    first, *others = map(as_ragged, columns)
    return first._followed_by(others, path)


def stack_rows(rows: Sequence[Any], path: str, first: int = 0) -> Ragged:
    """`rows` as a ragged column. Errors count elements from `first`."""
    if any(isinstance(row, Ragged) for row in rows):
        nested = [row if isinstance(row, Ragged) else stack_rows(row, path) for row in rows]
        return Ragged(join_columns(nested, path), arrays.offsets_of([len(row) for row in rows]))
    values = join_rows(rows, path, first)
    return Ragged(values, arrays.offsets_of(list(map(len, rows))))
