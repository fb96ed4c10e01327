"""Stages that call a user's function on each element: map and random_map."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, final

import jax
import numpy as np

from jaxrebatch.elements.blocks import Block, Elements
from jaxrebatch.elements.spec import (
    UNKNOWN,
    declared_specs,
    with_other_rows,
)
from jaxrebatch.elements.tree import Tree
from jaxrebatch.stages import checks
from jaxrebatch.stages.batching import Batching, Length
from jaxrebatch.stages.calls import Call, Failure, PerBlock, PerElement
from jaxrebatch.stages.flow import (
    Marks,
    Opening,
    Outcome,
    Pending,
    Rows,
    Run,
    Stream,
    chunks,
    following,
    running_ahead,
)
from jaxrebatch.stages.stage import Probe, Stage, Transform, function_name, ready, unknown_length
from jaxrebatch.stages.vectorize import Vectorized
from jaxrebatch.stages.workers import Workers

_LIVE_AHEAD = 128


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Map(Transform):
    method: str
    call: Call
    workers: Workers
    shown: dict[str, Any]

    @property
    def name(self) -> str:
        return self.method

    def arguments(self) -> dict[str, Any]:
        return {"seed": self.call.seed[0]} if self.call.seed else {}

    def details(self) -> dict[str, Any]:
        fused = {"into_batch": True} if self.call.into else {}
        return self.shown | self.workers.details() | fused

    @property
    def row_wise(self) -> bool:
        # A row's key depends on its batch, and a declared spec may fix the batch's size.
        return self.call.on_batches and not self.call.seed and self.call.declared == UNKNOWN

    @property
    def is_traced(self) -> bool:
        return isinstance(self.call.fn, Vectorized)

    @property
    def self_contained(self) -> bool:
        # A traced function is pure. Any other may read what the loop changes.
        return self.is_traced and not self.workers.count

    @cached_property
    def batching(self) -> Batching | None:
        batching = self.input.batching
        return batching if self.call.on_batches or batching is None else batching.mapped()

    @cached_property
    def varies(self) -> bool:
        return self.call.seed is not None or self.input.varies

    def spec(self, probe: Probe) -> Tree:
        if self.call.declared != UNKNOWN:
            return self.call.declared
        specs = probe(self)
        if not (self.call.on_batches and self.batching):
            return specs
        rows = self.batching.static_size
        return jax.tree.map(lambda spec: with_other_rows(spec, rows), specs)

    @cached_property
    def _can_read_again(self) -> bool:
        """Whether the input gives the same again, without a user's function running twice."""
        return all(stage.self_contained for stage in self.input.walk())

    def read(self, run: Run, rows: Rows) -> Pending:
        source, call = run.read(self.input, rows), self.call
        if (
            not isinstance(call, PerBlock)
            or call.pure
            or self.workers.count
            or not self._can_read_again
        ):
            return self.transform(run, source, rows)

        def spend(block: Block) -> Outcome:
            given = rows[: len(block)]
            return call.spend(block, given, lambda: run.read(self.input, given).outcome().block)

        return source.then(spend)

    def transform(self, run: Run, source: Pending, rows: Rows) -> Pending:
        if not self.workers.count:
            return source.then(lambda block: self.call(block, rows[: len(block)]))
        return run.submit(self, self.call, self.workers, source, rows)

    def stream(self, at: Opening) -> Stream:
        if not (self.workers.count and self.live):
            return super().stream(at)
        # Finished results must not wait while a generator does, so another thread reads it, and
        # workers get only what is at hand.
        source = at.open(self.input, at.state, ahead=max(_LIVE_AHEAD, at.wanted))

        def requests() -> Iterator[tuple[Pending, Marks]]:
            while len((chunk := source.peek(max(1, min(at.wanted, source.at_hand())))).block):
                source.advance(len(chunk.block))
                yield self.transform(at.run, ready(chunk.block), chunk.rows(at.epoch)), chunk.marks
            source.check()

        return running_ahead(requests(), source.at_hand)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SkipErrors(Stage):
    """Drops the failures that the map before it leaves in place of elements."""

    limit: int

    name = "skip_errors"
    indexed = False

    @property
    def hidden(self) -> bool:
        return True

    @cached_property
    def length(self) -> Length:
        return unknown_length(self)

    def spec(self, probe: Probe) -> Tree:
        return self.input.spec(lambda _: probe(self))  # The map's first element may be a failure.

    def stream(self, at: Opening) -> Stream:
        for chunk in chunks(at.open(self.input, at.state.get("input")), at):
            items = chunk.block.items if isinstance(chunk.block, Elements) else []
            failed = [place for place, item in enumerate(items) if isinstance(item, Failure)]
            if not failed:
                yield chunk.block, following(chunk.marks)
                continue
            allowed = max(0, self.limit - (chunk.first - at.position))
            stop = failed[allowed] if len(failed) > allowed else len(items)
            for place in failed[:allowed]:
                at.run.report_skipped(self.input, items[place].error)
            kept = np.setdiff1d(np.arange(stop), failed)
            yield chunk.block.take(kept), following(chunk.marks, kept + 1)
            if stop < len(items):
                error = items[stop].error
                error.add_note(f"skip_errors={self.limit} is used up. Mend the data or raise it.")
                raise error


class Style(NamedTuple):
    """The arguments of `map` that say how its function is called."""

    batched: bool
    vectorize: bool
    skip_errors: int
    spec: Tree


def mapped(
    source: Stage, method: str, fn: Any, seed: int | None, style: Style, workers: Workers
) -> Stage:
    checks.function(method, "fn", fn, "element" if seed is None else "element, rng")
    limit = checks.integer(method, "skip_errors", style.skip_errors, least=0)
    given = {"batched": style.batched, "vectorize": style.vectorize, "skip_errors": limit}
    shown: dict[str, Any] = {"fn": function_name(fn)} | {k: v for k, v in given.items() if v}
    label = f"{method}(fn={shown['fn']})"
    on_batches = (style.batched or style.vectorize) and source.batching is not None
    if style.batched and style.vectorize:
        raise ValueError(
            f"{method}: batched=True is for a function of many rows, and vectorize=True for one of "
            "a single element. Choose one."
        )
    if limit and on_batches:
        raise ValueError(
            f"{method}: after batch, skip_errors would drop a whole batch for one row. Put this "
            "stage before batch."
        )
    with checks.naming(method):
        common: dict[str, Any] = {
            "label": label,
            "seed": None if seed is None else (seed, 0),
            "declared": declared_specs(style.spec),
            "tolerant": limit > 0,
        }
    call: Call = PerElement(fn=fn, **common)
    if style.batched or style.vectorize:
        on_columns = Vectorized(fn, label) if style.vectorize else fn
        call = PerBlock(fn=on_columns, on_batches=on_batches, pure=style.vectorize, **common)
    stage = Map((source,), method, call, workers, shown)
    return SkipErrors((stage,), limit) if limit else stage
