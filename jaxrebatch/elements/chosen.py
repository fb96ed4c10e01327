"""Elements that are picked out but not yet copied, so that they can go straight into a join."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import final

import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Defer, Index
from jaxrebatch.elements.blocks import Block, Columns, is_dense, join_blocks
from jaxrebatch.elements.tree import Tree

_LEAST_SHARE = 0.25  # Fewer elements would keep too much of their block alive.


@final
@dataclasses.dataclass(slots=True, eq=False)
class Chosen(Block):
    """A stream may yield one. Its cursor copies the elements, so no other stage gets to see it."""

    rows: Columns
    index: Index

    def __len__(self) -> int:
        return len(self.index)

    def slice(self, start: int, stop: int) -> Chosen:
        return Chosen(self.rows, self.index[start:stop])

    def take(self, index: Index, defer: Defer | None = None) -> Chosen:
        return Chosen(self.rows, self.index[index])

    def elements(self) -> list[Tree]:
        return self.rows.take(self.index).elements()

    def nbytes(self) -> int:
        return self.rows.nbytes() * len(self) // max(len(self.rows), 1)

    def ragged_paths(self) -> frozenset[str]:
        return frozenset()


def choose(block: Block, index: Index, defer: Defer) -> Block:
    """`block.take(index)`, put off where that can save a copy."""
    if is_dense(block) and len(index) >= _LEAST_SHARE * len(block):
        return Chosen(block, index)
    return block.take(index, defer)


def joined(blocks: Sequence[Block], defer: Defer) -> Block:
    """`join_blocks`, for blocks that may be `Chosen`."""
    sources = [block.rows if isinstance(block, Chosen) else block for block in blocks]
    columns = [rows for rows in sources if is_dense(rows)]
    if len(columns) < len(blocks) or len({rows.signature() for rows in columns}) > 1:
        return join_blocks([b.rows.take(b.index) if isinstance(b, Chosen) else b for b in blocks])
    bounds = list(itertools.accumulate(map(len, blocks), initial=0))
    leaves = [arrays.empty((bounds[-1], *x.shape[1:]), x.dtype) for x in _arrays(columns[0])]
    for block, rows, (start, stop) in zip(blocks, columns, itertools.pairwise(bounds), strict=True):
        for leaf, out in zip(_arrays(rows), leaves, strict=True):
            if isinstance(block, Chosen):
                arrays.gather(leaf, block.index, defer, out[start:stop])
            else:
                arrays.copy(leaf, defer, out[start:stop])
    return Columns(columns[0].structure, list(leaves), bounds[-1])


def _arrays(rows: Columns) -> list[arrays.Array]:
    return [leaf for leaf in rows.leaves if isinstance(leaf, np.ndarray)]
