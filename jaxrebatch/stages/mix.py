"""Mixing datasets in fixed shares. The order computed here is part of the checkpoint format."""

import bisect
import dataclasses
import heapq
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, final

import numpy as np

from jaxrebatch.elements.arrays import Index
from jaxrebatch.elements.blocks import Block
from jaxrebatch.elements.tree import Tree
from jaxrebatch.stages.batching import ENDLESS, Length
from jaxrebatch.stages.calls import with_ragged
from jaxrebatch.stages.combine import (
    Merge,
    group_places,
    read_from_each,
    weave,
)
from jaxrebatch.stages.flow import Marks, Opening, Pending, Rows, Run, State, Stream
from jaxrebatch.stages.randomness import derive, scramble, words

# Positions are scaled as floats, which are exact enough up to here.
_FAR = 2**50


@dataclasses.dataclass(frozen=True)
class _Fork:
    """Sends `share` of its positions to `light`, evenly spread, and the others to `heavy`."""

    light: _Schedule
    heavy: _Schedule
    share: float
    key: int

    def light_before(self, positions: Index) -> Index:
        # The jitter keeps a period of the mix from lining up with a period of a later stage.
        due = positions * self.share
        whole = due.astype(np.int64)
        jitter = scramble(words(whole) + words(self.key)) >> 40
        counts: Index = whole + (due - whole >= 0.3 + jitter * (0.4 / 2**24))
        return counts


# A Huffman tree over the inputs' numbers. Each level is off by under one element, and counts for
# less the higher it is, so every share holds to about one element.
type _Schedule = _Fork | int


def _schedule(weights: Mapping[int, float], seed: int) -> _Schedule:
    heap: list[tuple[float, int, _Schedule]] = [
        (w, number, number) for number, w in weights.items()
    ]
    heapq.heapify(heap)
    while len(heap) > 1:
        (light, number, first), (heavy, _, second) = heapq.heappop(heap), heapq.heappop(heap)
        key = int(derive(seed, len(heap))[0])
        heapq.heappush(
            heap, (light + heavy, number, _Fork(first, second, light / (light + heavy), key))
        )
    return heap[0][2]


def _locate(schedule: _Schedule, positions: Index) -> tuple[Index, Index]:
    """The input that each position draws from, and how often it was drawn from before."""
    if isinstance(schedule, int) or not len(positions):
        return np.full_like(positions, schedule if len(positions) else 0), positions
    before = schedule.light_before(positions)
    is_light = schedule.light_before(positions + 1) > before
    light, heavy = np.flatnonzero(is_light), np.flatnonzero(~is_light)
    picks, draws = np.empty_like(positions), np.empty_like(positions)
    picks[light], draws[light] = _locate(schedule.light, before[light])
    picks[heavy], draws[heavy] = _locate(schedule.heavy, (positions - before)[heavy])
    return picks, draws


def _counts(schedule: _Schedule, position: int) -> dict[int, int]:
    """How many of the first `position` elements each input gives."""
    if isinstance(schedule, int):
        return {schedule: position}
    light = int(schedule.light_before(np.array([position]))[0])
    return _counts(schedule.light, light) | _counts(schedule.heavy, position - light)


@dataclasses.dataclass(frozen=True)
class _Phase:
    """A stretch in which the same inputs are drawn from."""

    start: int
    schedule: _Schedule
    drawn: Index  # From each input, before the phase.


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mix(Merge):
    weights: tuple[float, ...]
    seed: int
    stop: str

    name = "mix"

    def arguments(self) -> dict[str, Any]:
        return {"weights": list(self.weights), "seed": self.seed, "stop": self.stop}

    def _schedule(self, ended: Sequence[int]) -> _Schedule | None:
        weights = {n: w for n, w in enumerate(self.weights) if w and n not in ended}
        over = not weights or (ended and self.stop == "first")
        return None if over else _schedule(weights, self.seed)

    @cached_property
    def _phases(self) -> tuple[list[_Phase], Length]:
        """The phases of a mix of inputs whose lengths are known, and its length."""
        lengths = [stage.length or 0 for stage in self.inputs]
        phases: list[_Phase] = []
        ended: list[int] = []
        start, drawn = 0, np.zeros(len(lengths), np.int64)
        while (schedule := self._schedule(ended)) is not None:
            phases.append(phase := _Phase(start, schedule, drawn.copy()))

            def overdrawn(position: int, phase: _Phase = phase) -> bool:
                counts = _counts(phase.schedule, position + 1)
                return any(phase.drawn[n] + count > lengths[n] for n, count in counts.items())

            size = bisect.bisect_left(range(_FAR), True, key=overdrawn)
            if size == _FAR:
                return phases, ENDLESS
            for number, count in _counts(schedule, size).items():
                drawn[number] += count
            ended.append(int(_locate(schedule, np.array([size]))[0][0]))
            start += size
        return phases, start

    @cached_property
    def length(self) -> Length:
        return None if any(stage.length is None for stage in self.inputs) else self._phases[1]

    @cached_property
    def may_be_endless(self) -> bool:
        endless = [s.may_be_endless for s, w in zip(self.inputs, self.weights, strict=True) if w]
        return all(endless) if self.stop == "first" else any(endless)

    def read(self, run: Run, rows: Rows) -> Pending:
        phases, _ = self._phases
        picks, draws = np.empty_like(rows.index), np.empty_like(rows.index)
        numbers = np.searchsorted([phase.start for phase in phases], rows.index, "right") - 1
        for number, chosen in group_places(numbers).items():
            phase = phases[number]
            picked, drawn = _locate(phase.schedule, rows.index[chosen] - phase.start)
            picks[chosen], draws[chosen] = picked, drawn + phase.drawn[picked]
        merged = read_from_each(run, self, picks, rows.at(draws))
        return merged.then(lambda block: self._checked(run, block, picks))

    def _checked(self, run: Run, block: Block, picks: Index) -> Block:
        """Compares the outer form of each input's first element with those seen before."""
        forms = run.memo(self).setdefault("forms", {})
        if len(forms) < len(self.inputs):
            for number, places in group_places(picks[: len(block)]).items():
                (element,) = block.slice(places[0], places[0] + 1).elements()
                forms.setdefault(number, form := _outer_form(element))
                if (odd := next((n for n in forms if not forms[n] & form), None)) is not None:
                    raise ValueError(
                        f"mix: the inputs differ in structure: input {odd} has {sorted(forms[odd])}, "
                        f"input {number} has {sorted(form)}. Map them to one structure first."
                    )
        return with_ragged(block, self.ragged)

    def stream(self, at: Opening) -> Stream:
        states = at.state.get("inputs", [None] * len(self.inputs))
        sources = list(map(at.open, self.inputs, states, strict=True))
        start, ended = at.state.get("phase", 0), at.state.get("ended", [])
        schedule = self._schedule(ended)
        while schedule is not None:
            picks, _ = _locate(schedule, np.arange(at.wanted) + (at.position - start))
            places = group_places(picks)
            parts = [source.peek(len(places.get(n, ()))) for n, source in enumerate(sources)]
            block, short = weave(list(places.values()), [parts[n].block for n in places])
            for number, chosen in places.items():
                sources[number].advance(int(chosen.searchsorted(len(block))))
            marks = _marks([part.marks for part in parts], picks, start, ended)
            yield self._checked(at.run, block, picks), marks
            if short is not None:
                number = list(places)[short]
                sources[number].check()
                start, ended = at.position, [*ended, number]
                schedule = self._schedule(ended)


def _marks(inputs: Sequence[Marks], picks: Index, phase: int, ended: list[int]) -> Marks:
    def state(k: int) -> State:
        counts = np.bincount(picks[:k], minlength=len(inputs)).tolist()
        states = [marks(count) for marks, count in zip(inputs, counts, strict=True)]
        return {"inputs": states, "phase": phase, "ended": list(ended)}

    return state


def _outer_form(element: Tree) -> frozenset[str]:
    if isinstance(element, Mapping) and element:
        return frozenset(f"key {key!r}" for key in element)
    return frozenset({f"a tuple of {len(element)}" if isinstance(element, tuple) else "one value"})
