"""Laying this host's rows out, padded, in the arrays that go to its devices."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, final

import numpy as np

from jaxrebatch.devices.batch import HostSide
from jaxrebatch.devices.lanes import Piece, stays_on_host
from jaxrebatch.devices.layout import Layout
from jaxrebatch.devices.target import Target
from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array, Defer, Index
from jaxrebatch.elements.blocks import Columns
from jaxrebatch.elements.lending import owned
from jaxrebatch.elements.ragged import Column, Ragged, join_columns, take_rows
from jaxrebatch.elements.shards import in_shards
from jaxrebatch.elements.tree import Structure

type Slots = Mapping[int, tuple[Index, Index]]


class Sharded(NamedTuple):
    """A ragged leaf: values `[steps, local shards, capacity, ...]`, lengths `[steps, local rows]`."""

    values: Array
    lengths: Array


class Rowless(NamedTuple):
    value: Array


class Staged(NamedTuple):
    """Some steps. Each array has the shape `[steps, local rows, ...]`, and is never written again."""

    structure: Structure
    leaves: list[Array | Sharded | Rowless | None]
    mask: Array
    side: HostSide
    real_rows: int


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive steps in which each of this host's lanes has batches of one form, or has ended."""

    steps: int
    pieces: Mapping[int, Piece]
    layout: Layout
    slots: Slots
    target: Target

    def slice(self, start: int, stop: int) -> Segment:
        if stop - start == self.steps:
            return self
        pieces = {lane: piece.slice(start, stop) for lane, piece in self.pieces.items()}
        return dataclasses.replace(self, steps=stop - start, pieces=pieces)

    def _real_counts(self, piece: Piece) -> Index:
        sizes = piece.global_sizes
        return piece.batches.sizes if sizes is None else self.layout.local_rows.searchsorted(sizes)

    @cached_property
    def mask(self) -> Array:
        mask = arrays.full((self.steps, len(self.layout.local_rows)), self._is_in_place, bool)
        for lane, piece in () if self._is_in_place else self.pieces.items():
            places, offsets = self.slots[lane]
            mask[:, places] = offsets < self._real_counts(piece)[:, None]
        return mask

    @cached_property
    def _is_in_place(self) -> bool:
        """Whether one lane's rows are the local rows as they stand, with no padding."""
        if len(self.slots) != 1 or not self.pieces:
            return False
        (piece,), ((_, offsets),) = self.pieces.values(), self.slots.values()
        width = len(self.layout.local_rows)
        is_full = (
            len(piece.batches.rows) == self.steps * width
            and (self._real_counts(piece) == width).all()
        )
        return bool(width and is_full and offsets[-1] == width - 1)

    def filled(self) -> list[bool]:
        """Which steps have a real row, as far as this host knows."""
        if self._is_in_place:
            return [True] * self.steps
        sizes = [
            p.batches.sizes if p.global_sizes is None else p.global_sizes
            for p in self.pieces.values()
        ]
        return list(map(bool, np.any(sizes, axis=0).tolist())) if sizes else [False] * self.steps

    @cached_property
    def lengths(self) -> dict[str, Array]:
        """For each ragged leaf that goes to the devices, the length of each local row in each step."""
        found: dict[str, Array] = {}
        for lane, piece in self.pieces.items():
            rows, (places, offsets) = piece.batches.rows, self.slots[lane]
            for path, leaf in zip(rows.paths, rows.leaves, strict=True):
                if isinstance(leaf, Ragged) and not stays_on_host(self.target, path, leaf):
                    if path not in found:
                        found[path] = arrays.full(self.mask.shape, 0, np.int32)
                    if self._is_in_place:
                        found[path][:] = leaf.lengths.reshape(self.mask.shape)
                    elif len(leaf):
                        lengths = leaf.lengths.take(
                            piece.batches.offsets[:-1, None] + offsets, mode="clip"
                        )
                        found[path][:, places] = lengths * self.mask[:, places]
        return found

    @property
    def ragged_rows(self) -> int:
        """The rows of one shard of a ragged leaf."""
        return self.layout.shard_rows * self.layout.shards // self.target.count(self.target.axes)

    def by_shard(self, lengths: Array) -> Array:
        return lengths.reshape(self.steps, lengths.shape[1] // self.ragged_rows, self.ragged_rows)

    def steps_within(
        self, most_bytes: int, examples: Callable[[int], Columns], capacities: Mapping[str, int]
    ) -> int:
        """How many steps to stage at once. Padding may make them far larger than their rows."""
        if self._is_in_place and not capacities:
            return self.steps
        blocks = [piece.batches.rows for piece in self.pieces.values()]
        rows = blocks[0] if blocks else examples(min(self.slots, default=0))
        width, step_bytes = len(self.layout.local_rows), 1
        for path, leaf in zip(rows.paths, rows.leaves, strict=True):
            count, shape = width, leaf.shape[1:]
            if path in capacities:
                count, shape = capacities[path] * width // self.ragged_rows, shape[1:]
            step_bytes += count * math.prod(filter(None, shape)) * leaf.dtype.itemsize
        return 1 << max(1, most_bytes // step_bytes).bit_length() - 1

    def _sources(self, examples: Callable[[int], Columns]) -> tuple[list[Columns], Index]:
        """The blocks that local rows come from, and each row's place among all their rows."""
        blocks, base = [], 0
        index = np.empty(self.mask.shape, np.int64)
        for lane, (places, offsets) in self.slots.items():
            piece, spare = self.pieces.get(lane), np.zeros(self.steps, np.int64)
            is_empty = np.ones(self.steps, bool) if piece is None else piece.batches.sizes == 0
            if is_empty.any():
                blocks.append(examples(lane))
                spare += base
                base += 1
            if piece is None:
                index[:, places] = spare[:, None]
                continue
            starts, stops = piece.batches.offsets[:-1] + base, piece.batches.offsets[1:] + base
            # Every holder of these rows pads with the same one: the first of the lane's batch.
            spare = np.where(is_empty, spare, starts if piece.global_sizes is None else stops - 1)
            index[:, places] = np.where(
                self.mask[:, places], starts[:, None] + offsets, spare[:, None]
            )
            blocks.append(piece.batches.rows)
            base += len(piece.batches.rows)
        return blocks or [examples(0)], index

    def stage(
        self,
        examples: Callable[[int], Columns],
        conform: Callable[[Columns], Columns],
        capacities: Mapping[str, int],
        defer: Defer,
    ) -> Staged:
        """`conform` gives rows the agreed shapes. `examples` gives a lane a row to pad with."""
        index = None
        if self._is_in_place:
            blocks = [piece.batches.rows for piece in self.pieces.values()]
        else:
            blocks, index = self._sources(examples)
        blocks = list(map(conform, blocks))
        rowless = next((piece.rowless for piece in self.pieces.values()), {})
        leaves: list[Any] = []
        on_host: dict[str, Column] = {}
        for number, path in enumerate(blocks[0].paths):
            parts = [block.leaves[number] for block in blocks]
            column = rowless.get(number, parts[0] if len(parts) == 1 else join_columns(parts, path))
            if stays_on_host(self.target, path, column):
                on_host[path] = owned(column)
                leaves.append(None)
            elif number in rowless:
                leaves.append(Rowless(np.asarray(column)))
            elif isinstance(column, Ragged):
                leaves.append(self._packed(column, path, index, capacities[path], defer))
            else:
                rows = column if index is None else arrays.gather(column, index.reshape(-1), defer)
                leaves.append(rows.reshape(*self.mask.shape, *column.shape[1:]))
        whole = {blocks[0].paths[number] for number in rowless}
        real_rows = self.mask.size if index is None else int(np.count_nonzero(self.mask))
        side = self._host_side(on_host, whole, index)
        return Staged(blocks[0].structure, leaves, self.mask, side, real_rows)

    def _packed(
        self, column: Ragged, path: str, index: Index | None, capacity: int, defer: Defer
    ) -> Sharded:
        lengths = self.lengths.get(path)
        if lengths is None:
            lengths = np.zeros(self.mask.shape, np.int32)
        rows = column if index is None else column[index[self.mask]]
        counts = self.by_shard(self.mask).sum(axis=2)
        return Sharded(in_shards(rows, counts, capacity, defer), lengths)

    def _host_side(
        self, columns: dict[str, Column], whole: set[str], index: Index | None
    ) -> HostSide:
        layout, reported = self.layout, self.target.reported
        places = None  # Of the reported rows, unless that is all of them.
        if reported != layout.held:
            places = layout.local_rows.searchsorted(layout.rows_of(reported))
        # The mask's memory may become a device's, and be donated.
        real = np.broadcast_to(True, self.mask.shape) if self._is_in_place else self.mask.copy()
        real = real if places is None else real[:, places]
        width, index = self.mask.shape[1], index if columns else None

        def host_columns(step: int) -> dict[str, Column]:
            rows = np.flatnonzero(real[step]) if places is None else places[real[step]]
            rows = rows + step * width if index is None else index[step, rows]
            return {path: x if path in whole else take_rows(x, rows) for path, x in columns.items()}

        return HostSide(
            layout, reported, real, functools.cache(host_columns) if columns else host_columns
        )
