"""Gathering elements that come one at a time into blocks."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxrebatch.elements.blocks import Block, Columns, Elements, rebuild
from jaxrebatch.elements.leaves import SCALARS
from jaxrebatch.elements.slots import Slot, slot_for
from jaxrebatch.elements.spec import spec_of
from jaxrebatch.elements.stacking import RaggedChoice, stack
from jaxrebatch.elements.tree import Structure, Tree, detach, flatten, leaf_paths

_NO_MORE = object()
_UNPACKED = 256  # More elements at once would fill the cache, and set off the garbage collector.


class Collector:
    """Copies each element as it comes, since its maker may reuse the memory.

    `into` says that a batch follows, and which leaves it takes at any length. Elements are then
    written straight into columns, for as long as they are alike. `ragged` are those that are rows
    of a ragged column already.
    """

    def __init__(
        self, size: int, into: RaggedChoice | None, ragged: frozenset[str], *, objects: bool
    ) -> None:
        self._size, self._ragged, self._objects = size, ragged, objects
        self._into = into and dataclasses.replace(into, inherited=ragged)
        self._items: list[Tree] = []
        self._structure: Structure = None
        self._slots: list[Slot] = []
        # For each leaf: its key, its type, and its slot's fields. Plain tuples unpack fastest.
        self._writes: list[tuple[Any, ...]] = []
        self._is_flat_dict = False  # Then leaves are looked up, which beats flattening.
        self._count = 0

    def __len__(self) -> int:
        return self._count or len(self._items)

    def collect(self, make: Callable[[Any], Tree], items: Iterator[Any]) -> None:
        """Adds `make` of each item. After an error, it can go on with the rest of `items`."""
        for item in items:
            element = make(item)
            if self._into and (self._count or self._start(element, self._into)):
                if (element := self._write_while_alike(element, make, items)) is _NO_MORE:
                    return
                self._items, self._count = self._written(), 0
            self._into = None
            self._items.append(detach(element, objects=self._objects))

    def _start(self, element: Tree, into: RaggedChoice) -> bool:
        leaves, self._structure = flatten(element, lambda x: isinstance(x, list))
        self._is_flat_dict = type(element) is dict and self._structure.num_nodes == len(leaves) + 1
        keys = self._structure.node_data()[1] if self._is_flat_dict else range(len(leaves))
        for key, leaf, is_ragged in zip(keys, leaves, _chosen(into, self._structure), strict=True):
            if (slot := self._slot(leaf, is_ragged=is_ragged)) is None:
                return False
            self._slots.append(slot)
            self._writes.append((key, type(leaf), slot.rows, slot.convert, slot.shape, slot.dtype))
        return bool(leaves)

    def _slot(self, leaf: Any, *, is_ragged: bool) -> Slot | None:
        return slot_for(leaf, self._size, is_ragged=is_ragged)

    def _write_while_alike(
        self, element: Tree, make: Callable[[Any], Tree], items: Iterator[Any]
    ) -> Tree:
        """Writes `element` and those after it. Returns the first that is unlike the others."""
        writes, is_flat_dict, structure = self._writes, self._is_flat_dict, self._structure
        while True:
            if is_flat_dict and (type(element) is not dict or len(element) != len(writes)):
                return element
            try:
                leaves = element if is_flat_dict else structure.flatten_up_to(element)
                for key, kind, rows, convert, shape, dtype in writes:
                    if type(leaf := leaves[key]) is not kind:
                        return element
                    if shape and (leaf.shape != shape or leaf.dtype != dtype):
                        return element
                    rows[self._count] = convert(leaf) if convert else leaf
            except KeyError, ValueError:
                return element
            self._count += 1
            del element, leaves, leaf  # The next one gets its memory, which is in the cache.
            if (item := next(items, _NO_MORE)) is _NO_MORE:
                return _NO_MORE
            element = make(item)

    def _written(self) -> list[Tree]:
        """The elements so far. Scalars are as they came."""
        columns = [
            slot.finish(slot.rows[: self._count]) if slot.convert else slot.rows[: self._count]
            for slot in self._slots
        ]
        return rebuild(self._structure, columns, self._count)

    def block(self) -> Block:
        if not self._count:
            return Elements(self._items, self._ragged)
        try:
            leaves = [slot.finish(slot.rows[: self._count]) for slot in self._slots]
        except OverflowError:
            return Elements(self._written(), self._ragged)
        block = Columns(self._structure, leaves, self._count)
        return block.with_ragged(RaggedChoice(inherited=self._ragged))


def _chosen(choice: RaggedChoice, structure: Structure) -> list[bool]:
    """For each leaf, whether it is ragged if it is a sequence."""
    if choice == RaggedChoice() or choice.everything:
        return [choice.everything] * int(structure.num_leaves)
    return [choice.includes(path, is_scalar=False) for path in leaf_paths(structure)]


class _ExactCollector(Collector):
    """Makes columns only of leaves that have one shape, and that come out of them as they went in."""

    def _slot(self, leaf: Any, *, is_ragged: bool) -> Slot | None:
        stays = isinstance(leaf, SCALARS) or (type(leaf) is np.ndarray and leaf.ndim > 0)
        return super()._slot(leaf, is_ragged=False) if stays else None


def one_by_one(block: Block) -> Iterator[Tree]:
    """The elements of `block`, which is taken apart only as they are needed."""
    parts = itertools.pairwise([*range(0, len(block), _UNPACKED), len(block)])
    return itertools.chain.from_iterable(block.slice(*part).elements() for part in parts)


def same(value: Any) -> Any:
    return value


def collected(block: Block, into: RaggedChoice, kind: type[Collector] = Collector) -> Block:
    """A copy of `block`, as columns if its elements are alike."""
    collector = kind(len(block), into, block.ragged_paths(), objects=False)
    collector.collect(same, iter(block.elements()))
    return collector.block()


def compact(block: Block) -> Block:
    """`block` as columns, if its elements are alike and come out of columns as they went in."""
    is_list = isinstance(block, Elements)
    return collected(block, RaggedChoice(), _ExactCollector) if is_list else block


def alike_runs(block: Block) -> Iterator[Columns]:
    """The elements as columns, in runs of equal shapes and dtypes.

    No element is converted for its neighbours' sake, so the size of the block does not matter.
    """
    if isinstance(block := compact(block), Columns):
        yield block
        return
    choice = RaggedChoice(inherited=block.ragged_paths())

    def form(element: Tree) -> Any:
        specs, structure = flatten(spec_of(element, choice.inherited))
        return structure, [(s.dtype, s.shape and s.shape[s.ragged :]) for s in specs]

    for _, group in itertools.groupby(block.elements(), form):
        elements = list(group)
        yield Columns.of(stack(elements, choice), len(elements))
