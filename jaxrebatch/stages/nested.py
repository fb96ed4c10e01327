"""Stages that make a dataset of each element: flat_map and interleave."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Generator, Sequence
from functools import cached_property
from typing import Any, NoReturn, final

import numpy as np

from jaxrebatch.elements.arrays import Index, offsets_of
from jaxrebatch.elements.blocks import Block, Columns, join_blocks
from jaxrebatch.elements.collect import same
from jaxrebatch.elements.columns import gather_rows
from jaxrebatch.elements.tree import Tree
from jaxrebatch.stages.batch import STACK, Batch
from jaxrebatch.stages.batching import Length
from jaxrebatch.stages.combine import group_places, weave
from jaxrebatch.stages.flow import Cursor, Marks, Opening, State, Stream, blame, first_chunk
from jaxrebatch.stages.sources import InMemory
from jaxrebatch.stages.stage import Probe, Stage

# Opening a dataset takes longer than copying this much of one that is in memory.
_SHORT_LENGTH, _SHORT_BYTES = 1024, 1 << 16
_MOST_JOINED = 64

type _Make = Callable[[], Stage]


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

    def _open_next(
        self, at: Opening, outer: Cursor, state: State | None = None, made: _Make | None = None
    ) -> _Inner | None:
        if (chunk := outer.read(1)) is None:
            return None
        make = made or functools.partial(self.make, *chunk.block.elements())
        cursor = at.open_inner(make, state, at.epoch.branch(1, chunk.first), self.workers)
        return _Inner(cursor, chunk.first, chunk.marks)

    def _reopen(self, at: Opening, slot: State | None) -> _Inner | None:
        if slot is None:
            return None
        outer = at.open(self.input, slot["outer"])
        inner = self._open_next(at, outer, slot["inner"])
        outer.close()
        return inner

    def _short_ones(
        self, at: Opening, outer: Cursor
    ) -> Generator[tuple[Block, Marks], None, _Make | None]:
        """Joins the next datasets, for as long as they are short and in memory, without opening them.

        The function must not run twice, so this returns what it made of the element that is next.
        """
        reach, made = 1, None
        while made is None and len((chunk := outer.peek(min(reach, outer.at_hand() or 1))).block):
            parts: list[Block] = []
            missing = at.wanted
            for element in chunk.block.elements():
                try:
                    block = _all_of(plan := self.make(element))
                except Exception as error:
                    made = functools.partial(_fail, error)
                    break
                if block is None:
                    made = functools.partial(same, plan)
                    break
                parts.append(block)
                if (missing := missing - len(block)) <= 0:
                    break
            outer.advance(len(parts))
            reach = min(2 * len(parts), _MOST_JOINED)
            if parts:
                yield join_blocks(parts), _in_turn(chunk.marks, offsets_of(list(map(len, parts))))
        return made

    def stream(self, at: Opening) -> Stream:
        outer = at.open(self.input, at.state.get("input"))
        opened = functools.partial(outer.peek(0).marks, 0)
        saved = at.state.get("slots", [None] * self.cycle_length)
        slots = [self._reopen(at, slot) for slot in saved]
        turn, taken = at.state.get("turn", 0), at.state.get("taken", 0)
        upcoming: collections.deque[_Inner] = collections.deque()
        has_more, reach = True, 64
        is_in_turn = self.cycle_length == self.block_length == 1 and not self.workers
        while has_more or any(slots):
            if slots[turn] is None and has_more:
                made = (yield from self._short_ones(at, outer)) if is_in_turn else None
                # Workers start on the datasets that come next, so that none is waited for.
                while len(upcoming) <= self.workers and len(outer.peek(1).block):
                    upcoming.append(self._open_next(at, outer, made=made))  # type: ignore[arg-type]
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


def _all_of(plan: Stage) -> Block | None:
    """A copy of the elements of a short plan in memory, or of its batches. None for any other."""
    if isinstance(plan, InMemory):
        is_short = len(plan.block) <= _SHORT_LENGTH and plan.block.nbytes() <= _SHORT_BYTES
        return gather_rows(plan.block, range(len(plan.block))) if is_short else None
    if isinstance(plan, Batch) and plan.assembler == STACK:
        if isinstance(rows := _all_of(plan.input), Columns):
            return plan.cut(rows)
    return None


def _fail(error: Exception) -> NoReturn:
    raise error


def _in_turn(outer: Marks, offsets: Index) -> Marks:
    """The states that opening each dataset would give. Their elements lie between `offsets`."""

    def state(k: int) -> State:
        number = int(offsets.searchsorted(k)) - 1
        slot = {"outer": outer(number), "inner": {"count": k - int(offsets[number])}}
        return {"input": outer(number + 1), "slots": [slot], "turn": 0, "taken": 0}

    return state
