"""Batches of elements of similar length."""

import bisect
import dataclasses
import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.elements.blocks import Elements
from jaxrebatch.elements.spec import UNKNOWN, with_rows
from jaxrebatch.elements.tree import (
    Tree,
    by_path,
    check_paths,
    path_name,
)
from jaxrebatch.stages import checks
from jaxrebatch.stages.batching import Batching, Length
from jaxrebatch.stages.calls import PerElement
from jaxrebatch.stages.flow import Marks, Opening, Stream
from jaxrebatch.stages.grouping import Place, groups
from jaxrebatch.stages.padding import Pad, Size
from jaxrebatch.stages.stage import Probe, Stage, function_name, known_spec, unknown_length


@final
@dataclasses.dataclass(frozen=True)
class BoundaryOf:
    """The length that an element is padded to."""

    length_fn: Callable[[Any], Any]
    boundaries: tuple[int, ...]
    overflows: bool  # There is a bucket for longer elements, at each multiple of the last boundary.
    truncate: bool

    def __call__(self, element: Any) -> int:
        length = self.length_fn(element)
        try:
            bucket = bisect.bisect_left(self.boundaries, operator.index(length))
        except TypeError:
            raise TypeError(
                f"bucket_by_length: length_fn returned {length!r}. Return an int."
            ) from None
        if bucket < len(self.boundaries):
            return self.boundaries[bucket]
        last = self.boundaries[-1]
        if not (self.overflows or self.truncate):
            raise ValueError(
                f"bucket_by_length: an element has length {length}, more than the last boundary, "
                f"{last}. Add a larger boundary, or pass truncate=True to cut it."
            )
        return int(-(-length // last) * last) if self.overflows else last


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bucket(Stage):
    boundary_of: BoundaryOf
    sizes: tuple[int, ...]
    pad: Pad
    padded: tuple[str, ...] | None  # The leaves that are padded to the boundary, if not all.

    name = "bucket_by_length"
    indexed = False
    makes_batches = True

    def __post_init__(self) -> None:
        known_spec(self)

    def arguments(self) -> dict[str, Any]:
        padding = {k: v for k, v in self.pad.arguments().items() if k != "length"}
        chosen = {} if self.padded is None else {"padded": list(self.padded)}
        return (
            {"boundaries": list(self.boundary_of.boundaries), "batch_sizes": list(self.sizes)}
            | padding
            | chosen
        )

    def details(self) -> dict[str, Any]:
        return {"length_fn": function_name(self.boundary_of.length_fn)}

    @cached_property
    def length(self) -> Length:
        return unknown_length(self)

    @cached_property
    def batching(self) -> Batching:
        boundaries = self.boundary_of.boundaries
        lengths = (*boundaries, 2 * boundaries[-1])[: len(self.sizes)]
        return Batching(self.sizes, nonempty=True, lengths=lengths)

    @property
    def pad_values(self) -> Callable[[str], Any]:
        return self.pad.value

    def resized(self, size: int) -> Stage:
        return dataclasses.replace(self, sizes=(size,) * len(self.sizes))

    def _pad_to(self, length: Size) -> Pad:
        lengths = length if self.padded is None else dict.fromkeys(self.padded, length)
        return dataclasses.replace(self.pad, length=lengths)

    def spec(self, probe: Probe) -> Tree:
        pad, specs = self._pad_to(list(self.boundary_of.boundaries)), self.input.spec(probe)
        with checks.naming(self.name):
            if UNKNOWN not in jax.tree.leaves(specs):
                check_paths(self.padded or (), list(by_path(specs)), "padded=")
            return jax.tree.map_with_path(
                lambda keys, s: with_rows(pad.padded(s, path_name(keys)), None), specs
            )

    def _size_of(self, boundary: int) -> int:
        return self.sizes[bisect.bisect_left(self.boundary_of.boundaries, boundary)]

    def stream(self, at: Opening) -> Stream:
        call = PerElement(fn=self.boundary_of, label=self.label())
        for finished in groups(at, self, call, self._size_of, 1 if self.live else min(self.sizes)):
            batches, marks = Elements([]), _marks([group.place for group in finished])
            try:
                for boundary, block, place in finished:
                    batches.items.append(
                        self._pad_to(boundary).pad(at.run, self, block, place.span.first).tree
                    )
            except (ValueError, TypeError) as error:
                error.add_note(
                    "length_fn must give the longest of the leaves that padded= names, by default all."
                )
                yield batches, marks
                raise
            yield batches, marks


def _marks(places: Sequence[Place]) -> Marks:
    return lambda k: places[k - 1].state(again=False)


def bucketed(
    source: Stage,
    length_fn: Callable[[Any], Any],
    boundaries: Sequence[int],
    batch_sizes: Any,
    pad: Pad,
    padded: Any,
) -> Stage:
    name = "bucket_by_length"
    checks.function(name, "length_fn", length_fn)
    edges = tuple(checks.integer(name, "a boundary", edge, least=1) for edge in boundaries)
    if not edges or list(edges) != sorted(set(edges)):
        raise ValueError(f"{name}: the boundaries are {list(edges)}. Give one or more, rising.")
    given = batch_sizes if np.ndim(batch_sizes) else [batch_sizes] * len(edges)
    sizes = tuple(checks.integer(name, "a batch size", size, least=1) for size in given)
    if len(sizes) - len(edges) not in (0, 1):
        raise ValueError(
            f"{name}: there are {len(sizes)} batch sizes for {len(edges)} boundaries. Give one for "
            "each, and at most one more for longer elements."
        )
    boundary_of = BoundaryOf(length_fn, edges, len(sizes) > len(edges), pad.truncate)
    paths = checks.paths(name, "padded", padded)
    return Bucket((source,), boundary_of, sizes, pad, paths if isinstance(paths, tuple) else None)
