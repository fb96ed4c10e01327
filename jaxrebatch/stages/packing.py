"""Packing sequences into rows of one length."""

import bisect
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.elements import arrays, runs
from jaxrebatch.elements.arrays import Index
from jaxrebatch.elements.blocks import EMPTY, Block, Columns, Elements, rebuild
from jaxrebatch.elements.collect import collected
from jaxrebatch.elements.leaves import as_array
from jaxrebatch.elements.packed import Packed
from jaxrebatch.elements.padding import pad_value_for
from jaxrebatch.elements.ragged import Ragged
from jaxrebatch.elements.spec import UNKNOWN, Spec
from jaxrebatch.elements.stacking import SEQUENCES, stack, transpose
from jaxrebatch.elements.tree import (
    Tree,
    by_path,
    check_settings,
    leaf_name,
    path_name,
    setting_for,
)
from jaxrebatch.stages import bins, checks
from jaxrebatch.stages.batch import type_empty_lists
from jaxrebatch.stages.flow import Chunk, Marks, Opening, Stream, replaying, sized_window, windows
from jaxrebatch.stages.padding import shown_values
from jaxrebatch.stages.stage import Probe, Stage, known_spec


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pack(Stage):
    row_length: int | Mapping[str, int]
    strategy: str
    window: int
    overlong: str
    pad_value: Any

    name = "pack"
    self_contained = True
    indexed = False
    batching = None
    length = None

    def __post_init__(self) -> None:
        known_spec(self)

    def arguments(self) -> dict[str, Any]:
        fitting = (
            {"window": self.window, "overlong": self.overlong}
            if self.strategy == "best_fit"
            else {}
        )
        return {
            "length": self.row_length,
            "strategy": self.strategy,
            **fitting,
            "pad_value": shown_values(self.pad_value),
        }

    def _limit(self, path: str, rank: int | None) -> int:
        if rank == 0:
            raise ValueError(
                f"{leaf_name(path)} is a scalar, and a packed row has no place for it. In a map "
                "before pack, drop it, or repeat it for each position of its sequence."
            )
        if not (limit := setting_for(path, self.row_length, 0)):
            raise ValueError(
                f"length= has no entry for {leaf_name(path)}. Give one for every leaf."
            )
        return int(limit)

    def _check_paths(self, paths: Sequence[str]) -> None:
        check_settings(paths, length=self.row_length, pad_value=self.pad_value)

    def spec(self, probe: Probe) -> Tree:
        def packed(keys: Any, spec: Spec) -> Packed:
            limit = self._limit(path_name(keys), None if spec.shape is None else len(spec.shape))
            values = Spec(spec.shape and (limit, *spec.shape[1:]), spec.dtype)
            return Packed(values, Spec((limit,), np.int32), Spec((limit,), np.int32))

        if UNKNOWN in jax.tree.leaves(specs := self.input.spec(probe)):
            return UNKNOWN
        with checks.naming(self.name):
            self._check_paths(list(by_path(specs)))
            return jax.tree.map_with_path(packed, specs)

    def input_unit(self, unit: int) -> int:
        return self.window if self.strategy == "best_fit" else 1

    def stream(self, at: Opening) -> Stream:
        return self._best_fit(at) if self.strategy == "best_fit" else self._concat(at)

    def _sequences(self, at: Opening, chunk: Chunk) -> tuple[Columns, Index, Index]:
        """The chunk as ragged columns, each leaf's lengths, and each leaf's limit."""
        block = chunk.block
        if not isinstance(block, Columns):
            block = Columns.of(stack(block.elements(), SEQUENCES, chunk.first), len(block))
            block = type_empty_lists(at.run, self, block)
        self._check_paths(block.paths)
        if not block.leaves:
            raise ValueError("the element has no leaves. Give it at least one sequence.")
        limits = [
            self._limit(path, x.ndim - 1) for path, x in zip(block.paths, block.leaves, strict=True)
        ]
        block = block.with_ragged(SEQUENCES)
        return (
            block,
            np.array([x.lengths for x in block.leaves if isinstance(x, Ragged)]),
            np.array(limits),
        )

    def _check_aligned(
        self, block: Columns, lengths: Index, limits: Index, first: int, chosen: Any
    ) -> None:
        """Cutting an element keeps its leaves together only if all are cut at the same places."""
        differs = ((lengths != lengths[0]) | (limits != limits[0])[:, None]) & chosen
        if differs.any():
            element, leaf = np.argwhere(differs.T)[0]
            raise ValueError(
                f"cannot cut element {first + element}: {leaf_name(block.paths[0])} has "
                f"{lengths[0, element]} values for rows of {limits[0]}, and "
                f"{leaf_name(block.paths[leaf])} has {lengths[leaf, element]} for rows of "
                f'{limits[leaf]}. Make them equal, or use strategy="best_fit" without splitting.'
            )

    def _best_fit(self, at: Opening) -> Stream:
        source = at.open(self.input, at.state.get("input"))
        while (chunk := windows(source, self.window)) is not None:
            with checks.naming(self.name):
                block, lengths, limits = self._sequences(at, chunk)
                is_overlong = lengths > limits[:, None]
                splits = self.overlong == "split" and bool(is_overlong.any())
                if splits:
                    self._check_aligned(
                        block, lengths, limits, chunk.first, is_overlong.any(axis=0)
                    )
                elif self.overlong == "error" and is_overlong.any():
                    element, leaf = np.argwhere(is_overlong.T)[0]
                    raise ValueError(
                        f"{leaf_name(block.paths[leaf])} has length {lengths[leaf, element]} in "
                        f"element {chunk.first + element}, more than the row's {limits[leaf]}. Give "
                        'a larger length, or overlong="split" or "truncate".'
                    )
                rows = self._fill(block, bins.best_fit(lengths, limits, split=splits), limits)
            marks = replaying(chunk.marks, np.array([0, len(rows)]), np.array([0, len(block)]))
            yield rows, sized_window(marks, len(block), self.window)

    def _concat(self, at: Opening) -> Stream:
        """Only a row's own elements decide its dtype or make it fail, so block sizes do not show."""
        source = at.open(self.input, at.state.get("input"))
        start = at.state.get("offset", 0)  # The values of the first element that are used up.
        count = 1
        while len((chunk := source.peek(count)).block):
            if not isinstance(chunk.block, Columns):
                chunk = chunk._replace(block=collected(chunk.block, SEQUENCES))
            with checks.naming(self.name):
                block, offsets, limits = self._sound_part(at, chunk, start)
                available, limit = int(offsets[-1]) - start, int(limits[0])
                stop = start + available // limit * limit
                if is_last := stop == start and len(chunk.block) < count:
                    source.check()
                    stop += available
                segments = bins.end_to_end(offsets, start, stop, limit, len(limits))
                rows = self._fill(block, segments, limits)
                if isinstance(rows, Columns) and not isinstance(chunk.block, Columns):
                    elements = chunk.block.slice(0, len(block)).elements()
                    rows = _in_own_dtypes(rows, block.paths, elements, segments)
            yield rows, _marks(chunk.marks, offsets, start, stop, limit)
            if is_last:
                return
            source.advance(used := _element_at(offsets, stop))
            start = stop - int(offsets[used])
            estimate = at.wanted * limit * len(block) // max(available, 1) + 1
            count = min(max(estimate, 2), 4 * len(block) + 1) if len(rows) else 2 * count
        source.check()

    def _sound_part(self, at: Opening, chunk: Chunk, start: int) -> tuple[Columns, Index, Index]:
        """The chunk, its offsets and the limits. If it is at fault, only its first row's elements."""

        def first(size: int) -> tuple[Columns, Index, Index]:
            part = chunk._replace(block=chunk.block.slice(0, size))
            block, lengths, limits = self._sequences(at, part)
            self._check_aligned(block, lengths, limits, chunk.first, True)
            return block, arrays.offsets_of(lengths[0]), limits

        def ends_row(size: int) -> bool:
            try:
                _, offsets, limits = first(size)
            except TypeError, ValueError:
                return True
            return bool(offsets[-1] >= start + limits[0])

        with contextlib.suppress(TypeError, ValueError):
            return first(len(chunk.block))
        return first(bisect.bisect_left(range(len(chunk.block)), True, lo=1, key=ends_row))

    def _fill(self, block: Columns, segments: bins.Segments, limits: Index) -> Block:
        """Copies each value to its place."""
        if not len(rows := segments.rows):
            return EMPTY
        count, row_starts = int(rows[-1]) + 1, rows.searchsorted(rows)
        ids = (np.arange(len(rows)) - row_starts + 1).astype(np.int32)
        leaves = []
        for path, leaf, lengths, limit in zip(
            block.paths, block.leaves, segments.lengths, limits.tolist(), strict=True
        ):
            if not isinstance(leaf, Ragged) or isinstance(leaf.values, Ragged):
                raise ValueError(
                    f"{leaf_name(path)} is ragged within an element. Flatten it in a map."
                )
            offsets = arrays.offsets_of(lengths)
            targets = rows * limit + offsets[:-1] - offsets[row_starts]
            sources = (
                (
                    leaf.values,
                    leaf.offsets[segments.elements] + segments.starts,
                    pad_value_for(leaf.values, setting_for(path, self.pad_value, 0), path),
                ),
                (ids.repeat(lengths), offsets[:-1], 0),
                (np.arange(limit, dtype=np.int32), np.zeros_like(lengths), 0),
            )
            parts = []
            for values, starts, padding in sources:
                part = arrays.full((count * limit, *values.shape[1:]), padding, values.dtype)
                runs.copy_runs(part, targets, values, starts, lengths)
                parts.append(part.reshape(count, limit, *values.shape[1:]))
            leaves.append(Packed(*parts))
        return Columns.of(block.structure.unflatten(leaves), count)


def _in_own_dtypes(
    rows: Columns, paths: Sequence[str], elements: list[Tree], segments: bins.Segments
) -> Block:
    """`rows`, which were promoted together, each in the dtypes of the `elements` that it holds."""
    given: dict[str, Sequence[Any]] = {}
    transpose(elements, lambda items, path: given.setdefault(path, items))
    members = np.split(segments.elements, np.flatnonzero(np.diff(segments.rows)) + 1)
    columns: list[Any] = list(rows.leaves)
    for number, path in enumerate(paths):
        parts = [as_array(item, path) for item in given[path]]
        values = columns[3 * number]  # The first of the three leaves of a `Packed`.
        if any(part.size and part.dtype != values.dtype for part in parts):
            dtypes = (arrays.common_dtype([parts[n] for n in own], path) for own in members)
            columns[3 * number] = list(map(np.ndarray.astype, values, dtypes, strict=True))
    is_mixed = any(isinstance(column, list) for column in columns)
    return Elements(rebuild(rows.structure, columns, len(rows))) if is_mixed else rows


def _element_at(offsets: Index, place: int) -> int:
    """The first element that the values before `place` do not use up. An empty one is not."""
    element = int(offsets.searchsorted(place))
    return element - int(offsets[element] > place)


def _marks(marks: Marks, offsets: Index, start: int, stop: int, limit: int) -> Marks:
    def state(k: int) -> dict[str, Any]:
        end = min(start + k * limit, stop)
        element = _element_at(offsets, end)
        return {"input": marks(element), "offset": end - int(offsets[element])}

    return state
