"""The contract of a stage. A stage and its inputs are a plan, which never changes."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

from jaxrebatch.elements.blocks import Block
from jaxrebatch.elements.spec import UNKNOWN
from jaxrebatch.elements.tree import Tree
from jaxrebatch.stages import checks
from jaxrebatch.stages.batching import ENDLESS, Batching, Length
from jaxrebatch.stages.flow import (
    Opening,
    Outcome,
    Pending,
    Rows,
    Run,
    Stream,
    chunks,
    running_ahead,
)
from jaxrebatch.stages.options import Options
from jaxrebatch.stages.randomness import Epoch

# Finds a stage's specs by running it for one element.
type Probe = Callable[[Stage], Tree]

MAX_LENGTH = 2**62


@dataclasses.dataclass(frozen=True)
class Share:
    """One of `count` disjoint parts that are together complete."""

    index: int
    count: int
    # Takes the next part in each repetition, so that no lane is always left with the smallest.
    rotates: bool = False

    @classmethod
    def checked(cls, stage: str, num_shards: Any, index: Any) -> Share:
        count = checks.integer(stage, "num_shards", num_shards, least=1)
        if (number := checks.integer(stage, "index", index, least=0)) >= count:
            raise ValueError(f"{stage}: index is {number}. Give one from 0 to {count - 1}.")
        return cls(number, count)

    def part(self, epoch: Epoch) -> int:
        return (self.index + (int(epoch.order[0]) if self.rotates else 0)) % self.count


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stage(abc.ABC):
    """A step of a plan. The defaults suit a stage that only chooses among its input's elements.

    An indexed stage implements `read` or `choose`, and any other `stream`. Most do both, to suit
    their input.
    """

    inputs: tuple[Stage, ...]

    # Which elements come out depends on their positions, so the input cannot be divided in lanes.
    counts_elements: ClassVar[bool] = False
    # Given the same elements in another order, it gives the same elements.
    ignores_order: ClassVar[bool] = False
    # When indexed, it asks its input for other positions, and passes on the answer as it is.
    only_chooses: ClassVar[bool] = False
    # Only hands its input to JAX, which holds the GIL and may be done on any thread.
    only_places: ClassVar[bool] = False
    # Makes plans while it runs, which may shuffle.
    nests: ClassVar[bool] = False
    # Its elements are the paths of files.
    lists_files: ClassVar[bool] = False
    # Groups its input's elements into batches.
    makes_batches: ClassVar[bool] = False
    # Only decides how the plan runs, so it is not part of the fingerprint.
    runtime_only: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The name of the method that builds it."""

    def arguments(self) -> dict[str, Any]:
        """The parameters that decide the output. Their `repr`s make the fingerprint."""
        return {}

    def details(self) -> dict[str, Any]:
        """More parameters to show, which are not in the fingerprint."""
        return {}

    def spec(self, probe: Probe) -> Tree:
        return self.input.spec(probe)

    def read(self, run: Run, rows: Rows) -> Pending:
        raise NotImplementedError(f"{self.name} is not indexed")

    def choose(self, run: Run, rows: Rows) -> list[Rows]:
        """For a stage that `only_chooses`: where `rows` are in its input, in one part or more."""
        return [rows]

    def stream(self, at: Opening) -> Stream:
        raise NotImplementedError(f"{self.name} is not a stream")

    @cached_property
    def length(self) -> Length:
        return self.input.length

    @cached_property
    def indexed(self) -> bool:
        return all(stage.indexed for stage in self.inputs)

    @cached_property
    def batching(self) -> Batching | None:
        batching = self.input.batching if self.inputs else None
        return batching and batching.reordered()

    @cached_property
    def may_be_endless(self) -> bool:
        if self.length is not None:
            return self.length == ENDLESS
        return any(stage.may_be_endless for stage in self.inputs)

    @cached_property
    def live(self) -> bool:
        """Whether the source may wait on the consumer, so that nothing reads it without need."""
        return any(stage.live for stage in self.inputs)

    @cached_property
    def reshuffle(self) -> tuple[int, int | None] | None:
        """The seed and buffer size of the last shuffle that follows the epoch, if there is one."""
        return next((stage.reshuffle for stage in self.inputs if stage.reshuffle), None)

    @cached_property
    def varies(self) -> bool:
        """Whether epochs may differ in more than their order."""
        return any(s.varies or (s.reshuffle and not self.ignores_order) for s in self.inputs)

    @cached_property
    def rotation(self) -> int:
        """In how many repetitions a lane gets each share of the records once."""
        return max((stage.rotation for stage in self.inputs), default=1)

    @cached_property
    def options(self) -> Options:
        options = Options()
        for stage in self.inputs:
            options = options.merged(stage.options)
        return options

    @cached_property
    def lookahead(self) -> int:
        """How many elements to keep ready in the background. Indexed stages run as one."""
        return max((stage.lookahead for stage in self.inputs), default=0) if self.indexed else 0

    @cached_property
    def optimized(self) -> dict[Options, Stage | None]:
        """The optimizer's results for this plan."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """Without what was worked out from the fields, which need not be picklable."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def hidden(self) -> bool:
        """Whether another stage's method adds it, so that it is shown as part of that one."""
        return False

    @property
    def is_noop(self) -> bool:
        return False

    @property
    def self_contained(self) -> bool:
        """Whether its output rests only on its input and its arguments, or on `Run.readings`."""
        return self.only_chooses

    @property
    def row_wise(self) -> bool:
        """Whether it treats each row of a batch on its own, and so cannot tell how they are cut."""
        return False

    @property
    def transparent(self) -> bool:
        """Whether, as a stream, its state is that of its input."""
        return False

    @property
    def keeps_prefix(self) -> bool:
        """Whether more input only adds elements, apart from a last batch or window."""
        return True

    def consumed(self, count: int) -> int:
        """How many elements of an indexed input the first `count` elements rest on."""
        return count

    def input_unit(self, unit: int) -> int:
        """How many input elements are of use only together, if `unit` of its own are."""
        return 1

    @property
    def pad_values(self) -> Callable[[str], Any] | None:
        """Each leaf's pad value, by path, if it pads its batches to lengths that vary."""
        return None

    def first_inner(self, at: Opening) -> Stage | None:
        """For a stage that `nests`: the first plan that it makes."""
        return None

    def resized(self, size: int) -> Stage:
        """For a stage that makes batches: the same with `size` rows in each."""
        raise NotImplementedError(f"{self.name} makes no batches")

    def divided(self, share: Share, *, whole_files: bool) -> Stage | None:
        """For a source of files: the stage that reads only `share`, or None if it has no way to.

        With `whole_files`, no file is divided.
        """
        return None

    @property
    def input(self) -> Stage:
        return self.inputs[0]

    def with_inputs(self, inputs: Sequence[Stage]) -> Self:
        if all(new is old for new, old in zip(inputs, self.inputs, strict=True)):
            return self
        return dataclasses.replace(self, inputs=tuple(inputs))

    def walk(self) -> Iterator[Stage]:
        """All stages of the plan, inputs first."""
        for stage in self.inputs:
            yield from stage.walk()
        yield self

    def rewrite(self, change: Callable[[Stage], Stage]) -> Stage:
        """The plan with `change` applied to every stage, inputs first.

        Each stage keeps its length, and stays a stream or stays indexed. A simpler input may show
        enough to index a stage, whose state would then take another form.
        """
        found = change(self.with_inputs([stage.rewrite(change) for stage in self.inputs]))
        return found if (found.length, found.indexed) == (self.length, self.indexed) else self

    def label(self, shown: dict[str, Any] | None = None) -> str:
        shown = self.details() | self.arguments() if shown is None else shown
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in shown.items())})"

    def __repr__(self) -> str:
        return self.label()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Transform(Stage):
    """A stage that makes one element of each input element, and keeps nothing in between."""

    def transform(self, run: Run, source: Pending, rows: Rows) -> Pending:
        return source

    @cached_property
    def batching(self) -> Batching | None:
        batching = self.input.batching
        return batching if self.row_wise or batching is None else batching.mapped()

    @property
    def transparent(self) -> bool:
        return True

    def input_unit(self, unit: int) -> int:
        return unit

    def read(self, run: Run, rows: Rows) -> Pending:
        return self.transform(run, run.read(self.input, rows), rows)

    def stream(self, at: Opening) -> Stream:
        return running_ahead(
            (self.transform(at.run, ready(chunk.block), chunk.rows(at.epoch)), chunk.marks)
            for chunk in chunks(at.open(self.input, at.state), at)
        )


def ready(block: Block) -> Pending:
    return Pending(lambda: Outcome(block))


class Verbatim(str):
    """Shown without quotes in a stage's label."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def function_name(fn: object) -> Verbatim:
    return Verbatim(getattr(fn, "__name__", type(fn).__name__))


def known_spec(stage: Stage) -> Tree:
    """The specs as far as the plan shows them without running anything."""
    return stage.spec(lambda _: UNKNOWN)


def unknown_length(stage: Stage) -> Length:
    """The length of a stage that drops some of its input."""
    return stage.input.length if stage.input.length in (0, ENDLESS) else None


def known_length(length: Length, what: str) -> int:
    if length is None or length == ENDLESS:
        cause = "depends on its data" if length is None else "is endless"
        raise TypeError(f"the length of this {what} {cause}, so it has no len().")
    return int(length)


def checked_length(stage: Stage, length: Length) -> Length:
    if length is not None and MAX_LENGTH < length < ENDLESS:
        raise ValueError(
            f"{stage.name}: {length} elements are past the limit of 2**62. Use fewer, or repeat() "
            "without a count."
        )
    return length


def outline_stages(stage: Stage) -> list[tuple[str, Stage]]:
    """A line for each stage, from the source on. The inputs of a junction are indented."""
    lines = []
    for branch in stage.inputs:
        for number, (line, source) in enumerate(outline_stages(branch)):
            margin = "" if len(stage.inputs) == 1 else "| " if number else "+ "
            lines.append((margin + line, source))
    return lines if stage.hidden else [*lines, (stage.label(), stage)]


def outline_plan(stage: Stage) -> list[str]:
    return [line for line, _ in outline_stages(stage)]
