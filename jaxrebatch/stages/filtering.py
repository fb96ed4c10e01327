"""Keeping the elements or rows that a user's function accepts."""

import dataclasses
import functools
from collections.abc import Callable
from functools import cached_property
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.elements.arrays import Array
from jaxrebatch.elements.blocks import Batches, Block, Columns, Elements
from jaxrebatch.elements.chosen import choose
from jaxrebatch.elements.spec import with_other_rows
from jaxrebatch.elements.tree import Tree
from jaxrebatch.stages import checks
from jaxrebatch.stages.batching import Batching, Length
from jaxrebatch.stages.calls import Call, PerBlock, PerElement
from jaxrebatch.stages.flow import (
    Opening,
    Stream,
    chunks,
    following,
)
from jaxrebatch.stages.stage import Probe, Stage, function_name, unknown_length


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Filter(Stage):
    call: Call
    shown: dict[str, Any]

    name = "filter"
    indexed = False
    ignores_order = True

    def details(self) -> dict[str, Any]:
        return self.shown

    @cached_property
    def length(self) -> Length:
        return unknown_length(self)

    @cached_property
    def batching(self) -> Batching | None:
        batching = self.input.batching
        return batching and (batching.resized() if self.call.on_batches else batching.reordered())

    def spec(self, probe: Probe) -> Tree:
        specs = self.input.spec(probe)
        if not self.call.on_batches:
            return specs
        return jax.tree.map(lambda spec: with_other_rows(spec, None), specs)

    def stream(self, at: Opening) -> Stream:
        for chunk in chunks(at.open(self.input, at.state.get("input")), at):
            verdicts, error = self.call(chunk.block, chunk.rows(at.epoch))
            block = chunk.block.slice(0, len(verdicts))
            if self.call.on_batches:
                block, keep = _keep_rows(block, verdicts)
            else:
                keep = verdicts.tree if isinstance(verdicts, Columns) else verdicts.elements()
            kept = np.flatnonzero(keep)
            yield (
                block
                if len(kept) == len(block)
                else at.run.copy(functools.partial(choose, block, kept)),
                following(chunk.marks, kept + 1),
            )
            if error is not None:
                raise error


def _keep_rows(batches: Block, verdicts: Block) -> tuple[Block, Any]:
    """The batches without their rejected rows, and which of them have any left."""
    if isinstance(batches, Batches) and isinstance(verdicts, Batches):
        kept = np.flatnonzero(verdicts.rows.tree)
        result = Batches(batches.rows.take(kept), kept.searchsorted(batches.offsets))
        return result, result.sizes
    pairs = list(zip(batches.elements(), verdicts.elements(), strict=True))
    items = [Columns.from_batch(batch).take(np.flatnonzero(keep)).tree for batch, keep in pairs]
    return Elements(items), [keep.any() for _, keep in pairs]


@final
@dataclasses.dataclass(frozen=True)
class Predicate:
    """A user's function, with its answers as bools."""

    fn: Callable[[Any], Any]
    batched: bool

    def __call__(self, value: Any) -> bool | Array:
        if not self.batched:
            return bool(self.fn(value))
        verdicts = np.asarray(self.fn(value))
        if verdicts.ndim != 1 or (verdicts.size and verdicts.dtype != bool):
            raise TypeError(
                f"filter: the function returned shape {verdicts.shape} and dtype {verdicts.dtype}. "
                "With batched=True, return one bool for each row."
            )
        return verdicts


def filtered(source: Stage, fn: Callable[[Any], Any], *, batched: bool) -> Stage:
    checks.function("filter", "fn", fn)
    predicate, shown = Predicate(fn, batched), {"fn": function_name(fn)}
    label = f"filter(fn={shown['fn']})"
    if not batched:
        return Filter((source,), PerElement(fn=predicate, label=label), shown)
    call = PerBlock(fn=predicate, label=label, on_batches=source.batching is not None, pure=True)
    return Filter((source,), call, shown | {"batched": True})
