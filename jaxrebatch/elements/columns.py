"""Columns that users hold: reading them in, and copying rows out."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array, Index
from jaxrebatch.elements.blocks import Batches, Block, Columns, Elements, count_rows
from jaxrebatch.elements.chosen import Chosen, joined
from jaxrebatch.elements.leaves import as_array
from jaxrebatch.elements.lending import can_lend, lent
from jaxrebatch.elements.ragged import Column, Ragged, is_nested
from jaxrebatch.elements.stacking import RaggedChoice, stack_leaf, transpose
from jaxrebatch.elements.tree import Tree, check_paths, detach, join_path, leaf_name, path_name


def user_columns(tree: Tree, ragged: RaggedChoice) -> Columns:
    """A pytree of arrays, lists, `Ragged`s and sparse matrices as columns. Arrays are not copied."""
    block = Columns.of(_convert(tree, "", ragged), 0)
    check_paths(ragged.named, block.paths, "ragged=")
    block.size = count_rows(dict(zip(block.paths, block.leaves, strict=True)))
    return block.with_ragged(ragged)


def _convert(tree: Tree, root: str, ragged: RaggedChoice) -> Tree:
    def convert(keys: Any, value: Any) -> Tree:
        path = join_path(root, path_name(keys))
        if isinstance(value, Mapping):
            return _convert(dict(value), path, ragged)
        if isinstance(value, list | range):
            return _from_list(value, path, ragged)
        if isinstance(value, Ragged):
            return value
        # Whoever holds a sparse matrix has imported SciPy, so there is no need to import it here.
        if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(value):
            rows = value.tocsr()
            return {
                "indices": Ragged.from_offsets(rows.indices, rows.indptr),
                "values": Ragged.from_offsets(rows.data, rows.indptr),
            }
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise ValueError(
                f"{leaf_name(path)} is a masked array, and its mask would be lost. Give "
                "array.filled(value), and the mask as another column."
            )
        array = np.asarray(value) if isinstance(value, np.ndarray) else as_array(value, path)
        if not array.ndim:
            raise ValueError(
                f"{leaf_name(path)} is a scalar. Give a column with a row per element."
            )
        if array.dtype == object and array.ndim == 1 and len(array):
            return _from_list(list(array), path, ragged) if np.ndim(array[0]) else array
        return array

    return jax.tree.map_with_path(convert, tree, is_leaf=lambda value: isinstance(value, list))


def _from_list(rows: Sequence[Any], root: str, ragged: RaggedChoice) -> Tree:
    def stack_column(items: Sequence[Any], path: str) -> Column:
        sequences = all(isinstance(x, list) or np.ndim(x) for x in items[:1])
        uneven = sequences and len({len(x) for x in items if hasattr(x, "__len__")}) > 1
        return stack_leaf(items, path, RaggedChoice(named=(path,)) if uneven else ragged)

    if not rows:
        return stack_leaf([], root, ragged)
    try:
        return transpose(rows, stack_column, path=root)
    except ValueError as error:
        error.add_note(
            "A list is one column, and its items are rows. Give several as a tuple or dict."
        )
        raise


def gather_rows(block: Block, positions: Index | range, defer: arrays.Defer | None = None) -> Any:
    """A copy of the chosen elements that shares nothing mutable with `block`."""
    if isinstance(block, Columns):
        if isinstance(positions, range):
            return _own_objects(block.slice(positions.start, positions.stop).copy(defer))
        return _own_objects(block.take(positions, defer))
    taken = block.take(arrays.as_index(positions), defer)
    if isinstance(taken, Batches):
        return Batches(_own_objects(taken.rows), taken.offsets)
    return Elements(list(map(detach, taken.elements())), block.ragged_paths())


def gather_parts(block: Columns, parts: Sequence[Index], defer: arrays.Defer) -> Columns:
    """`gather_rows` of all `parts` in turn, from dense columns, without joining the positions."""
    rows = joined([Chosen(block, index) for index in parts], defer)
    assert isinstance(rows, Columns)
    return _own_objects(rows)


def row_reader(block: Block) -> Callable[[int], Tree]:
    """The function that gives a copy of one element of `block`."""
    if not isinstance(block, Columns) or not all(
        arrays.is_placeable(leaf.dtype) and not is_nested(leaf) for leaf in block.leaves
    ):
        return lambda row: gather_rows(block, range(row, row + 1)).elements()[0]
    unflatten, leaves = block.structure.unflatten, [(x, x.ndim > 1) for x in block.leaves]
    return lambda row: unflatten([x[row].copy() if is_view else x[row] for x, is_view in leaves])


def lend_rows(block: Columns, positions: Index | range, defer: arrays.Defer | None) -> Columns:
    """`gather_rows`, but that ragged numbers stay in `block`, for a caller who copies them at once."""
    kept = {n: x for n, x in enumerate(block.leaves) if can_lend(x)}
    others = [leaf for number, leaf in enumerate(block.leaves) if number not in kept]
    copies = iter(gather_rows(Columns.of(tuple(others), block.size), positions, defer).leaves)
    leaves = [
        lent(kept[number], positions) if number in kept else next(copies)
        for number in range(len(block.leaves))
    ]
    return Columns(block.structure, leaves, len(positions))


def _own_objects(block: Columns) -> Columns:
    def convert(column: Column, path: str) -> Column:
        if isinstance(column, Ragged):
            return Ragged(convert(column.values, path), column.offsets)
        if column.dtype == object and not {str, bytes}.issuperset(map(type, column.flat)):
            copies: Array = np.fromiter(map(detach, column.flat), object, column.size)
            return copies.reshape(column.shape)
        return arrays.text_as_objects(column)

    return block.map(convert) if any(x.dtype.kind in "OSUT" for x in block.leaves) else block
