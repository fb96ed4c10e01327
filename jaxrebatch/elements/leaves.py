"""Turning the Python values that users give as leaves into NumPy arrays."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array
from jaxrebatch.elements.tree import NUMBERS, TEXT, leaf_name

SCALARS = (*NUMBERS, *TEXT, np.generic, type(None))
# For a list that is empty wherever it was seen. Ids are the usual case, and any number takes an int.
EMPTY_DTYPE = np.dtype(np.int64)


class UnevenListError(ValueError):
    """A nested list has no array form, because its inner lists differ in length."""


def stack_scalars(items: Sequence[Any], path: str) -> Array:
    kinds = set(map(type, items))
    if not kinds:
        return np.empty(0, EMPTY_DTYPE)
    if all(issubclass(kind, (*TEXT, type(None))) for kind in kinds):
        return np.fromiter(items, object, len(items))
    if any(
        issubclass(kind, (*TEXT, type(None))) or not issubclass(kind, SCALARS) for kind in kinds
    ):
        raise TypeError(
            f"cannot batch {leaf_name(path)}: it mixes "
            f"{' and '.join(sorted(kind.__name__ for kind in kinds))}. Map it to one kind of value."
        )
    array = np.array(items)
    integers = tuple(kind for kind in kinds if issubclass(kind, int | np.integer))
    if integers and array.dtype.kind in "fcO":
        for item, stored in zip(items, array.tolist(), strict=True):
            too_large = isinstance(item, int) and not -(2**63) <= item < 2**64
            if too_large or (isinstance(item, integers) and int(item) != stored):
                raise ValueError(
                    f"cannot batch {leaf_name(path)}: no dtype holds {item} and the other values "
                    "unchanged. Convert the leaf to one dtype, or to str, in a map."
                )
    return array


def as_array(value: Any, path: str) -> Array:
    """`value` as an array, without a copy where it is one. Text becomes an object array."""
    if isinstance(value, TEXT):
        return stack_scalars([value], path).reshape(())
    if isinstance(value, list | tuple | range):
        shape = [len(value)]
        items: Sequence[Any] = value
        while items and all(isinstance(item, list | tuple) for item in items):
            if len(set(map(len, items))) > 1:
                raise UnevenListError(
                    f"{leaf_name(path)} is a nested list whose inner lists differ in length. "
                    "Give it as jr.Ragged.from_rows(...)."
                )
            shape.append(len(items[0]))
            items = list(itertools.chain.from_iterable(items))
        if items and not isinstance(items[0], SCALARS):
            inner = np.stack([as_array(item, path) for item in items])
            return inner.reshape(*shape, *inner.shape[1:])
        return stack_scalars(items, path).reshape(shape)
    if isinstance(value, NUMBERS):
        return stack_scalars([value], path).reshape(())
    if not hasattr(value, "__array__") and not hasattr(value, "__array_interface__"):
        raise TypeError(
            f"{leaf_name(path)} is a {type(value).__name__}, which does not fit a column. Map it "
            "to an array, a number or a string, or use batch(..., collate=...)."
        )
    return arrays.text_as_objects(np.asarray(value))


def join_rows(rows: Sequence[Any], path: str, first: int) -> Array:
    """The values of `rows`, which may differ in their first dimension, back to back."""
    if all(
        type(row) is list and not (row and isinstance(row[0], list | np.ndarray)) for row in rows
    ):
        return stack_scalars(list(itertools.chain.from_iterable(rows)), path)
    parts = {
        number: row if type(row) is np.ndarray else as_array(row, path)
        for number, row in enumerate(rows, first)
        if type(row) is not list or row  # An empty list says nothing of dtype or shape.
    }
    # Nor does an empty list that has become an array say anything of shape.
    parts = {number: part for number, part in parts.items() if part.shape != (0,)} or parts
    example_number, example = next(iter(parts.items()))
    for number, part in parts.items():
        if not part.ndim:
            raise ValueError(
                f"cannot make {leaf_name(path)} ragged: element {number} is a scalar. Give "
                "sequences, or leave the leaf out of ragged=."
            )
        if part.shape[1:] != example.shape[1:]:
            raise ValueError(
                f"cannot batch {leaf_name(path)}: element {example_number} has shape "
                f"{example.shape}, element {number} has shape {part.shape}, and only the first "
                "dimension can be ragged. Resize the leaf in a map, or use padded_batch(...)."
            )
    values = list(parts.values())
    if next((part for part in values if part.size), example).dtype.kind in "SUT":
        values = [arrays.text_as_objects(part) for part in values]
    return arrays.join(values, path)
