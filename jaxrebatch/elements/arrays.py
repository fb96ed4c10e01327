"""Copying NumPy rows quickly, and changing dtypes without changing values."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike, NDArray

from jaxrebatch.elements.buffers import empty as empty
from jaxrebatch.elements.tree import leaf_name

type Array = NDArray[Any]
type Index = NDArray[np.int64]

# Takes a part of a large copy and its bytes, to be done later and on any thread. Until all parts
# are done, the result must not be read.
type Defer = Callable[[Callable[[], object], int], object]

_MEMSET_BYTES = 1 << 20
_DEFERRED_BYTES, _PART_BYTES = 1 << 16, 1 << 21
_MOST_PARTS = 8  # Enough for all threads, each of which needs the GIL between two parts.
_ROW_BYTES = 32  # Finding a row takes about as long as copying these.


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def full(shape: tuple[int, ...], value: Any, dtype: DTypeLike) -> Array:
    array = empty(shape, dtype)
    if (
        array.nbytes > _MEMSET_BYTES
        and is_placeable(array.dtype)
        and not any(np.array(value, dtype).tobytes())
    ):
        bytes_of(array).fill(0)  # Only bytes are filled with memset.
    else:
        array.fill(value)
    return array


def as_index(positions: Index | range) -> Index:
    return np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions


def is_worth_deferring(work_bytes: int, dtype: np.dtype[Any]) -> bool:
    # Objects are copied under the GIL, and text is read at once, to be converted.
    return work_bytes >= _DEFERRED_BYTES and not dtype.hasobject and dtype.kind not in "SUT"


def _write_rows(out: Array, write: Callable[[slice], object], defer: Defer | None) -> Array:
    """Has `write` fill the rows of `out`: now, or in deferred parts."""
    work = out.nbytes + _ROW_BYTES * len(out)
    if defer is None or not is_worth_deferring(work, out.dtype):
        write(slice(None))
        return out
    step = math.ceil(len(out) / min(math.ceil(work / _PART_BYTES), _MOST_PARTS))
    for start in range(0, len(out), step):
        defer(functools.partial(write, slice(start, start + step)), work * step // len(out))
    return out


def copy(array: Array, defer: Defer | None = None, into: Array | None = None) -> Array:
    out = empty(array.shape, array.dtype) if into is None else into
    return _write_rows(out, lambda part: np.copyto(out[part], array[part]), defer)


def gather(
    column: Array, index: Index, defer: Defer | None = None, into: Array | None = None
) -> Array:
    """A fresh array of the chosen rows. `index` must be in range."""
    is_takeable = column.flags.c_contiguous and column.flags.aligned  # Or `take` copies all of it.
    if not is_takeable and into is None:
        return column[index]
    out = empty((len(index), *column.shape[1:]), column.dtype) if into is None else into
    if not is_takeable:
        return _write_rows(out, lambda part: np.copyto(out[part], column[index[part]]), defer)
    # The mode "raise" would write through a buffer.
    return _write_rows(out, lambda part: column.take(index[part], 0, out[part], "clip"), defer)


def text_as_objects(array: Array) -> Array:
    return array.astype(object) if array.dtype.kind in "SUT" else array


def offsets_of(lengths: Sequence[int] | Array) -> Index:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def runs(starts: Index, lengths: Index) -> Index:
    """For each start, `length` consecutive numbers from it on, one run after another."""
    offsets = offsets_of(lengths)
    index = np.repeat(starts - offsets[:-1], lengths)
    index += np.arange(offsets[-1])
    return index


def common_dtype(arrays: Sequence[Array], path: str) -> np.dtype[Any]:
    """The dtype that NumPy promotes `arrays` to. Raises if a value would change."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return dtypes.pop()
    names = " and ".join(sorted(map(str, dtypes)))
    problem = f"cannot batch {leaf_name(path)}: it mixes {names}"
    remedy = "Convert the leaf to one dtype in a map."
    try:
        dtype = np.result_type(*dtypes)
    except TypeError:
        raise TypeError(f"{problem}. {remedy}") from None
    if len({other.kind in "OSUT" for other in dtypes}) > 1:
        raise TypeError(f"{problem}. {remedy}")
    for array in arrays:
        if array.dtype.kind in "iu" and dtype.kind in "fc":
            changed = array.astype(dtype).astype(object) != array.astype(object)
            if np.any(changed):
                value = array[changed].flat[0]
                raise ValueError(f"{problem}, and {value} would change as {dtype}. {remedy}")
    return dtype


def join(arrays: Sequence[Array], path: str = "") -> Array:
    """A fresh array of all rows of `arrays`. Arrays without values have no say in its dtype."""
    dtype = common_dtype([array for array in arrays if array.size] or arrays[:1], path)
    out = empty((sum(map(len, arrays)), *arrays[0].shape[1:]), dtype)
    return np.concatenate(arrays, out=out, casting="unsafe")


def exactly(value: Any, dtype: np.dtype[Any]) -> Array | None:
    """`value` as an array of `dtype`. None if more than a float's rounding would change it."""
    try:
        given = np.asarray(value)
        if given.dtype.kind in "OSU" and dtype.kind not in "mM":
            return None
        with np.errstate(over="raise", invalid="raise"):
            array = given.astype(dtype)
    except ValueError, TypeError, ArithmeticError:
        return None
    return None if dtype.kind in "biu" and not np.array_equal(array, given) else array


def is_placeable(dtype: np.dtype[Any]) -> bool:
    """Whether JAX has a dtype for such values."""
    return dtype.kind in "biufc" or (dtype.kind == "V" and jnp.issubdtype(dtype, np.number))


def device_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))


def narrow(array: Array, path: str) -> Array:
    """`array` in the dtype that JAX would give it. Raises where JAX would wrap or overflow."""
    dtype = device_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    out = empty(array.shape, dtype)
    try:
        with np.errstate(over="raise"):
            np.copyto(out, array, casting="unsafe")
        if dtype.kind not in "iu" or np.array_equal(out, array):
            return out
        changed = out != array
    except FloatingPointError:
        changed = np.isinf(out) & np.isfinite(array)
    raise OverflowError(
        f"{leaf_name(path)} holds {array[changed].flat[0]}, which does not fit in {dtype}, the "
        f"dtype that JAX gives to {array.dtype}. Map it to a smaller range, turn on "
        f'jax_enable_x64, or keep it off the devices with specs={{"{path}": jr.HOST}}.'
    )
