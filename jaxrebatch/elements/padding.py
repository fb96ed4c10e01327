"""Padding arrays."""

from typing import Any

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array
from jaxrebatch.elements.tree import leaf_name


def pad_value_for(column: Array, value: Any, path: str) -> Any:
    """`value`, if it fits the column's dtype. For text, the default of 0 is the empty string."""
    if column.dtype == object:
        is_bytes = column.size and isinstance(column.flat[0], bytes)
        return (b"" if is_bytes else "") if isinstance(value, int) and not value else value
    if (stored := arrays.exactly(value, column.dtype)) is not None and not stored.ndim:
        return stored[()]
    raise ValueError(
        f"pad_value is {value!r} for {leaf_name(path)}, whose dtype {column.dtype} cannot hold it. "
        + (
            f'Give the leaf its own, as in pad_value={{"{path}": 0}}.'
            if path
            else "Give one that it can."
        )
    )


def resized(column: Array, shape: tuple[int, ...], value: Any, path: str) -> Array:
    """`column` with rows of `shape`, padded or cut at the end of each dimension."""
    if column.shape[1:] == shape:
        return column
    out = arrays.full((len(column), *shape), pad_value_for(column, value, path), column.dtype)
    common = (slice(None), *map(slice, map(min, shape, column.shape[1:], strict=False)))
    out[common] = column[common]
    return out
