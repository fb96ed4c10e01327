"""Calling a user's function on a block. These objects travel to workers, so they hold no plan."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array
from jaxrebatch.elements.blocks import Batches, Block, Columns, Elements, is_dense, join_blocks
from jaxrebatch.elements.collect import Collector, alike_runs, one_by_one, same
from jaxrebatch.elements.columns import gather_rows
from jaxrebatch.elements.leaves import UnevenListError
from jaxrebatch.elements.ragged import Column, copy_column, flat_values, stack_rows
from jaxrebatch.elements.spec import UNKNOWN, check_specs, quick_check, ragged_paths, spec_of
from jaxrebatch.elements.stacking import RaggedChoice, as_column, transpose
from jaxrebatch.elements.tree import Tree
from jaxrebatch.stages import checks
from jaxrebatch.stages.flow import Outcome, Rows, blame
from jaxrebatch.stages.parts import Parts, UnlikePartsError
from jaxrebatch.stages.randomness import Words, derive


@final
@dataclasses.dataclass(frozen=True)
class Failure:
    """Stands in for an element that failed, until `skip_errors` drops it."""

    error: Exception


def spec_check(stage: str, declared: Tree) -> Callable[[Tree], Tree]:
    """The function that passes on an element that `declared` describes, and raises for any other."""
    if declared == UNKNOWN:
        return same
    plainly_fits = quick_check(declared)

    def check(element: Tree) -> Tree:
        if not plainly_fits(element):
            with checks.naming(stage):
                check_specs(spec_of(element), declared)
        return element

    return check


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Call:
    """What all ways of calling a function share. Each makes one result for each element."""

    fn: Any
    label: str
    seed: tuple[int, int] | None = None  # The user's seed, and the stage's number.
    declared: Tree = UNKNOWN
    tolerant: bool = False  # Gives a `Failure` for an element that fails, and goes on.
    into: RaggedChoice | None = None  # As for `Collector`.
    on_batches: bool = False  # The elements are batches, and the function gets their rows.

    def __call__(self, block: Block, rows: Rows) -> Outcome:
        raise NotImplementedError

    def keys(self, rows: Rows) -> Words | None:
        return self.seed and derive(*self.seed, rows.epoch.noise, rows.index)

    def blame(self, error: Exception, rows: Rows, place: int, detail: str = "") -> Exception:
        return blame(error, self.label, f"element {rows.positions[place]}{detail}")

    def each(
        self, fn: Callable[[Any], Any], items: Iterable[Any], rows: Rows, into: Collector
    ) -> Any:
        """Collects `fn` of each item. Returns the error that stopped it, if one did."""
        rest, check = iter(items), spec_check(self.label, self.declared)
        while True:
            try:
                into.collect(fn if check is same else lambda item: check(fn(item)), rest)
                return None
            except Exception as error:
                self.blame(error, rows, len(into))
                if not self.tolerant:
                    return error
                into.collect(Failure, iter([error]))


@final
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PerElement(Call):
    def __call__(self, block: Block, rows: Rows) -> Outcome:
        fn, items = self.fn, one_by_one(block)
        if (keys := self.keys(rows)) is not None:
            seeds = np.stack([derive(keys, word) for word in range(4)], axis=1)
            fn, items = self._with_generator, zip(items, seeds, strict=True)
        ragged = block.ragged_paths() if self.declared == UNKNOWN else ragged_paths(self.declared)
        results = Collector(len(block), self.into, ragged, objects=False)
        error = self.each(fn, items, rows, results)
        return Outcome(results.block(), error)

    def _with_generator(self, item: tuple[Tree, Words]) -> Tree:
        seed: Any = _ReadySeed(item[1])
        return self.fn(item[0], np.random.Generator(np.random.PCG64(seed)))


class _ReadySeed(ISpawnableSeedSequence):
    """Words that are mixed already. Mixing them again would take longer than most functions."""

    def __init__(self, words: Words) -> None:
        self._words = words
        self._parent: np.random.SeedSequence | None = None

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Array:
        state: Array = self._words.view(dtype)[:n_words]
        return state

    def spawn(self, n_children: int) -> list[Any]:
        self._parent = self._parent or np.random.SeedSequence(self._words.tolist())
        return self._parent.spawn(n_children)


@final
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Fetch(Call):
    """Reads the records whose numbers are the block's elements from the source `fn`."""

    def __call__(self, block: Block, rows: Rows) -> Outcome:
        if (
            isinstance(self.fn, np.ndarray)
            and self.declared == UNKNOWN
            and not self.fn.dtype.hasobject
        ):
            return Outcome(
                gather_rows(Columns.of(np.asarray(self.fn), len(self.fn)), rows.positions)
            )
        numbers: list[int] = rows.index.tolist()
        results = Collector(len(numbers), self.into, ragged_paths(self.declared), objects=True)
        fn, items, failure = self.fn.__getitem__, numbers, None
        if callable(read_many := getattr(self.fn, "__getitems__", None)):
            try:
                records = read_many(list(numbers))
            except Exception as raised:
                failure = raised  # Reading one at a time finds the record.
            else:
                if isinstance(records, Mapping):
                    records = Columns.from_batch(records).elements()
                # A tuple is most often a collated batch, which only its maker can take apart.
                if not isinstance(records, tuple):
                    fn, items = same, self._counted(records, numbers)
        error = self.each(fn, items, rows, results)
        if failure is not None and error is None:
            raise self.blame(failure, rows, 0, " or one read with it")
        return Outcome(results.block(), error)

    def _counted(self, records: Any, numbers: list[int]) -> list[Any]:
        if len(records := list(records)) != len(numbers):
            raise ValueError(
                f"from_source: __getitems__ gave {len(records)} records for {len(numbers)} "
                "indices. Return a list with one record for each index."
            )
        return list(records)


@final
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PerBlock(Call):
    """Calls `fn(columns)`, or `fn(columns, keys)` with a seed, on many rows at once."""

    pure: bool = False  # Neither the function's input nor its result needs to be copied.
    spends: bool = False  # The function gets the block itself, and may change it.
    parts: Parts = dataclasses.field(default_factory=Parts)

    def __call__(self, block: Block, rows: Rows) -> Outcome:
        try:
            return Outcome(self._apply(block, self.keys(rows)))
        except Exception as error:
            failure = error
        return self._up_to_failure(block, rows, failure)

    def spend(self, block: Block, rows: Rows, read_again: Callable[[], Block]) -> Outcome:
        """A call that spares the copy of `block`, for which `read_again` gives an equal."""
        try:
            return Outcome(self._spending._apply(block, self.keys(rows)))
        except UnlikePartsError:
            failure = None
        except Exception as error:
            failure = error
        block = read_again()
        return self(block, rows) if failure is None else self._up_to_failure(block, rows, failure)

    @functools.cached_property
    def _spending(self) -> PerBlock:
        return dataclasses.replace(self, spends=True)

    def _up_to_failure(self, block: Block, rows: Rows, failure: Exception) -> Outcome:
        if len(block) == 1:
            self.blame(failure, rows, 0, self._failing_row(block))
            return (
                Outcome(Elements([Failure(failure)]))
                if self.tolerant
                else Outcome(Elements([]), failure)
            )
        # Halving finds the element, and gives the results before it.
        parts = []
        for half in (slice(0, len(block) // 2), slice(len(block) // 2, len(block))):
            part, found = self(block.slice(half.start, half.stop), rows[half])
            parts.append(part)
            if found is not None:
                return Outcome(join_blocks(parts), found)
        if self.tolerant and any(isinstance(x, Failure) for p in parts for x in p.elements()):
            return Outcome(join_blocks(parts))
        detail = f" to {rows.positions[-1]}, which fail together but not apart"
        return Outcome(Elements([]), self.blame(failure, rows, 0, detail))

    def _failing_row(self, block: Block) -> str:
        row = None
        if self.on_batches and not self.seed:
            with contextlib.suppress(Exception):
                batch = Columns.from_batch(*block.elements())
                for row in range(len(batch)):
                    self._call(batch.slice(row, row + 1), None)
                row = None
        return "" if row is None else f", row {row}"

    def _apply(self, block: Block, keys: Words | None) -> Block:
        if not self.on_batches:
            parts, start = [], 0
            with checks.naming(self.label):
                runs = list(alike_runs(block))
            for run in runs:
                parts.append(self._call(run, keys if keys is None else keys[start:][: len(run)]))
                start += len(run)
            result = join_blocks(parts)
        elif isinstance(block, Batches):
            result = self._on_rows(block, keys)
        else:
            with checks.naming(self.label):
                batches = [Columns.from_batch(batch) for batch in block.elements()]
            result = join_blocks(
                [
                    self._on_rows(
                        Batches(batch, np.array([0, len(batch)])),
                        keys if keys is None else keys[place : place + 1],
                    )
                    for place, batch in enumerate(batches)
                ]
            )
        if self.declared == UNKNOWN:
            return result
        check = spec_check(self.label, self.declared)
        for element in (result.slice(0, 1) if is_dense(result) else result).elements():
            check(element)
        return with_ragged(result, ragged_paths(self.declared))

    def _on_rows(self, batches: Batches, keys: Words | None) -> Batches:
        if keys is not None:
            sizes = batches.sizes
            keys = derive(keys.repeat(sizes), arrays.runs(np.zeros_like(sizes), sizes))
        result = self._call(batches.rows, keys)
        if not isinstance(result, Columns):
            raise ValueError(
                f"{self.label}: the function returned lists of unequal length as a leaf of a "
                "batch. Return jr.Ragged.from_rows(lists)."
            )
        return Batches(result, batches.offsets)

    def _call(self, rows: Columns, keys: Words | None) -> Block:
        # The function gets a copy, so that the block can be run again after it fails halfway.
        is_spent = self.spends and all(map(_is_writable, rows.leaves))
        try:
            if not self.pure and (block := self.parts.call(self.fn, rows, copies=not is_spent)):
                return block
        except UnlikePartsError:
            if is_spent:
                raise
        given = rows if self.pure or is_spent else rows.copy()
        result = self.fn(given.tree) if keys is None else self.fn(given.tree, keys)
        uneven = set()

        def convert(items: Sequence[Any], path: str) -> Column:
            try:
                column = as_column(items[0], path)
            except UnevenListError:
                uneven.add(path)
                return stack_rows(items[0], path)
            if not column.ndim or len(column) != len(rows):
                raise ValueError(
                    f"{self.label}: the function got {len(rows)} rows, and returned shape "
                    f'{column.shape} for leaf "{path}". With batched=True it must return one '
                    "row for each row. Leave batched=True out to map whole elements."
                )
            return column if self.pure or _is_part_of(given, column) else copy_column(column)

        with checks.naming(self.label):
            block = Columns.of(transpose([result], convert), len(rows))
        if not self.pure:
            self.parts.learn(rows, result)
        # Lists that happen to be uneven make no ragged leaf: in another block they may be even.
        return Elements(block.elements(), block.ragged_paths() - uneven) if uneven else block


def _is_writable(column: Column) -> bool:
    return isinstance(column, np.ndarray) and column.flags.writeable and column.flags.c_contiguous


def _is_part_of(given: Columns, column: Column) -> bool:
    """Whether `column` is a view of the input. Any other may be a buffer that the user reuses."""
    return any(np.may_share_memory(flat_values(column), flat_values(leaf)) for leaf in given.leaves)


def with_ragged(block: Block, paths: frozenset[str]) -> Block:
    """`block`, with the leaves at `paths` bound to be ragged in a batch."""
    if isinstance(block, Columns):
        return block.with_ragged(RaggedChoice(inherited=paths))
    return Elements(block.items, block.ragged | paths) if isinstance(block, Elements) else block
