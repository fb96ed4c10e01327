"""Grouping elements into batches."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol, final

import jax
import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Index
from jaxrebatch.elements.blocks import Batches, Block, Columns, Elements, scalar_not_ragged
from jaxrebatch.elements.leaves import EMPTY_DTYPE
from jaxrebatch.elements.ragged import Ragged
from jaxrebatch.elements.spec import UNKNOWN, Spec, with_rows
from jaxrebatch.elements.stacking import RaggedChoice, stack
from jaxrebatch.elements.tree import Tree, by_path, check_paths, detach, path_name
from jaxrebatch.stages import checks
from jaxrebatch.stages.batching import ENDLESS, Batching, Length
from jaxrebatch.stages.flow import Opening, Outcome, Pending, Rows, Run, Stream, following
from jaxrebatch.stages.randomness import FIRST_EPOCH
from jaxrebatch.stages.stage import Probe, Stage, known_spec


class Assembler(Protocol):
    """How the elements of a batch become the batch."""

    @property
    def row_wise(self) -> bool:
        """Whether a batch's rows can be made apart from each other."""

    @property
    def pad_values(self) -> Callable[[str], Any] | None:
        """Each leaf's pad value, by path, if its batches are padded to lengths that vary."""

    def arguments(self) -> dict[str, Any]: ...

    def spec(self, stage: Batch, probe: Probe) -> Tree: ...

    def assemble(self, run: Run, stage: Stage, block: Block, offsets: Index, first: int) -> Outcome:
        """The batches between `offsets` of `block`. Errors count elements from `first`."""


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Batch(Stage):
    """Cuts its input into a cycle of `sizes`."""

    method: str
    sizes: tuple[int, ...]
    drop_remainder: bool
    assembler: Assembler

    makes_batches = True

    def __post_init__(self) -> None:
        if self.assembler != STACK:  # That suits any input, and a flat_map may build many.
            with checks.naming(self.name):
                known_spec(self)

    @property
    def name(self) -> str:
        return self.method

    def arguments(self) -> dict[str, Any]:
        size = self.sizes[0] if len(self.sizes) == 1 else list(self.sizes)
        dropping = {"drop_remainder": True} if self.drop_remainder else {}
        return {"size": size, **dropping, **self.assembler.arguments()}

    @cached_property
    def cuts(self) -> Batching:
        """How the input's elements fall into batches."""
        rows, size, cycle = self.input.length, self.sizes[0], Batching(self.sizes)
        if self.drop_remainder and rows is not None and rows != ENDLESS:
            rows = cycle.start(cycle.complete_batches(int(rows)))
        divides = rows is not None and size > 0 and (rows == ENDLESS or rows % size == 0)
        full = set(self.sizes) == {size} and (self.drop_remainder or divides)
        return Batching(self.sizes, full, rows, nonempty=0 not in self.sizes)

    def _count(self, rows: int) -> int:
        complete = self.cuts.complete_batches(rows)
        return complete + (rows > self.cuts.start(complete) and not self.drop_remainder)

    @cached_property
    def length(self) -> Length:
        rows = self.input.length
        return rows if not rows or rows == ENDLESS else self._count(int(rows))

    @cached_property
    def batching(self) -> Batching:
        return self.cuts if self.assembler.row_wise else self.cuts.mapped()

    @property
    def pad_values(self) -> Callable[[str], Any] | None:
        return self.assembler.pad_values

    @property
    def self_contained(self) -> bool:
        return not isinstance(self.assembler, Collate)

    def resized(self, size: int) -> Stage:
        return dataclasses.replace(self, sizes=(size,))

    def consumed(self, count: int) -> int:
        return int(min(self.cuts.start(count), self.input.length or 0))

    def input_unit(self, unit: int) -> int:
        return math.gcd(*self.sizes)

    def spec(self, probe: Probe) -> Tree:
        return self.assembler.spec(self, probe)

    def bounds(self, batches: Index) -> tuple[Index, Index]:
        """Where each of `batches` starts in an indexed input, and how many elements it has."""
        starts, stops = self.cuts.starts(batches), self.cuts.starts(batches + 1)
        if (length := self.input.length) is not None and length != ENDLESS:
            stops = np.minimum(stops, int(length))
        return starts, stops - starts

    def cut(self, rows: Columns) -> Batches:
        """All batches, given all of an indexed input."""
        count = int(self.length or 0)
        offsets = self.cuts.starts(np.arange(count + 1))
        offsets[-1] = used = self.consumed(count)
        return Batches(rows.slice(0, used), offsets)

    def read(self, run: Run, rows: Rows) -> Pending:
        starts, sizes = self.bounds(rows.index)
        if rows.span:
            return self.gather(
                run, self, rows.at(range(int(starts[0]), int(starts[-1] + sizes[-1]))), sizes
            )
        wanted = Rows(arrays.runs(starts, sizes), rows.epoch.repeat(sizes))
        return self.gather(run, self, wanted, sizes)

    def gather(self, run: Run, stage: Stage, rows: Rows, sizes: Index) -> Pending:
        """Batches of `sizes` elements, made of `rows` of the input of `stage`."""
        offsets = arrays.offsets_of(sizes)
        if not len(rows):  # Empty batches need an element to take their form from.
            rows = Rows(np.zeros(1, np.int64), FIRST_EPOCH)

        def assemble(block: Block) -> Outcome:
            complete = offsets[: offsets.searchsorted(len(block), "right")]
            return self.assembler.assemble(run, stage, block, complete, int(rows.positions[0]))

        return run.read(stage.input, rows).then(assemble)

    def stream(self, at: Opening) -> Stream:
        source = at.open(self.input, at.state.get("input"))
        example: Block | None = None
        while True:
            # Empty batches that follow a full one come with it, even at the end of the data.
            numbers = np.arange(at.position, at.position + at.wanted + len(self.sizes))
            offsets = self.cuts.starts(numbers) - self.cuts.start(at.position)
            block, first, marks = source.peek(max(int(offsets[at.wanted]), 1))
            offsets = offsets[: offsets.searchsorted(len(block), "right")]
            flags = {}
            if len(offsets) == 1:
                source.check()
                if self.drop_remainder or not len(block):
                    return
                offsets, flags = np.array([0, len(block)]), {"short_batch": True}
            source.advance(int(offsets[-1]))
            if len(block):
                example = block.slice(0, 1) if 0 in self.sizes else None
            elif 0 < first == self.cuts.start(at.position):  # The last batch was not a short one.
                block = example or at.open(self.input, None).peek(1).block
            else:
                source.check()
                return
            batches, error = self.assembler.assemble(at.run, self, block, offsets, first)
            yield batches, following(marks, offsets[1:], **flags)
            if error is not None:
                raise error


def assemble_each(block: Block, offsets: Index, make: Callable[[list[Tree], int], Tree]) -> Outcome:
    """Calls `make(elements, start)` for one batch after another, up to the first that fails."""
    elements, batches = block.elements(), []
    for start, stop in itertools.pairwise(offsets.tolist()):
        try:
            batches.append(make(elements[start:stop], start))
        except Exception as error:
            return Outcome(Elements(batches), error)
    return Outcome(Elements(batches))


@final
@dataclasses.dataclass(frozen=True)
class Stack:
    """Stacks each leaf. `ragged` adds to the leaves that are ragged; False makes them dense."""

    ragged: bool | tuple[str, ...] | None = None

    row_wise = True
    pad_values = None

    def arguments(self) -> dict[str, Any]:
        if self.ragged is None:
            return {}
        return {"ragged": list(self.ragged) if isinstance(self.ragged, tuple) else self.ragged}

    def choice(self, inherited: frozenset[str]) -> RaggedChoice:
        named = self.ragged if isinstance(self.ragged, tuple) else ()
        return RaggedChoice(named, self.ragged is True, inherited)

    def spec(self, stage: Batch, probe: Probe) -> Tree:
        specs, choice = stage.input.spec(probe), self.choice(frozenset())
        if UNKNOWN not in jax.tree.leaves(specs):
            check_paths(choice.named, list(by_path(specs)), "ragged=")

        def batched(keys: Any, spec: Spec) -> Spec:
            path = path_name(keys)
            if spec != UNKNOWN and choice.includes(path, spec.shape == ()):
                if spec.shape == ():
                    raise ValueError(scalar_not_ragged(path))
                spec = Spec(spec.shape and (None, *spec.shape[1:]), spec.dtype, ragged=True)
            elif self.ragged is False and not stage.input.batching:
                spec = Spec(spec.shape, spec.dtype)
            return with_rows(spec, stage.cuts.static_size)

        return jax.tree.map_with_path(batched, specs)

    def assemble(self, run: Run, stage: Stage, block: Block, offsets: Index, first: int) -> Outcome:
        if isinstance(block, Columns) and not (self.ragged is False and block.ragged_paths()):
            choice = self.choice(frozenset())
            with checks.naming(stage.name):
                check_paths(choice.named, block.paths, "ragged=")
                rows = block.slice(0, int(offsets[-1])).with_ragged(choice)
            return Outcome(Batches(rows, offsets))
        choice = self.choice(frozenset() if self.ragged is False else block.ragged_paths())

        def make(elements: list[Tree], start: int) -> Tree:
            with checks.naming(stage.name):
                if not elements:
                    example = stack(block.slice(0, 1).elements(), choice)
                    return jax.tree.map(lambda column: column[:0], example)
                batch = Columns.of(stack(elements, choice, first + start), len(elements))
                check_paths(choice.named, batch.paths, "ragged=")
            return type_empty_lists(run, stage, batch).tree

        return assemble_each(block, offsets, make)


STACK = Stack()


def type_empty_lists(run: Run, stage: Stage, batch: Columns) -> Columns:
    """Gives a ragged leaf that holds only empty lists the dtype of its column."""
    examples = run.memo(stage).setdefault("examples", {})

    def convert(column: Any, path: str) -> Any:
        if not isinstance(column, Ragged) or isinstance(column.values, Ragged):
            return column
        if len(column.values) or column.dtype != EMPTY_DTYPE or column.values.ndim > 1:
            examples[path] = column.values[:0].copy()
            return column
        if path not in examples:
            examples[path] = run.first_values(stage.input, path)
        return column if examples[path] is None else Ragged(examples[path], column.offsets)

    return batch.map(convert)


@final
@dataclasses.dataclass(frozen=True)
class Collate:
    fn: Callable[[list[Any]], Any]

    row_wise = False
    pad_values = None

    def arguments(self) -> dict[str, Any]:
        return {"collate": True}

    def spec(self, stage: Batch, probe: Probe) -> Tree:
        return probe(stage)

    def assemble(self, run: Run, stage: Stage, block: Block, offsets: Index, first: int) -> Outcome:
        return assemble_each(
            block, offsets, lambda elements, _: detach(self.fn(elements), objects=False)
        )
