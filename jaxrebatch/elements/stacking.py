"""From separate elements to a pytree of columns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.leaves import SCALARS, as_array, stack_scalars
from jaxrebatch.elements.ragged import Column, Ragged, stack_rows
from jaxrebatch.elements.tree import (
    Tree,
    covers,
    is_array_list,
    is_node,
    join_path,
    leaf_name,
    leaf_paths,
    one_level,
)

type LeafStacker = Callable[[Sequence[Any], str], Any]


@dataclasses.dataclass(frozen=True)
class RaggedChoice:
    """Which leaves become `Ragged`. It never depends on the lengths in a batch."""

    named: tuple[str, ...] = ()
    everything: bool = False
    inherited: frozenset[str] = frozenset()

    def includes(self, path: str, is_scalar: bool) -> bool:
        if path in self.named:
            return True
        chosen = self.everything or path in self.inherited
        return not is_scalar and (chosen or any(covers(name, path) for name in self.named))


SEQUENCES = RaggedChoice(everything=True)


def stack(elements: Sequence[Tree], ragged: RaggedChoice, first: int = 0) -> Tree:
    """`elements` as one pytree of fresh columns. Errors count elements from `first`."""
    return transpose(elements, lambda items, path: stack_leaf(items, path, ragged, first), first)


def transpose(items: Sequence[Tree], combine: LeafStacker, first: int = 0, path: str = "") -> Tree:
    """One pytree that has, at each leaf, `combine` of all the items' values there."""
    example = items[0]
    if type(example) is np.ndarray or _is_leaf(items):
        return combine(items, path)
    if isinstance(example, Mapping) and (type(example) is dict or not is_node(example)):
        keys = example.keys()
        _check_alike(
            items, [isinstance(x, Mapping) and x.keys() == keys for x in items], first, path
        )
        return {
            key: transpose([item[key] for item in items], combine, first, join_path(path, key))
            for key in keys
        }
    if type(example) is tuple:
        size = len(example)
        _check_alike(items, [type(x) is tuple and len(x) == size for x in items], first, path)
        return tuple(
            transpose(column, combine, first, join_path(path, number))
            for number, column in enumerate(zip(*items, strict=True))
        )
    levels, structures = zip(*map(one_level, items), strict=True)
    _check_alike(items, [structure == structures[0] for structure in structures], first, path)
    return structures[0].unflatten(
        transpose(column, combine, first, join_path(path, name))
        for name, column in zip(leaf_paths(structures[0]), zip(*levels, strict=True), strict=True)
    )


def _is_leaf(items: Sequence[Any]) -> bool:
    example = items[0]
    if example is None:  # A missing string is a value of its column; None throughout is structure.
        return any(isinstance(item, str | bytes) for item in items)
    if isinstance(example, list):
        return is_array_list(next((x for x in items if isinstance(x, list) and x), example))
    return not isinstance(example, Mapping) and not is_node(example)


def _check_alike(items: Sequence[Tree], alike: list[bool], first: int, path: str) -> None:
    if not all(alike):
        odd = alike.index(False)
        where = f' at "{path}"' if path else ""
        raise ValueError(
            f"cannot batch elements whose structures differ{where}: element {first} is "
            f"{_outline(items[0])}, element {first + odd} is {_outline(items[odd])}. Map them to "
            "one structure, or use batch(..., collate=...)."
        )


def _outline(value: Tree) -> str:
    if isinstance(value, Mapping):
        return f"a dict with keys {list(value)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def stack_leaf(items: Sequence[Any], path: str, ragged: RaggedChoice, first: int = 0) -> Column:
    kinds = set(map(type, items))
    scalars = all(issubclass(kind, SCALARS) for kind in kinds)
    if not scalars and not kinds <= {np.ndarray, list, Ragged}:
        items = [item if isinstance(item, Ragged) else as_array(item, path) for item in items]
    is_scalar = scalars or (isinstance(items[0], np.ndarray) and not items[0].ndim)
    if Ragged in kinds or ragged.includes(path, is_scalar):
        return stack_rows(items, path, first)
    if scalars:
        return stack_scalars(items, path)
    if kinds == {list} and len(set(map(len, items))) == 1:
        try:
            return as_array(list(items), path)
        except ValueError:
            pass  # The slow way below names the element.
    parts = [item if type(item) is np.ndarray else as_array(item, path) for item in items]
    shape = parts[0].shape
    for number, part in enumerate(parts, first):
        if part.shape != shape:
            raise ValueError(
                f"cannot batch {leaf_name(path)}: element {first} has shape {shape}, element "
                f'{number} has shape {part.shape}.\nUse batch(..., ragged=["{path}"]) or '
                "padded_batch(...)."
            )
    if not shape or parts[0].dtype.kind in "SUT":
        return arrays.join([arrays.text_as_objects(part)[None] for part in parts], path)
    return arrays.join(parts, path).reshape(len(parts), *shape)


def as_columns(batch: Tree) -> Tree:
    """A batch that a user made, with every leaf an array or a `Ragged`. Arrays are not copied."""
    return transpose([batch], lambda items, path: as_column(items[0], path))


def as_column(value: Any, path: str) -> Column:
    return value if isinstance(value, Ragged) else as_array(value, path)
