"""Stages that hand groups of elements to the user as datasets: window and group_by_window."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, final

import numpy as np

from jaxrebatch.elements.blocks import Block, Elements, join_blocks
from jaxrebatch.elements.columns import gather_rows
from jaxrebatch.elements.spec import Spec
from jaxrebatch.elements.tree import Tree
from jaxrebatch.stages.batching import ENDLESS, Length
from jaxrebatch.stages.calls import Call
from jaxrebatch.stages.flow import (
    Chunk,
    Marks,
    Opening,
    State,
    Stream,
    blame,
    chunks,
    first_chunk,
)
from jaxrebatch.stages.sources import InMemory
from jaxrebatch.stages.stage import Probe, Stage

_WINDOWS_BYTES = 1 << 20


def _as_plan(stage: Stage, window: Block) -> Stage:
    batching = stage.input.batching
    return InMemory((), "window", window, batching and batching.reordered())


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Window(Stage):
    size: int
    shift: int
    stride: int
    drop_remainder: bool
    as_dataset: Callable[[Stage], object]

    name = "window"
    indexed = False
    batching = None
    counts_elements = True

    def arguments(self) -> dict[str, Any]:
        names = ("size", "shift", "stride", "drop_remainder")
        return {name: getattr(self, name) for name in names}

    @property
    def _span(self) -> int:
        return (self.size - 1) * self.stride + 1

    def _count(self, elements: int, *, whole: bool) -> int:
        return max(0, (elements - (self._span if whole else 1)) // self.shift + 1)

    @cached_property
    def length(self) -> Length:
        length = self.input.length
        if length is None or length == ENDLESS:
            return length
        return self._count(int(length), whole=self.drop_remainder)

    def spec(self, probe: Probe) -> Tree:
        return Spec((), object)

    def stream(self, at: Opening) -> Stream:
        source = at.open(self.input, at.state.get("input"))
        most = 1  # The runtime cannot see how much a dataset holds, so the limit is set here.
        while True:
            wanted = min(at.wanted, most)
            block, _, marks = source.peek((wanted - 1) * self.shift + self._span)
            if not (count := self._count(len(block), whole=True)):
                source.check()
                if self.drop_remainder or not len(block):
                    return
                count = 1
            window_bytes = block.nbytes() * max(self._span, self.shift) // len(block)
            most, datasets = max(1, _WINDOWS_BYTES // max(window_bytes, 1024)), []
            for start in range(0, count * self.shift, self.shift):
                index = np.arange(start, min(start + self._span, len(block)), self.stride)
                datasets.append(self.as_dataset(_as_plan(self, gather_rows(block, index))))
            yield Elements(datasets), self._marks(marks)
            source.advance(len(source.peek(count * self.shift).block))

    def _marks(self, marks: Marks) -> Marks:
        # The elements between two windows may not have been read yet.
        return lambda k: {"input": marks((k - 1) * self.shift), "skip": 1}


@dataclasses.dataclass(eq=False)
class _Span:
    """Where a group lies in the input. Marks keep these, without the group's elements."""

    first: int
    before: Callable[[], State]  # The input's state before the first element.
    done_at: float = math.inf


@dataclasses.dataclass(eq=False)
class _Open:
    span: _Span
    room: int
    pieces: list[Block] = dataclasses.field(default_factory=list)
    places: list[int] = dataclasses.field(default_factory=list)  # In the current chunk.


@dataclasses.dataclass(frozen=True)
class Place:
    """Where the input stood when a group was finished."""

    span: _Span
    seen: int
    after: Callable[[], State]  # The input's state at `seen`.
    others: Sequence[_Span]

    def state(self, *, again: bool) -> State:
        """The state from which `groups` gives the later groups, and with `again` this one too."""
        done_at = self.span.done_at + (not again)
        spans = [span for span in self.others if span.first < self.seen and span.done_at >= done_at]
        oldest = min(spans, key=lambda span: span.first).before if spans else self.after
        state = {"input": oldest(), "seen": self.seen, "starts": sorted(s.first for s in spans)}
        return state | ({"cut_short": True} if again and self.span.done_at > self.seen else {})


class Group(NamedTuple):
    key: Any
    block: Block
    place: Place


def groups(
    at: Opening, stage: Stage, key_call: Call, size_of: Callable[[Any], int], scale: int = 1
) -> Iterator[list[Group]]:
    """The input's elements in groups of one key: each once it is full, then the rest by key.

    A state holds no elements, only where each unfinished group starts. Resuming reads from the
    oldest of those, and leaves out the elements of the groups that were finished. `scale` is how
    many input elements make one of the stage's.
    """
    source = at.open(stage.input, at.state.get("input"))
    seen, starts = at.state.get("seen", 0), set(at.state.get("starts", ()))
    pending: dict[Hashable, _Open] = {}
    while (chunk := source.read(at.wanted * scale)) is not None:
        keys, error = key_call(chunk.block, chunk.rows(at.epoch))
        spans = [group.span for group in pending.values()]
        full: list[tuple[Any, _Open]] = []
        for place, key in enumerate(keys.elements()):
            if (group := pending.get(key)) is None:
                position = chunk.first + place
                if position < seen and position not in starts:
                    continue
                spans.append(_Span(position, functools.partial(chunk.marks, place)))
                group = pending[key] = _Open(spans[-1], size_of(key))
            group.places.append(place)
            group.room -= 1
            if not group.room:
                group.span.done_at = chunk.first + place + 1
                full.append((key, pending.pop(key)))
        for group in (*pending.values(), *(group for _, group in full)):
            if group.places:
                group.pieces.append(chunk.block.take(np.array(group.places)))
                group.places = []
        yield [
            _finished(key, g, spans, chunk, int(g.span.done_at) - chunk.first) for key, g in full
        ]
        if error is not None:
            raise error
    spans = [group.span for group in pending.values()]
    for rank, key in enumerate(_in_order(pending)):
        pending[key].span.done_at = source.position + 1 + rank
        yield [_finished(key, pending.pop(key), spans, source.peek(0), 0)]


def _in_order(keys: Any) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:  # Keys that have no order stay in the order of their first elements.
        return list(keys)


def _finished(key: Any, group: _Open, spans: Sequence[_Span], chunk: Chunk, count: int) -> Group:
    place = Place(group.span, chunk.first + count, functools.partial(chunk.marks, count), spans)
    return Group(key, join_blocks(group.pieces), place)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GroupByWindow(Stage):
    key_call: Call
    make: Callable[[Any, Stage], Stage]
    window_size: int

    name = "group_by_window"
    indexed = False
    batching = None
    length = None
    varies = True
    nests = True

    def arguments(self) -> dict[str, Any]:
        return {"window_size": self.window_size}

    def spec(self, probe: Probe) -> Tree:
        return probe(self)

    def first_inner(self, at: Opening) -> Stage | None:
        if (chunk := first_chunk(at, self.input)) is None:
            return None
        return self.make(self.key_call.fn(*chunk.block.elements()), _as_plan(self, chunk.block))

    def stream(self, at: Opening) -> Stream:
        state = at.state.get("inner")
        for finished in groups(at, self, self.key_call, lambda _: self.window_size):
            for group in finished:
                make = functools.partial(self.make, group.key, _as_plan(self, group.block))
                epoch = at.epoch.branch(1, group.place.span.first)
                inner, state = at.open_inner(make, state, epoch), None
                try:
                    for chunk in chunks(inner, at):
                        yield chunk.block, _with_inner(group.place, chunk.marks)
                except Exception as error:
                    blame(error, self.label(), f"the group of key {group.key!r}")
                    raise
                inner.close()


def _with_inner(place: Place, inner: Marks) -> Marks:
    return lambda k: place.state(again=True) | {"inner": inner(k)}


@final
@dataclasses.dataclass(frozen=True)
class KeyOf:
    """A user's key function, with its keys as Python values."""

    fn: Callable[[Any], Any]

    def __call__(self, element: Any) -> Hashable:
        key = self.fn(element)
        if getattr(key, "ndim", None) == 0:
            key = key.item()
        if not isinstance(key, Hashable) or key != key:
            raise TypeError(
                f"group_by_window: key_fn returned {key!r}. Return an int, a string or a tuple."
            )
        return key
