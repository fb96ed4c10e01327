"""Shuffling, in full or in consecutive windows."""

import dataclasses
import functools
from functools import cached_property
from typing import Any, final

import numpy as np

from jaxrebatch.elements.arrays import Index
from jaxrebatch.elements.chosen import choose
from jaxrebatch.stages.batching import ENDLESS, Length
from jaxrebatch.stages.flow import (
    Opening,
    Rows,
    Run,
    Stream,
    chunks,
    following,
    replaying,
    sized_window,
    windows,
)
from jaxrebatch.stages.randomness import derive_in_runs, for_rows, permute, shared
from jaxrebatch.stages.stage import MAX_LENGTH, Stage

# The window in which later epochs shuffle a selection from a stream, if its shuffle had none.
_SELECTION_WINDOW = 1024
_LEAST_AHEAD, _AHEAD, _MOST_KEPT = 1 << 12, 1 << 16, 1 << 20
_POSITIONS_PER_CALL = 2048  # Permuting these takes about as long as a call for a single one.


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Shuffle(Stage):
    seed: int
    buffer_size: int | None
    each_epoch: bool
    # Follows a take, skip or shard. It pins the order before them to that of the first epoch, so
    # that they always select the same elements, and shuffles those in every later epoch.
    after_selection: bool = False

    only_chooses = True

    def __post_init__(self) -> None:
        if self.buffer_size is None and (not self.indexed or self.may_be_endless):
            streams = (stage.name for stage in self.input.walk() if not stage.indexed)
            cause = "it is endless" if self.indexed else f"{next(streams)} makes it a stream"
            raise ValueError(
                f"shuffle: a full shuffle needs finite, indexed input, and {cause}. Pass "
                "buffer_size=, or shuffle earlier in the pipeline."
            )

    @property
    def name(self) -> str:
        return "reshuffle" if self.after_selection else "shuffle"

    @property
    def hidden(self) -> bool:
        return self.after_selection

    def arguments(self) -> dict[str, Any]:
        window = {} if self.buffer_size is None else {"buffer_size": self.buffer_size}
        return {"seed": self.seed, **window, **({} if self.each_epoch else {"reshuffle": False})}

    @cached_property
    def reshuffle(self) -> tuple[int, int | None] | None:
        is_own = self.each_epoch and not self.after_selection
        return (self.seed, self.buffer_size) if is_own else self.input.reshuffle

    @cached_property
    def varies(self) -> bool:
        return (self.input.input if self.after_selection else self.input).varies

    @property
    def keeps_prefix(self) -> bool:
        return self.buffer_size is not None or self.after_selection

    def consumed(self, count: int) -> int:
        size = self.buffer_size or MAX_LENGTH
        return int(min(-(-count // size) * size, self.length or 0))

    def choose(self, run: Run, rows: Rows) -> list[Rows]:
        if not self.after_selection:
            return [rows.at(self._order_ahead(run, rows))]
        if not self.input.reshuffle:  # The inner plans that might have shuffled are in a cache.
            return [rows]
        positions, is_later = rows.positions, rows.epoch.order != 0
        if is_later.all():
            positions = self._order_ahead(run, rows)
        elif is_later.any():
            positions = np.where(is_later, self._order(rows, self.length), rows.index)
        return [Rows(positions, rows.epoch.pinned())]

    def _order_ahead(self, run: Run, rows: Rows) -> Index:
        """Permutes ahead of the reader, since each call has a fixed cost."""
        if not (span := rows.span):
            return self._order(rows, self.length)
        memo, epoch = run.memo(self), rows.epoch.order.item()
        known_epoch, known, order, jumps = memo.get("ahead", (None, range(0), None, 0))
        if epoch != known_epoch or span[0] not in known or span[-1] not in known:
            goes_on = span.start == 0 or known.start <= span.start <= known.stop
            if epoch != known_epoch:
                jumps = 0
            elif not goes_on:
                jumps += 1
            ahead = min(max(4 * len(known), _LEAST_AHEAD), _AHEAD) if goes_on else 0
            known = self._worth_permuting(span, ahead, jumps)
            order = self._order(rows.at(known), self.length)
            memo["ahead"] = (epoch, known, order, jumps)
        part: Index = order[span.start - known.start : span.stop - known.start]
        return part

    def _worth_permuting(self, span: range, ahead: int, jumps: int) -> range:
        """Everything, once a reader's `jumps` have cost as much as that. Or else from `span` on."""
        length = self.length or 0
        if length <= min(jumps * _POSITIONS_PER_CALL, _MOST_KEPT):
            return range(int(length))
        return range(span.start, int(min(span.start + max(ahead, len(span)), length)))

    def _order(self, rows: Rows, length: Length, first_window: int = 0) -> Index:
        """The input positions of `rows`, among `length` elements."""
        assert length is not None
        size = int(min(self.buffer_size or ENDLESS, length))
        window = np.zeros(1, np.int64) if size == length else shared(rows.index // size)
        # The selection's order must not repeat that of the shuffle whose seed it borrows.
        epoch = rows.epoch.order if self.each_epoch else 0
        key = derive_in_runs(self.seed, self.after_selection, epoch, window + first_window)
        if size == length:
            return permute(rows.positions, size, key)
        start = window * size
        place, is_short = rows.index - start, start + size > length
        if not is_short.any():
            return start + permute(place, size, key)
        is_short = np.broadcast_to(is_short, place.shape)
        for chosen, count in ((~is_short, size), (is_short, int(length) % size)):
            if chosen.any():
                place[chosen] = permute(place[chosen], count, for_rows(key, chosen))
        return start + place

    def _is_shuffled(self, at: Opening) -> bool:
        """Whether the selection is one of shuffled elements. Inner plans show it only when made."""
        inner = (stage.first_inner(at) for stage in self.input.walk())
        return bool(self.input.reshuffle) or any(plan and plan.reshuffle for plan in inner)

    def input_unit(self, unit: int) -> int:
        return 1 if self.after_selection else self.buffer_size or 1

    def stream(self, at: Opening) -> Stream:
        assert self.buffer_size is not None
        size = self.buffer_size
        epoch = at.epoch.pinned() if self.after_selection else at.epoch
        source = at.open(self.input, at.state.get("input"), epoch)
        if self.after_selection and not (at.epoch.order.any() and self._is_shuffled(at)):
            yield from ((chunk.block, following(chunk.marks)) for chunk in chunks(source, at))
            return
        while (chunk := windows(source, size, -(-at.wanted // size))) is not None:
            count = len(chunk.block)
            order = self._order(Rows(range(count), at.epoch), count, chunk.first // size)
            bounds = np.append(np.arange(0, count, size), count)
            marks = sized_window(replaying(chunk.marks, bounds, bounds), count, size)
            block, chunk = at.run.copy(functools.partial(choose, chunk.block, order)), None
            yield block, marks


def keep_selection(selection: Stage) -> Stage:
    """Has a take, skip or shard of shuffled elements choose the same ones in every epoch."""
    source = selection.input
    may_be_shuffled = source.reshuffle or (
        not source.indexed and any(s.nests for s in source.walk())
    )
    if not may_be_shuffled or source.batching or selection.may_be_endless or selection.transparent:
        return selection
    seed, buffer_size = source.reshuffle or (0, None)
    if buffer_size is None and not selection.indexed:
        buffer_size = _SELECTION_WINDOW
    return Shuffle((selection,), seed, buffer_size, each_epoch=True, after_selection=True)
