"""Batches of rows padded to one length."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.elements.arrays import Array, Index
from jaxrebatch.elements.blocks import Batches, Block, Columns, Elements
from jaxrebatch.elements.leaves import UnevenListError, as_array
from jaxrebatch.elements.padding import pad_value_for, resized
from jaxrebatch.elements.ragged import Column, Ragged, flat_values, is_nested, padded, stack_rows
from jaxrebatch.elements.spec import UNKNOWN, Spec, with_rows
from jaxrebatch.elements.stacking import SEQUENCES, stack_leaf, transpose
from jaxrebatch.elements.tree import (
    Tree,
    by_path,
    check_settings,
    leaf_name,
    path_name,
    setting_for,
)
from jaxrebatch.stages import checks
from jaxrebatch.stages.batch import Batch, type_empty_lists
from jaxrebatch.stages.flow import Outcome, Run
from jaxrebatch.stages.sources import InMemory
from jaxrebatch.stages.stage import Probe, Stage, known_spec

# One dimension: the longest in the batch, a fixed length, or the smallest of a list that fits.
type Size = int | list[int] | None
# A leaf's first dimension, or a tuple with an entry for each of its dimensions.
type LeafLength = Size | tuple[Size, ...]
type PadLength = LeafLength | Mapping[str, LeafLength]


def checked_lengths(stage: str, length: Any) -> Any:
    if isinstance(length, Mapping):
        return {path: checked_lengths(stage, size) for path, size in sorted(length.items())}
    if isinstance(length, tuple):
        return tuple(checked_lengths(stage, size) for size in length)
    if isinstance(length, list | range) or np.ndim(length) == 1:
        checks.integer(stage, "the number of lengths", len(length), least=1)
        return sorted({checks.integer(stage, "length", size, least=1) for size in length})
    return None if length is None else checks.integer(stage, "length", length, least=1)


def shown_values(pad_value: Any) -> Any:
    """Pad values as Python values, whose `repr` does not depend on NumPy's version."""
    return jax.tree.map(lambda value: np.asarray(value).tolist(), pad_value)


def fixed_size_leaves(stage: Stage) -> frozenset[str]:
    """The leaves that the plan shows to have one size beside others that vary: not sequences."""
    if any(isinstance(s, InMemory) and isinstance(s.block, Elements) for s in stage.walk()):
        return frozenset()  # Sequences in a list may be equally long by chance.
    shapes = {path: spec.shape for path, spec in by_path(known_spec(stage)).items() if spec.shape}
    fixed = frozenset(path for path, shape in shapes.items() if None not in shape)
    return fixed if len(fixed) < len(shapes) else frozenset()


@final
@dataclasses.dataclass(frozen=True)
class Pad:
    """Pads every dimension of every leaf. One `length` for all leaves spares those in `fixed`."""

    length: PadLength
    pad_value: Any
    truncate: bool
    fixed: frozenset[str]
    is_static: bool = False  # Whether every batch gets the same shapes.
    is_guess: bool = False  # Whether the plan shows too little to be sure of that.

    @classmethod
    def after(cls, stage: Stage, length: PadLength, pad_value: Any, truncate: bool) -> Pad:
        pad = cls(length, pad_value, truncate, fixed_size_leaves(stage))
        specs = by_path(known_spec(stage))
        if UNKNOWN not in specs.values():
            pad.check_paths(list(specs))
        if is_guess := any(spec.shape is None for spec in specs.values()):
            # Later dimensions rarely vary, and hosts check that they agree.
            sizes = length.values() if isinstance(length, Mapping) else [length]
            is_static = all(isinstance(size, int) for size in sizes)
        else:
            is_static = all(
                None not in (pad.padded(s, path).shape or ()) for path, s in specs.items()
            )
        return dataclasses.replace(pad, is_static=is_static, is_guess=is_guess)

    @property
    def row_wise(self) -> bool:
        return self.is_static

    @property
    def pad_values(self) -> Callable[[str], Any] | None:
        return None if self.is_static else self.value

    def value(self, path: str) -> Any:
        return setting_for(path, self.pad_value, 0)

    def arguments(self) -> dict[str, Any]:
        return {"length": self.length, "pad_value": shown_values(self.pad_value)} | (
            {"truncate": True} if self.truncate else {}
        )

    def check_paths(self, paths: Sequence[str]) -> None:
        check_settings(paths, length=self.length, pad_value=self.pad_value)

    def _sizes(self, path: str, rank: int) -> list[Size]:
        is_named = isinstance(self.length, Mapping)
        length = (
            setting_for(path, self.length, None) if is_named or path not in self.fixed else None
        )
        sizes = list(length) if isinstance(length, tuple) else [length]
        if len(sizes) > rank and (
            rank or (isinstance(self.length, Mapping) and path in self.length)
        ):
            raise ValueError(
                f"length is {length} for {leaf_name(path)}, which has {rank} dimensions. A tuple "
                "has an entry for each dimension; give a choice of lengths as a list."
            )
        return (sizes + [None] * rank)[:rank]

    def padded(self, spec: Spec, path: str) -> Spec:
        if spec.shape is None:
            return Spec(None, spec.dtype)
        pairs = zip(spec.shape, self._sizes(path, len(spec.shape)), strict=True)
        return Spec(
            [n if size is None else size if isinstance(size, int) else None for n, size in pairs],
            spec.dtype,
        )

    def spec(self, stage: Batch, probe: Probe) -> Tree:
        return jax.tree.map_with_path(
            lambda keys, spec: with_rows(
                self.padded(spec, path_name(keys)), stage.cuts.static_size
            ),
            stage.input.spec(probe),
        )

    def _pads_all_alike(self, block: Columns) -> bool:
        """Whether each row gets the same shapes, whichever batch it is in."""
        return self.is_static and all(
            not is_nested(leaf) and isinstance(self._sizes(path, leaf.ndim - 1)[0], int)
            for leaf, path in zip(block.leaves, block.paths, strict=True)
            if isinstance(leaf, Ragged)
        )

    def assemble(self, run: Run, stage: Stage, block: Block, offsets: Index, first: int) -> Outcome:
        # One batch at a time gives those before a faulty one.
        with contextlib.suppress(ValueError):
            if isinstance(block, Columns) and self._pads_all_alike(block):
                rows = self.pad(run, stage, block.slice(0, offsets[-1]), first)
                return Outcome(Batches(rows, offsets))
        batches: list[Tree] = []
        for start, stop in itertools.pairwise(offsets.tolist()):
            try:
                rows = self.pad(
                    run,
                    stage,
                    block.slice(start, stop) if stop > start else block.slice(0, 1),
                    first + start,
                )
            except (ValueError, TypeError) as error:
                return Outcome(Elements(batches), error)
            batches.append(rows.slice(0, stop - start).tree)
        return Outcome(Elements(batches))

    def pad(self, run: Run, stage: Stage, block: Block, first: int) -> Columns:
        """All of `block` as one batch."""
        with checks.naming(stage.name):
            if not isinstance(block, Columns):
                rows = transpose(
                    block.elements(), lambda x, path: self._stack(x, path, first), first
                )
                block = type_empty_lists(run, stage, Columns.of(rows, len(block)))
            self.check_paths(block.paths)
            return block.map(lambda column, path: self._dense(run, column, path, first))

    def _stack(self, items: Sequence[Any], path: str, first: int) -> Column:
        try:
            return stack_leaf(items, path, SEQUENCES, first)
        except ValueError:  # Dimensions beyond the first differ too, or the error comes again.
            parts = [self._as_array(item, path) for item in items]
        sizes = [part.shape[1:] for part in parts if part.shape != (0,)]
        if len(set(map(len, sizes))) > 1 or not all(part.ndim for part in parts):
            raise ValueError(
                f"cannot pad {leaf_name(path)}: its elements differ in rank, with shapes "
                f"{sorted({part.shape for part in parts})[:4]}. Give them one rank in a map."
            )
        trailing, value = tuple(map(max, zip(*sizes, strict=True))), self.value(path)
        rows: list[Any] = [
            resized(part, trailing, value, path) if part.shape != (0,) else [] for part in parts
        ]
        return stack_rows(rows, path, first)

    def _as_array(self, item: Any, path: str) -> Array:
        try:
            return self._unragged(item, path) if isinstance(item, Ragged) else as_array(item, path)
        except UnevenListError:
            return self._unragged(stack_rows(item, path), path)

    def _unragged(self, column: Ragged, path: str) -> Array:
        return column.to_dense(pad_value=self._value_for(column, path))

    def _value_for(self, column: Ragged, path: str) -> Any:
        return pad_value_for(flat_values(column), self.value(path), path)

    def _dense(self, run: Run, column: Column, path: str, first: int) -> Array:
        sizes = self._sizes(path, column.ndim - 1)
        if isinstance(column, Ragged):
            lengths = column.lengths
            longest = int(lengths.max(initial=0))
            element = f"element {first + int(lengths.argmax())}" if longest else ""
            length = self._fitting(sizes[0], longest, path, element)
            rows = column.truncate(length) if longest > length else column
            column = run.copy(functools.partial(padded, rows, length, self._value_for(rows, path)))
            sizes[0] = length
        pairs = zip(sizes, column.shape[1:], strict=True)
        shape = tuple(self._fitting(size, longest, path, "an element") for size, longest in pairs)
        return resized(column, shape, self.value(path), path)

    def _fitting(self, size: Size, longest: int, path: str, element: str) -> int:
        if size is None:
            return longest
        choices = [size] if isinstance(size, int) else size
        if longest > choices[-1] and not self.truncate:
            raise ValueError(
                f"{leaf_name(path)} has length {longest} in {element}, more than {choices[-1]}. "
                "Give a larger length, or pass truncate=True to cut it."
            )
        return choices[min(bisect.bisect_left(choices, longest), len(choices) - 1)]
