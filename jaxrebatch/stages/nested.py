"""Stages that make a dataset of each element: flat_map and interleave."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, final

import numpy as np

from jaxrebatch.elements.arrays import Index
from jaxrebatch.elements.tree import Tree
from jaxrebatch.stages.batching import Length
from jaxrebatch.stages.combine import group_places, weave
from jaxrebatch.stages.flow import Cursor, Marks, Opening, State, Stream, blame, first_chunk
from jaxrebatch.stages.stage import Probe, Stage


@dataclasses.dataclass(frozen=True)
class _Inner:
    """The open dataset of one outer element."""

    cursor: Cursor
    number: int  # The outer element's position.
    outer: Marks  # At 0, the outer state from which the element can be read again.


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Interleave(Stage):
    """Takes `block_length` elements in turn from `cycle_length` inner datasets."""

    method: str
    make: Callable[[Tree], Stage]
    cycle_length: int
    block_length: int
    workers: int
    shown: dict[str, Any]

    indexed = False
    batching = None
    varies = True
    nests = True

    @property
    def name(self) -> str:
        return self.method

    def arguments(self) -> dict[str, Any]:
        if self.method == "flat_map":
            return {}
        return {"cycle_length": self.cycle_length, "block_length": self.block_length}

    def details(self) -> dict[str, Any]:
        return self.shown

    @cached_property
    def length(self) -> Length:
        return 0 if self.input.length == 0 else None

    def spec(self, probe: Probe) -> Tree:
        return probe(self)

    def first_inner(self, at: Opening) -> Stage | None:
        chunk = first_chunk(at, self.input)
        return chunk and self.make(*chunk.block.elements())

    def _open_next(self, at: Opening, outer: Cursor, state: State | None = None) -> _Inner | None:
        if (chunk := outer.read(1)) is None:
            return None
        make = functools.partial(self.make, *chunk.block.elements())
        cursor = at.open_inner(make, state, at.epoch.branch(1, chunk.first), self.workers)
        return _Inner(cursor, chunk.first, chunk.marks)

    def _reopen(self, at: Opening, slot: State | None) -> _Inner | None:
        if slot is None:
            return None
        outer = at.open(self.input, slot["outer"])
        inner = self._open_next(at, outer, slot["inner"])
        outer.close()
        return inner

    def stream(self, at: Opening) -> Stream:
        outer = at.open(self.input, at.state.get("input"))
        opened = functools.partial(outer.peek(0).marks, 0)
        saved = at.state.get("slots", [None] * self.cycle_length)
        slots = [self._reopen(at, slot) for slot in saved]
        turn, taken = at.state.get("turn", 0), at.state.get("taken", 0)
        upcoming: collections.deque[_Inner] = collections.deque()
        has_more, reach = True, 64
        while has_more or any(slots):
            if slots[turn] is None and has_more:
                # Workers start on the datasets that come next, so that none is waited for.
                while len(upcoming) <= self.workers and len(outer.peek(1).block):
                    upcoming.append(self._open_next(at, outer))  # type: ignore[arg-type]
                if has_more := bool(upcoming):
                    slots[turn] = inner = upcoming.popleft()
                    opened = functools.partial(inner.outer, 1)
                else:
                    outer.check()
            if slots[turn] is None:
                turn = (turn + 1) % self.cycle_length
                continue
            picks = self._picks(slots, turn, taken, min(at.wanted, reach), has_more)
            places = group_places(picks)
            parts = [
                s.cursor.peek(len(places.get(n, ()))) if s else None for n, s in enumerate(slots)
            ]
            blocks = [part.block for n, part in enumerate(parts) if part and n in places]
            block, short = weave(list(places.values()), blocks)
            for number, slot in enumerate(slots):
                if slot and number in places:
                    slot.cursor.advance(int(places[number].searchsorted(len(block))))
            inners = [s and p and (s.outer, p.marks) for s, p in zip(slots, parts, strict=True)]
            yield block, self._marks(opened, inners, picks, taken)
            # Planning far past the end of short datasets would be wasted.
            reach = max(64, 4 * len(block), reach if short is None else 0)
            if short is None:
                turn, taken = self._after(picks, len(block), taken)
            else:
                turn = list(places)[short]
                self._finish(slots[turn])
                slots[turn], turn, taken = None, (turn + 1) % self.cycle_length, 0

    def _finish(self, inner: _Inner | None) -> None:
        assert inner is not None
        try:
            inner.cursor.check()
        except Exception as error:
            blame(error, self.label(), f"the dataset of element {inner.number}")
            raise
        inner.cursor.close()

    def _picks(
        self, slots: Sequence[object], turn: int, taken: int, count: int, has_more: bool
    ) -> Index:
        """The slots of the next `count` elements, if no dataset ends, up to a slot to be filled."""
        cycle = [*range(turn, self.cycle_length), *range(turn)]
        if has_more and not all(slots):
            cycle = cycle[: [slots[number] is None for number in cycle].index(True)]
            count = min(count, len(cycle) * self.block_length - taken)
        filled = np.array([number for number in cycle if slots[number]])
        return filled[np.arange(taken, taken + count) // self.block_length % len(filled)]

    def _after(self, picks: Index, count: int, taken: int) -> tuple[int, int]:
        """Whose turn it is after `count` of `picks`, and how much it has taken in this turn."""
        taken = (taken + count) % self.block_length
        return (int(picks[count - 1]) + (not taken)) % self.cycle_length, taken

    def _marks(
        self, opened: Callable[[], State], inners: Sequence[Any], picks: Index, taken: int
    ) -> Marks:
        def state(k: int) -> State:
            counts = np.bincount(picks[:k], minlength=len(inners)).tolist()
            slots = [
                inner and {"outer": inner[0](0), "inner": inner[1](count)}
                for inner, count in zip(inners, counts, strict=True)
            ]
            turn, in_turn = self._after(picks, k, taken)
            return {"input": opened(), "slots": slots, "turn": turn, "taken": in_turn}

        return state
