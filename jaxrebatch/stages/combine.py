"""Stages that join datasets side by side or end to end."""

import dataclasses
import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.elements.arrays import Index
from jaxrebatch.elements.blocks import Block, Columns, join_blocks, zip_blocks
from jaxrebatch.elements.spec import Spec, merge_specs, ragged_paths
from jaxrebatch.elements.tree import Structure, Tree, leaf_paths
from jaxrebatch.stages import checks
from jaxrebatch.stages.batching import ENDLESS, Batching, Length
from jaxrebatch.stages.calls import with_ragged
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
    load_of,
)
from jaxrebatch.stages.stage import Probe, Stage, Transform, checked_length, known_spec

_PAIR = jax.tree.structure((0, 0))


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Enumerate(Transform):
    name = "enumerate"
    self_contained = True
    counts_elements = True

    def spec(self, probe: Probe) -> Tree:
        return Spec((), np.int64), self.input.spec(probe)

    def transform(self, run: Run, source: Pending, rows: Rows) -> Pending:
        numbers = Columns.of(rows.index.copy(), len(rows))
        return source.then(lambda block: zip_blocks(_PAIR, [numbers, block]))


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Zip(Stage):
    structure: Structure

    name = "zip"
    self_contained = True
    counts_elements = True

    def arguments(self) -> dict[str, Any]:
        return {"paths": list(leaf_paths(self.structure))}

    @cached_property
    def length(self) -> Length:
        lengths = [stage.length for stage in self.inputs if stage.length is not None]
        return min(lengths) if len(lengths) == len(self.inputs) or 0 in lengths else None

    @cached_property
    def may_be_endless(self) -> bool:
        return all(stage.may_be_endless for stage in self.inputs)

    @cached_property
    def batching(self) -> Batching | None:
        batchings = [stage.batching for stage in self.inputs]
        first = next(filter(None, batchings), None)
        if first is None or all(batching == first for batching in batchings):
            return first
        if all(batching and batching.reordered() == first.reordered() for batching in batchings):
            return first.reordered() if first.full else first.mapped()
        return first.mapped()

    def spec(self, probe: Probe) -> Tree:
        return self.structure.unflatten(stage.spec(probe) for stage in self.inputs)

    def read(self, run: Run, rows: Rows) -> Pending:
        reads = [run.read(stage, rows) for stage in self.inputs]

        def compute() -> Outcome:
            outcomes = [read.outcome() for read in reads]
            first_error = min(outcomes, key=lambda outcome: len(outcome.block)).error
            return Outcome(zip_blocks(self.structure, [o.block for o in outcomes]), first_error)

        return Pending(compute, load_of(reads, share_a_pool=False))

    def stream(self, at: Opening) -> Stream:
        states = at.state.get("inputs", [None] * len(self.inputs))
        sources = list(map(at.open, self.inputs, states, strict=True))
        while True:
            size, parts = at.wanted, []
            for source in sources:
                parts.append(source.peek(size))
                if not (size := len(parts[-1].block)):
                    source.check()
                    return
            for source in sources:
                source.advance(size)
            block = zip_blocks(self.structure, [part.block for part in parts])
            yield block, _side_by_side([part.marks for part in parts])


def _side_by_side(marks: Sequence[Marks]) -> Marks:
    return lambda k: {"inputs": [state(k) for state in marks]}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Merge(Stage):
    """A stage whose elements each come from one of its inputs."""

    self_contained = True

    def __post_init__(self) -> None:
        known_spec(self)

    def spec(self, probe: Probe) -> Tree:
        specs = [source.spec(probe) for source in self.inputs if source.length != 0]
        with checks.naming(self.name):
            return merge_specs(specs or [self.input.spec(probe)])

    @cached_property
    def ragged(self) -> frozenset[str]:
        """The leaves that are ragged in any input, and so must be in all."""
        return ragged_paths(known_spec(self))

    @cached_property
    def batching(self) -> Batching | None:
        batchings = [stage.batching for stage in self.inputs if stage.batching]
        if len(batchings) < len(self.inputs):
            return None
        sizes = tuple(dict.fromkeys(size for batching in batchings for size in batching.sizes))
        full = len(sizes) == 1 and all(batching.full for batching in batchings)
        return Batching(sizes, full, nonempty=all(batching.nonempty for batching in batchings))


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Concatenate(Merge):
    name = "concatenate"

    def __post_init__(self) -> None:
        checked_length(self, self.length)
        super().__post_init__()

    def arguments(self) -> dict[str, Any]:
        return {"inputs": len(self.inputs)}

    @cached_property
    def length(self) -> Length:
        lengths = [stage.length for stage in self.inputs if stage.length is not None]
        return sum(lengths) if len(lengths) == len(self.inputs) or ENDLESS in lengths else None

    @cached_property
    def _starts(self) -> Index:
        starts = itertools.accumulate((stage.length or 0 for stage in self.inputs[:-1]), initial=0)
        return np.array([start for start in starts if start != ENDLESS], np.int64)

    def read(self, run: Run, rows: Rows) -> Pending:
        picks = self._starts.searchsorted(rows.index, "right") - 1
        merged = read_from_each(run, self, picks, rows.at(rows.index - self._starts[picks]))
        return merged.then(lambda block: with_ragged(block, self.ragged))

    def stream(self, at: Opening) -> Stream:
        state = at.state.get("input")
        for number in range(at.state.get("number", 0), len(self.inputs)):
            source, state = at.open(self.inputs[number], state), None
            for chunk in chunks(source, at):
                yield with_ragged(chunk.block, self.ragged), following(chunk.marks, number=number)
            source.close()


def read_from_each(run: Run, stage: Stage, picks: Index, rows: Rows) -> Pending:
    """Element `rows[i]` of input `picks[i]`, for every i."""
    places = group_places(picks)
    reads = [run.read(stage.inputs[number], rows[chosen]) for number, chosen in places.items()]

    def compute() -> Outcome:
        outcomes = [read.outcome() for read in reads]
        block, short = weave(list(places.values()), [outcome.block for outcome in outcomes])
        return Outcome(block, None if short is None else outcomes[short].error)

    return reads[0] if len(reads) == 1 else Pending(compute, load_of(reads, share_a_pool=False))


def group_places(picks: Index) -> dict[int, Index]:
    """For each value in `picks`, where it occurs."""
    counts = np.bincount(picks)
    order = picks.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")  # A radix sort.
    stops = counts.cumsum().tolist()
    return {n: order[stops[n] - counts[n] : stops[n]] for n in np.flatnonzero(counts).tolist()}


def weave(places: Sequence[Index], blocks: Sequence[Block]) -> tuple[Block, int | None]:
    """Puts each block's elements at its places, up to the first place that stays empty.

    Also says which block fell short there, if any did.
    """
    gaps = [
        (int(chosen[len(block)]), number)
        for number, (chosen, block) in enumerate(zip(places, blocks, strict=True))
        if len(block) < len(chosen)
    ]
    size, short = min(gaps) if gaps else (sum(map(len, places)), None)
    used = [chosen[: chosen.searchsorted(size)] for chosen in places]
    parts = [block.slice(0, len(chosen)) for block, chosen in zip(blocks, used, strict=True)]
    joined, targets = join_blocks(parts), np.concatenate(used)
    if (targets[1:] > targets[:-1]).all():
        return joined, short
    order = np.empty(size, np.int64)
    order[targets] = np.arange(size)
    return joined.take(order), short
