"""Stages that choose elements by position: take, skip, shard and repeat."""

import dataclasses
from functools import cached_property
from typing import Any, final

import numpy as np

from jaxrebatch.stages.batching import ENDLESS, Length
from jaxrebatch.stages.flow import Opening, Rows, Run, Stream, chunks, following
from jaxrebatch.stages.randomness import shared
from jaxrebatch.stages.stage import MAX_LENGTH, Stage, checked_length

# Where chance decides what a repetition holds, an empty one does not show that all are empty.
_EMPTY_REPETITIONS = 100
_WORTH_A_SPAN = 1 << 13  # Many shorter repetitions are read faster with an epoch for each row.


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Select(Stage):
    """The elements `[start:stop:step]`. A negative `start` only shifts their positions."""

    method: str
    start: int = 0
    stop: int | None = None
    step: int = 1

    counts_elements = True
    only_chooses = True

    @property
    def name(self) -> str:
        return self.method

    @property
    def hidden(self) -> bool:
        return self.method == "slice"

    def arguments(self) -> dict[str, Any]:
        if self.method == "shard":
            return {"num_shards": self.step, "index": self.start}
        return {"n": self.start if self.stop is None else self.stop}

    @cached_property
    def length(self) -> Length:
        available = 0 if self.stop == 0 else self.input.length
        if available is None:
            return None
        stop = available if self.stop is None else min(self.stop, available)
        return ENDLESS if stop == ENDLESS else max(0, -((self.start - int(stop)) // self.step))

    @cached_property
    def may_be_endless(self) -> bool:
        return self.stop is None and self.input.may_be_endless

    @property
    def is_noop(self) -> bool:
        keeps_all = self.start == 0 and self.length == self.input.length != ENDLESS
        return self.transparent or (self.indexed and keeps_all)

    @property
    def transparent(self) -> bool:
        return (self.start, self.stop, self.step) == (0, None, 1)

    def consumed(self, count: int) -> int:
        return self.start + (count - 1) * self.step + 1 if count else 0

    def choose(self, run: Run, rows: Rows) -> list[Rows]:
        spread = rows if self.step == 1 else rows.at(rows.index * self.step)
        return [spread.shifted(self.start)]

    def stream(self, at: Opening) -> Stream:
        source = at.open(self.input, at.state if self.transparent else at.state.get("input"))
        while self.stop is None or source.position < self.stop:
            wanted = max(self.start - source.position, 0) + at.wanted * self.step
            if self.stop is not None:
                wanted = min(wanted, self.stop - source.position)
            if (chunk := source.read(min(wanted, max(at.wanted, 1024)))) is None:
                return
            first = max(self.start - chunk.first, (self.start - chunk.first) % self.step)
            size = len(chunk.block)
            if self.step == 1:
                block = chunk.block.slice(min(first, size), size)
            else:
                block = chunk.block.take(np.arange(first, size, self.step))
            consumed = range(first + 1, size + 1, self.step)
            yield block, chunk.marks if self.transparent else following(chunk.marks, consumed)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Repeat(Stage):
    count: int | None

    name = "repeat"
    ignores_order = True
    only_chooses = True

    def __post_init__(self) -> None:
        checked_length(self, self.length)

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}

    @cached_property
    def length(self) -> Length:
        length = self.input.length
        if self.count == 0 or length == 0:
            return 0
        return None if length is None else length * (self.count or ENDLESS)

    @cached_property
    def may_be_endless(self) -> bool:
        return self.length != 0 and (self.count is None or self.input.may_be_endless)

    @property
    def is_noop(self) -> bool:
        # Even one repetition gives what is before it a new epoch.
        return self.count == 1 and self.indexed and not self.reshuffle and not self.varies

    def choose(self, run: Run, rows: Rows) -> list[Rows]:
        length, span = int(min(self.input.length or 1, MAX_LENGTH)), rows.span
        if not span or (length < _WORTH_A_SPAN and span[-1] // length > span[0] // length + 1):
            repetition = shared(rows.index // length)
            return [Rows(rows.index - repetition * length, rows.epoch.repetition(repetition))]
        return [
            Rows(
                range(max(span.start - n * length, 0), min(span.stop - n * length, length)),
                rows.epoch.repetition(n),
            )
            for n in range(span[0] // length, span[-1] // length + 1)
        ]

    def stream(self, at: Opening) -> Stream:
        repetition, state = at.state.get("repetition", 0), at.state.get("input")
        empty_in_a_row = 0
        while self.count is None or repetition < self.count:
            source = at.open(self.input, state, at.epoch.repetition(repetition))
            for chunk in chunks(source, at):
                yield chunk.block, following(chunk.marks, repetition=repetition)
            source.close()
            empty_in_a_row = 0 if source.position else empty_in_a_row + 1
            if empty_in_a_row and not self.varies:
                return
            if empty_in_a_row == _EMPTY_REPETITIONS + self.rotation and self.count is None:
                return
            repetition, state = repetition + 1, None
