"""Records of one size, between a header and a footer."""

import dataclasses
import math
from functools import cached_property
from typing import Any, final

import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array, Index
from jaxrebatch.elements.blocks import Columns
from jaxrebatch.elements.spec import Spec
from jaxrebatch.elements.tree import Tree
from jaxrebatch.io.paths import File
from jaxrebatch.io.reader import Place, Reader, Records
from jaxrebatch.io.spans import Span
from jaxrebatch.io.window import window_on
from jaxrebatch.stages import checks
from jaxrebatch.stages.batching import Length
from jaxrebatch.stages.flow import Opening, Outcome, Pending, Rows, Run
from jaxrebatch.stages.stage import Probe

# Reading through a gap of this many bytes costs about as much as another read.
_GAP_BYTES = 1 << 13
_ALL_GAPS_BYTES = 1 << 24  # Of one block.
_STRETCH_BYTES = 1 << 26  # One system call cannot read much more than a record's limit.


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReadFixedLength(Reader):
    record_bytes: int
    header_bytes: int
    footer_bytes: int

    name = "read_fixed_length"

    def __post_init__(self) -> None:
        with checks.naming(self.name):
            _ = self.weights  # Checks each size that is known.

    def format_arguments(self) -> dict[str, Any]:
        names = ("record_bytes", "header_bytes", "footer_bytes")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def spec(self, probe: Probe) -> Tree:
        return Spec((self.record_bytes,), np.uint8)

    @cached_property
    def weights(self) -> tuple[int, ...]:
        return tuple(f.size if f.compression else self._count(f, f.size) for f in self.files)

    @cached_property
    def indexed(self) -> bool:
        return self.share is None and not any(file.compression for file in self.files)

    @cached_property
    def length(self) -> Length:
        return sum(self.weights) if self.indexed else None

    @cached_property
    def _firsts(self) -> Index:
        return arrays.offsets_of(self.weights)

    def _count(self, file: File, size: int) -> int:
        count, rest = divmod(size - self.header_bytes - self.footer_bytes, self.record_bytes)
        if count < 0 or rest:
            raise ValueError(
                f"{file.url} holds {size} bytes, which are not header_bytes={self.header_bytes}, "
                f"whole records of record_bytes={self.record_bytes} and footer_bytes="
                f"{self.footer_bytes}. Correct those sizes, or replace the file if it is cut."
            )
        return count

    def records(self, file: File, span: Span, place: Place, at: Opening) -> Records:
        size = self.record_bytes
        first, last = (
            (0, math.inf) if file.compression else span.within(self._count(file, file.size))
        )
        start = self.header_bytes + first * size if place.offset is None else place.offset
        stop = self.header_bytes + last * size
        with window_on(file) as window:
            window.seek(start)
            while window.offset < stop:
                # The last bytes wait until it is clear that they are not the footer.
                ready = min(len(window.data) - self.footer_bytes, stop - window.offset)
                if (count := int(ready) // size) > 0:
                    rows = arrays.empty((count, size), np.uint8)
                    rows[:] = np.frombuffer(window.data, np.uint8, count * size).reshape(
                        count, size
                    )
                    yield Columns.of(rows, count), window.offset + np.arange(1, count + 1) * size
                    window.consume(count * size, count)
                elif not window.extend(at.wanted):
                    self._count(file, window.offset + len(window.data))
                    return

    def read(self, run: Run, rows: Rows) -> Pending:
        return Pending(lambda: self._gather(rows.index))

    def _gather(self, index: Index) -> Outcome:
        order = np.argsort(index, kind="stable")
        ordered = index[order]
        numbers, starts = np.unique(
            self._firsts.searchsorted(ordered, "right") - 1, return_index=True
        )
        gap = min(_GAP_BYTES, _ALL_GAPS_BYTES // (len(index) or 1)) // self.record_bytes + 1
        parts, where = [np.empty((0, self.record_bytes), np.uint8)], np.empty_like(index)
        fetched, good, failure = 0, len(index), None
        for number, start, stop in zip(numbers, starts, [*starts[1:], len(index)], strict=False):
            places, records = order[start:stop], ordered[start:stop] - self._firsts[number]
            try:
                with checks.naming(self.name):
                    part, within = self._fetch(self.files[number], records, gap)
            except Exception as error:
                if places.min() < good:
                    good, failure = int(places.min()), error
            else:
                parts.append(part)
                where[places], fetched = fetched + within, fetched + len(part)
        rows = parts[-1] if len(parts) <= 2 else arrays.join(parts)
        if len(rows) != good or not np.array_equal(where[:good], np.arange(good)):
            rows = arrays.gather(rows, where[:good])
        return Outcome(Columns.of(rows, good), failure)

    def _fetch(self, file: File, records: Index, gap: int) -> tuple[Array, Index]:
        """Rows, and where the sorted `records` are in them. Those within `gap` are read together."""
        size = self.record_bytes
        stretches = records * size // _STRETCH_BYTES
        breaks = np.flatnonzero((np.diff(records) > gap) | (np.diff(stretches) > 0)) + 1
        bounds = np.concatenate([[0], breaks, [len(records)]])
        firsts, stops = records[bounds[:-1]], records[bounds[1:] - 1] + 1
        data = file.read_ranges(self.header_bytes + firsts * size, (stops - firsts) * size)
        shifts = arrays.offsets_of(stops - firsts)[:-1] - firsts
        return data.reshape(-1, size), records + shifts.repeat(np.diff(bounds))
