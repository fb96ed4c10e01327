"""Where the values of one leaf are kept, as elements come, until they make a column."""

import functools
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array
from jaxrebatch.elements.leaves import stack_scalars
from jaxrebatch.elements.ragged import Column, Ragged

_PLAIN = (bool, int, float, str, bytes, np.number, np.bool_)
_SMALL_BYTES = 1 << 10  # Taking the bytes of a smaller array is quicker than writing it to a row.


class UnlikeError(ValueError):
    """A value does not belong in the column that the first one began."""


class Slot(NamedTuple):
    rows: Any  # A list or an array, with a place for each element.
    finish: Callable[[Any], Column]  # Of the rows that were filled.
    convert: Callable[[Any], bytes] | None = None  # What is kept of a value, if not itself.
    shape: tuple[int, ...] = ()  # Unless it is empty, each value must have it and `dtype`.
    dtype: Any = None


def slot_for(leaf: Any, size: int, *, is_ragged: bool) -> Slot | None:
    """For `size` values like `leaf`, and of its type. None if they make no column."""
    rows = [None] * size
    finish: Callable[[Any], Column]
    if isinstance(leaf, _PLAIN):
        return Slot(rows, _integers if type(leaf) is int else _scalars)
    if type(leaf) is list and leaf and type(leaf[0]) in _LISTS:
        pack, dtype = _LISTS[type(leaf[0])]
        if is_ragged:
            return Slot(rows, functools.partial(_ragged, (), dtype), pack)
        finish = functools.partial(_dense, (len(leaf),), dtype)
        return Slot(rows, finish, functools.partial(_of_length, pack, len(leaf)))
    if (array := _numbers_in(leaf)) is None:
        return None
    # Any other array, such as a tensor, is converted, and then checked.
    is_plain = type(leaf) is np.ndarray and leaf.ndim > 0
    form = (array.shape, array.dtype)
    if is_ragged and array.ndim and all(array.shape[1:]):
        form = (array.shape[1:], array.dtype)
        finish, keep = functools.partial(_ragged, *form), functools.partial(_row_bytes, *form)
    elif not is_plain:
        finish, keep = functools.partial(_dense, *form), functools.partial(_all_bytes, *form)
    elif array.nbytes < _SMALL_BYTES:
        return Slot(rows, functools.partial(_dense, *form), np.ndarray.tobytes, *form)
    else:
        return Slot(arrays.empty((size, *array.shape), array.dtype), np.asarray, None, *form)
    return Slot(rows, finish, keep if is_plain else lambda value: keep(_converted(value)))


def _numbers_in(leaf: Any) -> Array | None:
    """`leaf` as a NumPy array, if it is any library's array of numbers."""
    if isinstance(leaf, np.generic | Ragged | Mapping) or not hasattr(leaf, "__array__"):
        return None
    try:
        array = _converted(leaf)
    except UnlikeError:
        return None
    return array if arrays.is_placeable(array.dtype) else None


def _converted(leaf: Any) -> Array:
    try:
        return np.asarray(leaf)
    except Exception:  # It is for the batch to report.
        raise UnlikeError from None


def _all_bytes(shape: tuple[int, ...], dtype: np.dtype[Any], array: Array) -> bytes:
    if array.shape != shape or array.dtype != dtype:
        raise UnlikeError
    return array.tobytes()


def _scalars(values: list[Any]) -> Array:
    return stack_scalars(values, "")


def _integers(values: list[int]) -> Array:
    return np.array(values, np.int64)  # A larger one's dtype depends on the others in its batch.


@functools.lru_cache(maxsize=4096)
def _packer(count: int, code: str) -> Callable[..., bytes]:
    return struct.Struct(f"{count}{code}").pack


def _pack_integers(values: list[Any]) -> bytes:
    """After an int, NumPy too would make an int64 of any bool or narrower integer."""
    try:
        if not values or type(values[0]) is int:
            return _packer(len(values), "q")(*values)
    except struct.error, TypeError:
        pass
    raise UnlikeError


def _pack_floats(values: list[Any]) -> bytes:
    if set(map(type, values)) != {float}:
        raise UnlikeError
    return _packer(len(values), "d")(*values)


_LISTS = {int: (_pack_integers, np.dtype(np.int64)), float: (_pack_floats, np.dtype(np.float64))}


def _of_length(pack: Callable[[list[Any]], bytes], length: int, values: list[Any]) -> bytes:
    if len(values) != length:
        raise UnlikeError
    return pack(values)


def _row_bytes(trailing: tuple[int, ...], dtype: np.dtype[Any], row: Array) -> bytes:
    if not row.ndim or row.shape[1:] != trailing or row.dtype != dtype:
        raise UnlikeError
    return row.tobytes()


def _joined(rows: list[bytes], dtype: np.dtype[Any]) -> Array:
    return np.frombuffer(bytearray().join(rows), dtype)


def _dense(shape: tuple[int, ...], dtype: np.dtype[Any], rows: list[bytes]) -> Array:
    return _joined(rows, dtype).reshape(len(rows), *shape)


def _ragged(trailing: tuple[int, ...], dtype: np.dtype[Any], rows: list[bytes]) -> Ragged:
    offsets = arrays.offsets_of(list(map(len, rows))) // (math.prod(trailing) * dtype.itemsize)
    return Ragged(_joined(rows, dtype).reshape(offsets[-1], *trailing), offsets)
