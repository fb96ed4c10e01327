"""Stages that give one host or lane its part of the work."""

import dataclasses
from functools import cached_property
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Index
from jaxrebatch.elements.blocks import Columns
from jaxrebatch.elements.spec import Spec, with_other_rows
from jaxrebatch.elements.tree import Tree
from jaxrebatch.stages.batch import Batch
from jaxrebatch.stages.batching import ENDLESS, Batching, Length
from jaxrebatch.stages.flow import (
    Opening,
    Outcome,
    Pending,
    Rows,
    Run,
    Stream,
    by_position,
    following,
)
from jaxrebatch.stages.randomness import Epoch, derive
from jaxrebatch.stages.stage import Probe, Share, Stage


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Deal(Stage):
    """One element of each round of `share.count`."""

    share: Share
    # Deals each round from a random place, for an input whose period might match the rounds.
    scattered: bool = False

    name = "deal"
    indexed = False
    varies = True

    def arguments(self) -> dict[str, Any]:
        return {"lanes": self.share.count, "lane": self.share.index}

    @cached_property
    def length(self) -> Length:
        return ENDLESS if self.input.length == ENDLESS else None

    @cached_property
    def lookahead(self) -> int:
        return self.input.lookahead if self.input.indexed else 0

    @cached_property
    def rotation(self) -> int:
        return self.share.count

    def _index(self, rounds: Index, epoch: Epoch) -> Index:
        count, place = self.share.count, self.share.part(epoch)
        if not self.scattered:
            return rounds * count + place
        return rounds * count + ((derive(rounds) >> 1).astype(np.int64) % count + place) % count

    def stream(self, at: Opening) -> Stream:
        if not self.input.indexed:
            return self._from_stream(at)
        length = self.input.length or 0
        if length != ENDLESS:
            rounds = int(length) // self.share.count
            length = rounds + int(self._index(np.array([rounds]), at.epoch)[0] < length)

        def read(rows: Rows) -> Pending:
            return at.run.read(self.input, rows.at(self._index(rows.index, at.epoch)))

        return by_position(at, length, read)

    def _from_stream(self, at: Opening) -> Stream:
        source = at.open(self.input, at.state.get("input"))
        while True:
            index = self._index(np.arange(at.wanted) + at.position, at.epoch) - source.position
            if (chunk := source.read(int(index[-1]) + 1)) is None:
                return
            index = index[index < len(chunk.block)]
            yield chunk.block.take(index), following(chunk.marks, index + 1)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OwnRows(Stage):
    """The rows `own` of each batch of `whole`, without reading the others.

    Where a batch lacks some of them, its first row follows, to pad with.
    """

    whole: Batch
    own: Index

    name = "batch"

    def arguments(self) -> dict[str, Any]:
        return self.whole.arguments() | {"own_rows": len(self.own)}

    @cached_property
    def length(self) -> Length:
        return self.whole.length

    @cached_property
    def batching(self) -> Batching:
        return Batching((len(self.own) + 1,))

    def spec(self, probe: Probe) -> Tree:
        return jax.tree.map(lambda spec: with_other_rows(spec, None), self.whole.spec(probe))

    def read(self, run: Run, rows: Rows) -> Pending:
        starts, sizes = self.whole.bounds(rows.index)
        real = self.own.searchsorted(sizes)
        counts = real + ((real < max(len(self.own), 1)) & (sizes > 0))
        places = arrays.runs(np.zeros_like(counts), counts)
        chosen = np.where(places < real.repeat(counts), np.append(self.own, 0)[places], 0)
        wanted = Rows(starts.repeat(counts) + chosen, rows.epoch.repeat(counts))
        return self.whole.gather(run, self, wanted, counts)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BatchSizes(Stage):
    """The size of each batch of `whole`, from arithmetic alone."""

    whole: Batch

    name = "batch_sizes"

    @cached_property
    def length(self) -> Length:
        return self.whole.length

    def spec(self, probe: Probe) -> Tree:
        return Spec((), np.int64)

    def read(self, run: Run, rows: Rows) -> Pending:
        return Pending(lambda: Outcome(Columns.of(self.whole.bounds(rows.index)[1], len(rows))))
