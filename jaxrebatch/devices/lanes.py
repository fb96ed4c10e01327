"""Reading a lane's batches, and checking that they can go on devices."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, final

import numpy as np

from jaxrebatch.devices.target import Target
from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Index
from jaxrebatch.elements.blocks import Batches, Block, Columns, count_rows, join_blocks
from jaxrebatch.elements.ragged import Column, Ragged, is_nested
from jaxrebatch.elements.stacking import as_columns
from jaxrebatch.elements.tree import check_paths, leaf_name
from jaxrebatch.runtime.cursor import StreamCursor
from jaxrebatch.stages import checks
from jaxrebatch.stages.batching import Batching
from jaxrebatch.stages.flow import Marks, blame

# Batches that come as separate elements are joined if that is cheaper than staging each.
_JOIN_BYTES = 1 << 18


@dataclasses.dataclass(frozen=True)
class Piece:
    """A lane's batches for consecutive steps, all of one form, in device dtypes."""

    batches: Batches
    size: int  # Of a full batch like these.
    # Leaves that have no rows, by number. They are `None` among the rows, and there is one step.
    rowless: dict[int, Column] = dataclasses.field(default_factory=dict)
    # The size of each global batch, if `batches` has only this host's rows of it.
    global_sizes: Index | None = None

    def __len__(self) -> int:
        return len(self.batches)

    def slice(self, start: int, stop: int) -> Piece:
        if stop - start == len(self):
            return self
        sizes = None if self.global_sizes is None else self.global_sizes[start:stop]
        return Piece(self.batches.slice(start, stop), self.size, self.rowless, sizes)


def stays_on_host(target: Target, path: str, column: Column) -> bool:
    return column.dtype.kind in "OSUT" or target.keeps_on_host(path)


@final
class Intake:
    """Turns blocks of batches into pieces."""

    def __init__(self, target: Target, batching: Batching) -> None:
        self._target, self._batching = target, batching
        self._checked: set[Any] = set()
        self._rowless: set[str] = set()

    def pieces(self, block: Block) -> Iterator[Piece]:
        """Yields the pieces before a faulty batch, and then raises."""
        if isinstance(block, Batches):
            try:
                yield self._piece(block, {})
                return
            except ValueError, TypeError, OverflowError:
                pass  # One batch at a time finds which it is.
        for batch in block.elements():
            with checks.naming("distribute"):
                piece = self._single(Columns.of(as_columns(batch), 0))
            yield piece

    def _single(self, batch: Columns) -> Piece:
        columns = dict(zip(batch.paths, batch.leaves, strict=True))
        required = {path: leaf for path, leaf in columns.items() if self._target.needs_rows(path)}
        batch.size = count_rows(required or {p: leaf for p, leaf in columns.items() if leaf.ndim})
        self._rowless.update(p for p, leaf in columns.items() if leaf.shape[:1] != (batch.size,))
        rowless = {n: columns[path] for n, path in enumerate(batch.paths) if path in self._rowless}
        for number in rowless:
            rowless[number] = self._for_device(rowless[number], batch.paths[number])
            batch.leaves[number] = np.empty((batch.size, 0), object)
        return self._piece(Batches(batch, np.array([0, batch.size])), rowless)

    def _piece(self, batches: Batches, rowless: dict[int, Column]) -> Piece:
        rows, largest = batches.rows, int(batches.sizes.max())
        if rows.structure not in self._checked:
            check_paths(self._target.specs, rows.paths, "specs=")
            self._checked.add(rows.structure)
        widths = [leaf.shape[1] for leaf in rows.leaves if leaf.ndim > 1 and leaf.shape[1]]
        size = self._batching.full_size(largest, widths)
        if largest > size:
            raise ValueError(
                f"a batch has {largest} rows, more than the full size of {size}. Pass the largest "
                "size as batch_size=."
            )
        return Piece(Batches(rows.map(self._for_device), batches.offsets), size, rowless)

    def _for_device(self, column: Column, path: str) -> Column:
        return column if stays_on_host(self._target, path, column) else for_device(column, path)


def for_device(column: Column, path: str) -> Column:
    """`column` in a dtype that JAX takes as it is."""
    if isinstance(column, Ragged):
        if is_nested(column):
            raise ValueError(
                f"{leaf_name(path)} has more than one ragged level, and devices take one. Make the "
                "inner level dense, or flatten it, in a map."
            )
        if arrays.is_placeable(column.dtype) and arrays.device_dtype(column.dtype) == column.dtype:
            return column  # Its values may not be copied yet.
        return Ragged(for_device(column.values, path), column.offsets)
    if not arrays.is_placeable(column.dtype):
        raise TypeError(
            f"{leaf_name(path)} has dtype {column.dtype}, which JAX lacks. Map it to numbers, or "
            f'keep it off the devices with specs={{"{path}": jr.HOST}}.'
        )
    return arrays.narrow(column, path)


@final
@dataclasses.dataclass(eq=False)
class Lane:
    """An open lane."""

    cursor: StreamCursor
    intake: Intake
    global_sizes: Callable[[int, int], Index] | None = None
    example: Columns | None = None  # Its first row, to pad with where it has none.
    error: Exception | None = None  # What comes after the pieces of the last `peek`.

    def peek(self, count: int) -> tuple[list[Piece], Marks]:
        """The next `count` batches, which `cursor.available` has promised, or those before an error."""
        block, first, marks = self.cursor.peek(count)
        pieces: list[Piece] = []
        self.error = None
        try:
            if not count:
                self.cursor.check()
            try:
                pieces.extend(self.intake.pieces(block))
            except Exception as error:
                raise blame(
                    error, "distribute", f"batch {first + len(pieces)}"
                ) from error.__cause__
        except Exception as error:
            self.error = error
        pieces = _joined(pieces)
        if self.global_sizes is not None and pieces:
            sizes = self.global_sizes(first, count)
            bounds = itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0))
            pieces = [
                dataclasses.replace(piece, global_sizes=sizes[start:stop])
                for piece, (start, stop) in zip(pieces, bounds, strict=True)
            ]
        if self.example is None:
            rows = (piece.batches.rows for piece in pieces if len(piece.batches.rows))
            self.example = next((block.take(np.zeros(1, np.int64)) for block in rows), None)
        return pieces, marks


def _joined(pieces: list[Piece]) -> list[Piece]:
    def form(piece: Piece) -> object:
        is_small = not piece.rowless and piece.batches.nbytes() < _JOIN_BYTES
        return (piece.size, piece.batches.rows.signature()) if is_small else object()

    joined = []
    for _, alike in itertools.groupby(pieces, form) if len(pieces) > 1 else [(None, pieces)]:
        group = list(alike)
        batches = join_blocks([piece.batches for piece in group])
        joined += (
            [Piece(batches, group[0].size, group[0].rowless)]
            if isinstance(batches, Batches)
            else group
        )
    return joined
