"""This host's lanes, read a round of steps at a time, in step with the other hosts."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast, final

import jax

from jaxrebatch.devices import agreement
from jaxrebatch.devices.agreement import DisagreementError, Offer
from jaxrebatch.devices.capacity import capacity_for, fixed_capacity
from jaxrebatch.devices.distribution import Distribution
from jaxrebatch.devices.exchange import Channel, HostError
from jaxrebatch.devices.lanes import Lane, Piece, stays_on_host
from jaxrebatch.devices.staging import Segment, Staged
from jaxrebatch.elements.blocks import Columns
from jaxrebatch.elements.encoding import decode, encode
from jaxrebatch.elements.padding import resized
from jaxrebatch.elements.ragged import Column, Ragged
from jaxrebatch.elements.spec import outline
from jaxrebatch.runtime.copiers import Copiers
from jaxrebatch.runtime.execution import probe
from jaxrebatch.runtime.state import Position
from jaxrebatch.stages.flow import Marks, State

_MOST_STEPS = 256


class Ready(NamedTuple):
    """Staged steps, the lanes' states after the first k of them, and the capacities so far."""

    staged: Staged
    states: Callable[[int], Mapping[int, State]]
    capacities: Mapping[str, int]


@final
class Rounds:
    def __init__(
        self,
        distribution: Distribution,
        position: Position,
        lanes: Mapping[int, Lane],
        channel: Channel | None,
        copiers: Copiers,
    ) -> None:
        self._copiers, self._most_bytes = copiers, distribution.block_bytes
        self._distribution, self._position = distribution, position
        self._lanes, self._channel = lanes, channel
        self._pad_values = distribution.pad_values(position.lanes)
        self._capacities = dict(position.capacities)
        self.wanted = 1  # How many steps the next round should have, at the least.
        self._is_first = True
        self._only_form: str | None = None  # What hosts hold to, once they have stopped exchanging.
        self._example: Columns | None = None  # For the lanes that have had no row.
        self._forms: dict[Any, str] = {}

    @property
    def is_exchanging(self) -> bool:
        """Whether the next round waits for other hosts."""
        return self._channel is not None

    def __iter__(self) -> Generator[Ready]:
        while True:
            segments, marks, offer = self._look_ahead()
            offer = self._agree(offer)
            yield from self._stage(segments, marks, offer)
            for number, (_, count) in marks.items():
                self._lanes[number].cursor.advance(min(count, offer["steps"]))
            if offer["error"]:
                raise self._error(offer, marks)
            if offer["ended"]:
                return
            del segments

    def _error(self, offer: Offer, marks: Mapping[int, tuple[Marks, int]]) -> Exception:
        own = (self._lanes[n].error for n, (_, count) in marks.items() if count == offer["steps"])
        kind = HostError if (offer["error"] or "").startswith("distribute: host") else ValueError
        return next(filter(None, own), None) or kind(offer["error"])

    def _look_ahead(self) -> tuple[list[Segment], dict[int, tuple[Marks, int]], Offer]:
        """The steps that this host's lanes have ready."""
        available = {
            number: lane.cursor.available(self.wanted) for number, lane in self._lanes.items()
        }
        steps = min([_MOST_STEPS, *filter(None, available.values())])
        pieces, marks, offers = {}, {}, []
        for number, lane in self._lanes.items():
            pieces[number], lane_marks = lane.peek(min(steps, available[number]))
            forms = [form for piece in pieces[number] for form in [self._form(piece)] * len(piece)]
            marks[number] = (lane_marks, len(forms))
            failed = f"distribute: host {jax.process_index()} failed with {lane.error!r}."
            error = None if lane.error is None else f"{failed} Its own traceback says more."
            ended = not available[number] and error is None
            offers.append(
                Offer(
                    steps=len(forms), ended=ended, filled=[], forms=[*forms], needs={}, error=error
                )
            )
        offer = agreement.merge(offers, self._pad_values is not None, "the lanes")
        segments = list(self._segments(pieces, offer["steps"]))
        offer["filled"] = [filled for segment in segments for filled in segment.filled()]
        for path in dict.fromkeys(path for segment in segments for path in segment.lengths):
            offer["needs"][path] = [need for segment in segments for need in _needs(segment, path)]
        return segments, marks, offer

    def _form(self, piece: Piece) -> str:
        rows = piece.batches.rows
        if (form := self._forms.get(signature := rows.signature())) is None:
            target = self._distribution.target
            leaves = {
                path: ("host", None)
                if stays_on_host(target, path, x)
                else (str(x.dtype), x.shape[1:])
                for path, x in zip(rows.paths, rows.leaves, strict=True)
            }
            if len(self._forms) > 4096:
                self._forms.clear()
            form = self._forms[signature] = agreement.describe(outline(rows.tree), leaves)
        return form

    def _segments(self, pieces: Mapping[int, Sequence[Piece]], steps: int) -> Iterator[Segment]:
        remaining = {number: list(parts) for number, parts in pieces.items() if parts}
        while steps:
            firsts = {number: parts[0] for number, parts in remaining.items() if parts}
            count = min(steps, *map(len, firsts.values()))
            yield self._segment(count, {n: piece.slice(0, count) for n, piece in firsts.items()})
            for number, piece in firsts.items():
                remaining[number][:1] = (
                    [piece.slice(count, len(piece))] if len(piece) > count else []
                )
            steps -= count

    def _segment(self, steps: int, pieces: Mapping[int, Piece]) -> Segment:
        size = next((piece.size for piece in pieces.values()), None)
        layout, slots = self._distribution.layout(self._position.lanes, size)
        return Segment(steps, pieces, layout, slots, self._distribution.target)

    def _agree(self, offer: Offer) -> Offer:
        is_first, self._is_first = self._is_first, False
        if self._channel is None:
            offer = self._held_to_form(offer)
            self._example = self._example or self._own_example()
            return offer
        message: dict[str, Any] = {
            "offer": offer,
            "start": self._distribution.start(self._position) if is_first else None,
            "capacities": self._capacities if is_first else {},
            "has_row": self._own_example() is not None,
            "lacks_row": self._example is None
            and (not self._lanes or any(lane.example is None for lane in self._lanes.values())),
        }
        decision = self._channel.agree(message, self._decide)
        if decision["mismatch"]:
            raise ValueError(decision["mismatch"])
        offer = cast(Offer, decision["offer"])
        self._capacities = self._capacities | decision["capacities"]
        if decision["donor"] is not None:
            self._share_example(self._channel, decision["donor"])
        form = next(filter(None, offer["forms"]), None)
        if form is not None and not self._has_more_to_agree(offer):
            self._channel = None
            self._only_form = form if self._distribution.policy.name == "rows" else None
        return offer

    def _decide(self, messages: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        donors = [host for host, message in enumerate(messages) if message["has_row"]]
        capacities = sorted(item for message in messages for item in message["capacities"].items())
        return {
            "mismatch": messages[0]["start"]
            and agreement.start_mismatch([m["start"] for m in messages]),
            "offer": agreement.merge(
                [m["offer"] for m in messages], self._pad_values is not None, "the hosts"
            ),
            "capacities": dict(capacities),
            "donor": donors[0] if donors and any(m["lacks_row"] for m in messages) else None,
        }

    def _has_more_to_agree(self, offer: Offer) -> bool:
        grows = any(
            fixed_capacity(self._distribution.capacity, path) is None for path in offer["needs"]
        )
        return (
            self._distribution.lanes_may_differ(self._position.lanes)
            or grows
            or bool(self._pad_values)
        )

    def _held_to_form(self, offer: Offer) -> Offer:
        """Cuts the offer at a batch whose shape the other hosts cannot know of."""
        for step, form in enumerate(offer["forms"] if self._only_form else ()):
            try:
                agreement.merged_form(self._only_form, form or self._only_form, False)
            except DisagreementError as error:
                text = agreement.disagreement(error, "the steps")
                return offer | {"steps": step, "ended": False, "error": text}
        return offer

    def _own_example(self) -> Columns | None:
        return next((lane.example for lane in self._lanes.values() if lane.example), None)

    def _share_example(self, channel: Channel, donor: int) -> None:
        example = self._own_example() if jax.process_index() == donor else None
        row = channel.agree(example and encode(example.tree), lambda rows: rows[donor])
        try:
            self._example = Columns.of(decode(row), 1)
        except ValueError:  # It has custom pytree nodes, whose types only the plan can give.
            self._example = Columns.of(decode(row, self._distribution.plan.spec(probe)), 1)

    def _example_for(self, number: int) -> Columns:
        example = (number in self._lanes and self._lanes[number].example) or self._example
        assert example is not None  # A step has a real row, and its host has shared one.
        return example

    def _stage(
        self, segments: list[Segment], marks: Mapping[int, tuple[Marks, int]], offer: Offer
    ) -> Iterator[Ready]:
        own_steps = sum(segment.steps for segment in segments)
        if offer["steps"] > own_steps:
            segments = [*segments, self._segment(offer["steps"] - own_steps, {})]
        first = 0
        for segment in segments:
            stop = min(first + segment.steps, offer["steps"])
            for start, count, capacities in self._alike_steps(
                offer, first, stop, segment.ragged_rows
            ):
                conform = functools.partial(self._conform, offer["forms"][start])
                most = segment.steps_within(self._most_bytes, self._example_for, capacities)
                for step in range(start, start + count, most):
                    part = segment.slice(step - first, min(step + most, start + count) - first)
                    stage = functools.partial(part.stage, self._example_for, conform, capacities)
                    staged = self._copiers.copy(stage, self._distribution.plan.options.threads)
                    yield Ready(staged, _states(marks, step), self._capacities)
                    del staged
            first = stop

    def _alike_steps(
        self, offer: Offer, start: int, stop: int, shard_rows: int
    ) -> Iterator[tuple[int, int, dict[str, int]]]:
        """Runs of steps that have rows and the same shapes: their starts, counts and capacities."""
        forms, filled, needs = offer["forms"], offer["filled"], offer["needs"]
        for (is_filled, _), run in itertools.groupby(
            zip(filled[start:stop], forms[start:stop], strict=True)
        ):
            end = start + len(list(run))
            while is_filled and start < end:
                capacities, count = {}, end - start
                for path, steps in needs.items():
                    current = self._capacities.get(key := f"{shard_rows}:{path}", 0)
                    room = capacity_for(self._distribution.capacity, path, current, *steps[start])
                    self._capacities = self._capacities | {key: room}
                    overflowing = (n for n in range(count) if steps[start + n][0] > room)
                    capacities[path], count = room, next(overflowing, count)
                yield start, count, capacities
                start += count
            start = end

    def _conform(self, form: str | None, rows: Columns) -> Columns:
        """Pads rows to the agreed shapes. A row to pad with, from another step, may be cut."""
        if self._pad_values is None or form is None:
            return rows
        shapes, pad_values = agreement.shapes_in(form), self._pad_values

        def resize(column: Column, path: str) -> Column:
            shape: Any = shapes[path]
            if isinstance(column, Ragged) or not shape:
                return column
            return resized(column, shape, pad_values(path), path)

        return rows.map(resize)


def _needs(segment: Segment, path: str) -> list[tuple[int, int]]:
    if (lengths := segment.lengths.get(path)) is None:
        return [(0, 0)] * segment.steps
    fullest = segment.by_shard(lengths).sum(axis=2).max(axis=1, initial=0)
    return list(zip(fullest.tolist(), lengths.max(axis=1, initial=0).tolist(), strict=True))


def _states(
    marks: Mapping[int, tuple[Marks, int]], start: int
) -> Callable[[int], dict[int, State]]:
    return lambda k: {n: state(min(start + k, count)) for n, (state, count) in marks.items()}
