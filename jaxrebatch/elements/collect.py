"""Gathering elements that come one at a time into blocks."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.blocks import Block, Columns, Elements
from jaxrebatch.elements.leaves import stack_scalars
from jaxrebatch.elements.spec import spec_of
from jaxrebatch.elements.stacking import RaggedChoice, stack
from jaxrebatch.elements.tree import Structure, Tree, detach, flatten

_PLAIN = (bool, int, float, str, bytes, np.number, np.bool_)
_NO_MORE = object()


class Collector:
    """Copies each element as it comes, since its maker may reuse the memory.

    With `columnar`, elements are written straight into columns, for as long as they are alike.
    """

    def __init__(self, size: int, *, columnar: bool, objects: bool) -> None:
        self._size, self._objects = size, objects
        self._items: list[Tree] = []
        self._structure: Structure = None
        # For each leaf: its key, column, type, shape and dtype. The column of scalars is a list.
        self._slots: list[tuple[Any, Any, type[Any], tuple[int, ...], Any]] = []
        self._is_flat_dict = False  # Then leaves are looked up, which beats flattening.
        self._count = 0
        self._is_columnar = columnar

    def __len__(self) -> int:
        return self._count or len(self._items)

    def collect(self, make: Callable[[Any], Tree], items: Iterator[Any]) -> None:
        """Adds `make` of each item. After an error, it can go on with the rest of `items`."""
        for item in items:
            element = make(item)
            if self._is_columnar and (self._count or self._start(element)):
                if (element := self._write_while_alike(element, make, items)) is _NO_MORE:
                    return
                self._items, self._count = self._written(), 0
            self._is_columnar = False
            self._items.append(detach(element, objects=self._objects))

    def _start(self, element: Tree) -> bool:
        leaves, self._structure = flatten(element, lambda x: isinstance(x, list))
        if not leaves or not all(map(_fits_column, leaves)):
            return False
        self._is_flat_dict = type(element) is dict and self._structure.num_nodes == len(leaves) + 1
        keys = self._structure.node_data()[1] if self._is_flat_dict else range(len(leaves))
        self._slots = [
            (key, arrays.empty((self._size, *x.shape), x.dtype), np.ndarray, x.shape, x.dtype)
            if type(x) is np.ndarray
            else (key, [None] * self._size, type(x), (), None)
            for key, x in zip(keys, leaves, strict=True)
        ]
        return True

    def _write_while_alike(
        self, element: Tree, make: Callable[[Any], Tree], items: Iterator[Any]
    ) -> Tree:
        """Writes `element` and those after it. Returns the first that is unlike the others."""
        slots, is_flat_dict, structure = self._slots, self._is_flat_dict, self._structure
        while True:
            if is_flat_dict and (type(element) is not dict or len(element) != len(slots)):
                return element
            try:
                leaves = element if is_flat_dict else structure.flatten_up_to(element)
                for key, column, kind, shape, dtype in slots:
                    if type(leaf := leaves[key]) is not kind:
                        return element
                    if shape and (leaf.shape != shape or leaf.dtype != dtype):
                        return element
                    column[self._count] = leaf
            except KeyError, ValueError:
                return element
            self._count += 1
            del element, leaves, leaf  # The next one gets its memory, which is in the cache.
            if (item := next(items, _NO_MORE)) is _NO_MORE:
                return _NO_MORE
            element = make(item)

    def _written(self) -> list[Tree]:
        return list(map(self._structure.unflatten, zip(*self._columns(), strict=True)))

    def _columns(self) -> list[Any]:
        return [column[: self._count] for _, column, *_ in self._slots]

    def block(self, ragged: frozenset[str] = frozenset()) -> Block:
        if not self._count:
            return Elements(self._items, ragged)
        columns = self._columns()
        try:
            leaves = [stack_scalars(c, "") if isinstance(c, list) else c for c in columns]
        except ValueError:  # Integers that no dtype holds are for `batch` to report.
            return Elements(self._written(), ragged)
        block = Columns(self._structure, leaves, self._count)
        return block.with_ragged(RaggedChoice(inherited=ragged))


def same(value: Any) -> Any:
    return value


def _fits_column(leaf: Any) -> bool:
    if type(leaf) is np.ndarray:
        return leaf.ndim > 0 and arrays.is_placeable(leaf.dtype)
    return isinstance(leaf, _PLAIN)


def compact(block: Block) -> Block:
    """`block` as columns, if its elements are alike and come out of columns as they went in."""
    if not isinstance(block, Elements):
        return block
    collector = Collector(len(block), columnar=True, objects=False)
    collector.collect(same, iter(block.items))
    return collector.block(block.ragged)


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
