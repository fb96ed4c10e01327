"""Blocks: runs of consecutive elements, in whichever of three forms is cheapest."""

import abc
import dataclasses
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeGuard, final

import jax
import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Defer, Index
from jaxrebatch.elements.ragged import (
    Column,
    Ragged,
    as_ragged,
    copy_column,
    join_columns,
    take_rows,
)
from jaxrebatch.elements.stacking import RaggedChoice, as_columns
from jaxrebatch.elements.tree import (
    Structure,
    Tree,
    flatten,
    is_node,
    join_path,
    leaf_name,
    leaf_paths,
)

_MANY_BATCHES = 16  # Enough to earn back the reshaping of each leaf.


class Block(abc.ABC):
    """Consecutive elements. Whoever is handed a block owns it: nothing else writes to it."""

    __slots__ = ()

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def slice(self, start: int, stop: int) -> Self:
        """A view of some elements."""

    @abc.abstractmethod
    def take(self, index: Index, defer: Defer | None = None) -> Self:
        """The chosen elements. Columns are copied; the items of a list are not."""

    @abc.abstractmethod
    def elements(self) -> list[Tree]: ...

    @abc.abstractmethod
    def nbytes(self) -> int:
        """An estimate, for sizing blocks and buffers."""

    @abc.abstractmethod
    def ragged_paths(self) -> frozenset[str]:
        """The leaves that are rows of a ragged column, and so stay ragged in a batch."""

    def count_rows(self) -> int:
        """The rows of its batches, if it is known to hold batches, or else its elements."""
        return len(self)


@final
@dataclasses.dataclass(slots=True, eq=False)
class Columns(Block):
    """Elements as one column per leaf."""

    structure: Structure
    leaves: list[Column]
    size: int

    @classmethod
    def of(cls, columns: Tree, size: int) -> Columns:
        leaves, structure = flatten(columns)
        return cls(structure, leaves, size)

    @classmethod
    def from_batch(cls, batch: Tree) -> Columns:
        """The rows of a batch that a user made. Its leaves must agree on their number."""
        block = cls.of(as_columns(batch), 0)
        block.size = count_rows(dict(zip(block.paths, block.leaves, strict=True)))
        return block

    @property
    def tree(self) -> Tree:
        return self.structure.unflatten(self.leaves)

    @property
    def paths(self) -> tuple[str, ...]:
        return leaf_paths(self.structure)

    def signature(self) -> tuple[Any, ...]:
        """Equal for blocks that can be joined without converting anything."""
        return (self.structure, *((leaf.dtype, leaf.shape[1:]) for leaf in self.leaves))

    def map(self, convert: Callable[[Column, str], Column]) -> Columns:
        return Columns(
            self.structure, list(map(convert, self.leaves, self.paths, strict=True)), self.size
        )

    def copy(self, defer: Defer | None = None) -> Columns:
        return Columns(self.structure, [copy_column(x, defer) for x in self.leaves], self.size)

    def _writable_leaves(self) -> list[Column]:
        """JAX's results are read-only. They are copied only once a user gets to see them."""
        return [x if isinstance(x, Ragged) or x.flags.writeable else x.copy() for x in self.leaves]

    def with_ragged(self, choice: RaggedChoice) -> Columns:
        def convert(leaf: Column, path: str) -> Column:
            if not choice.includes(path, leaf.ndim == 1):
                return leaf
            if leaf.ndim == 1:
                raise ValueError(scalar_not_ragged(path))
            return as_ragged(leaf)

        return self if choice == RaggedChoice() else self.map(convert)

    def __len__(self) -> int:
        return self.size

    def slice(self, start: int, stop: int) -> Columns:
        return Columns(self.structure, [leaf[start:stop] for leaf in self.leaves], stop - start)

    def take(self, index: Index, defer: Defer | None = None) -> Columns:
        return Columns(
            self.structure, [take_rows(x, index, defer) for x in self.leaves], len(index)
        )

    def elements(self) -> list[Tree]:
        return rebuild(self.structure, self._writable_leaves(), self.size)

    def nbytes(self) -> int:
        return sum(map(_nbytes, self.leaves))

    def ragged_paths(self) -> frozenset[str]:
        ragged = [isinstance(leaf, Ragged) for leaf in self.leaves]
        return frozenset(itertools.compress(self.paths, ragged) if any(ragged) else ())


@final
@dataclasses.dataclass(slots=True, eq=False)
class Batches(Block):
    """Elements that are batches: element `i` is `rows[offsets[i]:offsets[i + 1]]`."""

    rows: Columns
    offsets: Index

    @property
    def sizes(self) -> Index:
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def slice(self, start: int, stop: int) -> Batches:
        bounds = self.offsets[start : stop + 1]
        return Batches(self.rows.slice(int(bounds[0]), int(bounds[-1])), bounds - bounds[0])

    def take(self, index: Index, defer: Defer | None = None) -> Batches:
        sizes = self.sizes[index]
        rows = self.rows.take(arrays.runs(self.offsets[index], sizes), defer)
        return Batches(rows, arrays.offsets_of(sizes))

    def are_of_one_size(self) -> bool:
        return len(set(self.sizes.tolist())) <= 1

    def elements(self) -> list[Tree]:
        cuts = list(itertools.starmap(slice, itertools.pairwise(self.offsets.tolist())))
        # Iterating over an array makes views faster than slicing it does.
        can_reshape = len(cuts) >= _MANY_BATCHES and self.are_of_one_size()
        pieces = [
            leaf[cuts[0].start : cuts[-1].stop].reshape(len(cuts), *leaf[cuts[0]].shape)
            if can_reshape and isinstance(leaf, np.ndarray)
            else map(leaf.__getitem__, cuts)
            for leaf in self.rows._writable_leaves()
        ]
        return rebuild(self.rows.structure, pieces, len(self))

    def nbytes(self) -> int:
        return self.rows.nbytes()

    def count_rows(self) -> int:
        return len(self.rows)

    def ragged_paths(self) -> frozenset[str]:
        return frozenset()  # A batch's ragged leaves are `Ragged` themselves.


@final
@dataclasses.dataclass(slots=True, eq=False)
class Elements(Block):
    """Elements as a list of arbitrary Python objects."""

    items: list[Tree]
    ragged: frozenset[str] = frozenset()
    _nbytes: int = dataclasses.field(default=0, init=False)  # Each cursor on the way asks.

    def __len__(self) -> int:
        return len(self.items)

    def slice(self, start: int, stop: int) -> Elements:
        return Elements(self.items[start:stop], self.ragged)

    def take(self, index: Index, defer: Defer | None = None) -> Elements:
        return Elements([self.items[i] for i in index.tolist()], self.ragged)

    def elements(self) -> list[Tree]:
        return self.items

    def nbytes(self) -> int:
        self._nbytes = self._nbytes or _sampled_bytes(self.items)
        return self._nbytes

    def ragged_paths(self) -> frozenset[str]:
        return self.ragged


EMPTY = Elements([])


def is_dense(block: Block) -> TypeGuard[Columns]:
    return isinstance(block, Columns) and not any(isinstance(x, Ragged) for x in block.leaves)


def rebuild(structure: Structure, columns: Sequence[Any], size: int) -> list[Tree]:
    """The `size` elements whose leaves are the items of `columns`."""
    if not columns:
        return [structure.unflatten(()) for _ in range(size)]
    if structure.num_nodes == 1:
        return list(columns[0])
    return list(map(structure.unflatten, zip(*columns, strict=True)))


def _sampled_bytes(items: Any) -> int:
    sample = items[:: len(items) // 3 + 1]
    return sum(map(_nbytes, sample)) * len(items) // max(len(sample), 1)


def _nbytes(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return _sampled_bytes(value.reshape(-1)) if value.dtype == object else value.nbytes
    if isinstance(value, list):
        return _sampled_bytes(value)
    if isinstance(value, dict | tuple):
        return sum(map(_nbytes, value.values() if isinstance(value, dict) else value))
    if nbytes := getattr(value, "nbytes", 0):
        return int(nbytes)
    return _sampled_bytes(jax.tree.leaves(value)) if is_node(value) else sys.getsizeof(value)


def scalar_not_ragged(path: str) -> str:
    return f"cannot make {leaf_name(path)} ragged: it is a scalar. Leave it out of ragged=."


def scalar_has_no_rows(path: str) -> str:
    return f"{leaf_name(path)} is a scalar, so it has no rows. Add batch(...) before this stage."


def count_rows(columns: dict[str, Column]) -> int:
    """The number of rows, on which all `columns` must agree."""
    if not columns:
        raise ValueError("the batch has no leaf with rows. Give it at least one array.")
    first = next(iter(columns))
    for path, column in columns.items():
        if not column.ndim:
            raise ValueError(scalar_has_no_rows(path))
        if len(column) != len(columns[first]):
            raise ValueError(
                f"the leaves disagree on their rows: {leaf_name(first)} has {len(columns[first])}, "
                f"{leaf_name(path)} has {len(column)}. Give every leaf one row per element."
            )
    return len(columns[first])


def zip_blocks(structure: Structure, blocks: Sequence[Block]) -> Block:
    """Elements that have those of `blocks` at the leaves of `structure`, up to the shortest."""
    size = min(map(len, blocks))
    blocks = [block.slice(0, size) for block in blocks]
    columns = [block.tree for block in blocks if isinstance(block, Columns)]
    if len(columns) == len(blocks):
        return Columns.of(structure.unflatten(columns), size)
    batches = [block for block in blocks if isinstance(block, Batches)]
    if len(batches) == len(blocks) and len({block.offsets.tobytes() for block in batches}) == 1:
        rows = structure.unflatten(block.rows.tree for block in batches)
        return Batches(Columns.of(rows, len(batches[0].rows)), batches[0].offsets)
    ragged = frozenset(
        join_path(parent, path)
        for parent, block in zip(leaf_paths(structure), blocks, strict=True)
        for path in block.ragged_paths()
    )
    return Elements(rebuild(structure, [block.elements() for block in blocks], size), ragged)


def join_blocks(blocks: Sequence[Block]) -> Block:
    """All elements of `blocks`, unchanged: blocks that differ in form become a list."""
    blocks = [block for block in blocks if len(block)]
    if len(blocks) <= 1:
        return blocks[0] if blocks else EMPTY
    columns = [block for block in blocks if isinstance(block, Columns)]
    if len(columns) == len(blocks) and len({block.signature() for block in columns}) == 1:
        leaves = zip(*(block.leaves for block in columns), strict=True)
        return Columns(columns[0].structure, list(map(join_columns, leaves)), sum(map(len, blocks)))
    batches = [block for block in blocks if isinstance(block, Batches)]
    if len(batches) == len(blocks) and len({block.rows.signature() for block in batches}) == 1:
        rows = join_blocks([block.rows for block in batches])
        if isinstance(rows, Columns):
            return Batches(rows, arrays.offsets_of(np.concatenate([b.sizes for b in batches])))
    ragged = frozenset[str]().union(*(block.ragged_paths() for block in blocks))
    return Elements([element for block in blocks for element in block.elements()], ragged)
