"""Stages without inputs."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Generator, Iterable
from functools import cached_property
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.blocks import Block, Columns, is_dense
from jaxrebatch.elements.collect import Collector, collected
from jaxrebatch.elements.columns import gather_parts, gather_rows, lend_rows
from jaxrebatch.elements.readings import Reading
from jaxrebatch.elements.spec import (
    UNKNOWN,
    Spec,
    merge_specs,
    ragged_paths,
    spec_of,
    without_rows,
)
from jaxrebatch.elements.stacking import RaggedChoice
from jaxrebatch.elements.tree import Tree, flatten
from jaxrebatch.stages.batching import Batching, Length
from jaxrebatch.stages.calls import spec_check
from jaxrebatch.stages.flow import Opening, Outcome, Pending, Rows, Run, Stream
from jaxrebatch.stages.randomness import FIRST_EPOCH
from jaxrebatch.stages.stage import Probe, Stage, checked_length, function_name, ready

_LONG_PART = 1 << 15  # Joining the positions of longer parts costs more than gathering each.


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Range(Stage):
    start: int
    stop: int
    step: int
    records_of: str | None = None  # The source whose record numbers these are.

    self_contained = True

    @property
    def name(self) -> str:
        return self.records_of or "range"

    @property
    def hidden(self) -> bool:
        return self.records_of is not None

    def __post_init__(self) -> None:
        checked_length(self, self.length)

    def arguments(self) -> dict[str, Any]:
        if self.records_of:
            return {"length": self.stop}
        return {"start": self.start, "stop": self.stop, "step": self.step}

    @cached_property
    def length(self) -> Length:
        return max(0, -((self.start - self.stop) // self.step))

    def spec(self, probe: Probe) -> Tree:
        return Spec((), np.int64)

    def read(self, run: Run, rows: Rows) -> Pending:
        return Pending(lambda: Outcome(Columns.of(rows.index * self.step + self.start, len(rows))))


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class InMemory(Stage):
    """Elements that are at hand. Every read is a copy, so nothing downstream can change them."""

    source: str
    block: Block
    batches: Batching | None = None
    origin: tuple[str, ...] = ()  # The fingerprint of the plan that made them.
    lends: bool = False  # Ragged rows are left for a later stage to copy.
    into: RaggedChoice | None = None  # As for `Collector`.

    @property
    def name(self) -> str:
        return self.source

    def arguments(self) -> dict[str, Any]:
        return {"length": len(self.block)} | ({"of": self.origin} if self.origin else {})

    @cached_property
    def length(self) -> Length:
        return len(self.block)

    @property
    def self_contained(self) -> bool:
        return isinstance(self.block, Columns)

    @cached_property
    def batching(self) -> Batching | None:
        return self.batches

    def spec(self, probe: Probe) -> Tree:
        if isinstance(self.block, Columns):
            return jax.tree.map(without_rows, spec_of(gather_rows(self.block, np.arange(0)).tree))
        # Looking at many elements takes time, so it waits until someone asks for a probe.
        return UNKNOWN if len(self.block) > 32 and probe(self) == UNKNOWN else self._common_spec

    @cached_property
    def _common_spec(self) -> Tree:
        ragged = self.block.ragged_paths()
        found = (flatten(spec_of(element, ragged)) for element in self.block.elements())
        distinct = {(structure, tuple(specs)) for specs, structure in found}
        if len({structure for structure, _ in distinct}) != 1:
            return UNKNOWN
        return merge_specs([structure.unflatten(specs) for structure, specs in distinct])

    def read(self, run: Run, rows: Rows) -> Pending:
        if run.readings is not None and isinstance(self.block, Columns):
            copied = gather_rows(self.block, rows.positions)
            run.readings.append(Reading(self.block, rows.positions, copied))
            return ready(copied)
        if into := self.into:
            return Pending(lambda: Outcome(collected(self.block.take(rows.index), into)))
        gather: Any = lend_rows if self.lends else gather_rows
        return run.copy_ahead(functools.partial(gather, self.block, rows.positions))

    def read_together(self, run: Run, parts: list[Rows]) -> Pending:
        """Its rows are the same in every epoch, so those of several go straight into one block."""
        block, indexes = self.block, [part.index for part in parts]
        are_long = sum(map(len, parts)) >= _LONG_PART * len(parts)
        if are_long and run.readings is None and is_dense(block):
            return run.copy_ahead(functools.partial(gather_parts, block, indexes))
        return self.read(run, Rows(arrays.join(indexes), FIRST_EPOCH))


@final
class _LastIterator:
    """Shared by all forms of one stage. A pickled one has seen none."""

    seen: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _LastIterator, ()


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FromGenerator(Stage):
    make_iterator: Callable[[], Iterable[Any]]
    declared: Tree = UNKNOWN
    into: RaggedChoice | None = None  # As for `Collector`.
    last: _LastIterator = dataclasses.field(default_factory=_LastIterator)

    name = "from_generator"
    length = None
    indexed = False
    live = True

    def details(self) -> dict[str, Any]:
        return {"fn": function_name(self.make_iterator)}

    def spec(self, probe: Probe) -> Tree:
        return probe(self) if self.declared == UNKNOWN else self.declared

    def stream(self, at: Opening) -> Stream:
        iterator = iter(self.make_iterator())
        may_rewind = inspect.isfunction(type(iterator).__iter__)
        if not may_rewind and iterator is self.last.seen:
            raise ValueError(
                "from_generator: the function returned an iterator that was read before, so "
                "elements would be lost. Make a new iterator in each call."
            )
        self.last.seen = iterator
        position = at.state.get("count", 0)
        if sum(1 for _ in itertools.islice(iterator, position)) < position:
            raise ValueError(
                f"from_generator: the state is at element {position}, but the generator ended "
                "before it. It must yield the same elements as when the state was saved."
            )
        ragged, check = ragged_paths(self.declared), spec_check(self.name, self.declared)
        try:
            while True:
                items = Collector(wanted := at.wanted, self.into, ragged, objects=True)
                items.collect(check, itertools.islice(iterator, wanted))
                if len(items) < wanted:
                    break
                yield items.block(), _no_state
        except Exception:
            yield items.block(), _no_state
            raise
        finally:
            if isinstance(iterator, Generator):
                iterator.close()
        yield items.block(), _no_state


def _no_state(count: int) -> dict[str, Any]:
    return {}
