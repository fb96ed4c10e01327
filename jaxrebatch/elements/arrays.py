"""Copying NumPy rows quickly, and changing dtypes without changing values."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike, NDArray

from jaxrebatch.elements.buffers import empty as empty
from jaxrebatch.elements.tree import leaf_name

Array: TypeAlias = NDArray[Any]
Index: TypeAlias = NDArray[np.int64]

# Calls a task on the parts of a number of rows, on several threads.
Spread: TypeAlias = Callable[[Callable[[slice], object], int], None]

_CACHED_BYTES = 1 << 20
_SPREAD_BYTES = 1 << 20


def full(shape: tuple[int, ...], value: Any, dtype: DTypeLike) -> Array:
    array = empty(shape, dtype)
    array.fill(value)
    return array


def as_index(positions: Index | range) -> Index:
    return np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions


def _fill(out: Array, task: Callable[[slice], object], spread: Spread | None) -> Array:
    """Has `task` write the rows of `out`, in parts at the same time if there are many."""
    if spread is None or out.nbytes < _SPREAD_BYTES or out.dtype.hasobject:
        task(slice(None))
    else:
        spread(task, len(out))
    return out


def copy(array: Array, spread: Spread | None = None) -> Array:
    out = empty(array.shape, array.dtype)
    return _fill(out, lambda part: np.copyto(out[part], array[part]), spread)


def gather(column: Array, index: Index, spread: Spread | None = None) -> Array:
    """A fresh array of the chosen rows. `index` must be in range."""
    if not (column.flags.c_contiguous and column.flags.aligned):
        return column[index]  # `take` would first copy the whole column.
    out = empty((len(index), *column.shape[1:]), column.dtype)
    # The mode "raise" would write through a buffer.
    return _fill(out, lambda part: column.take(index[part], 0, out[part], "clip"), spread)


def text_as_objects(array: Array) -> Array:
    return array.astype(object) if array.dtype.kind in "SUT" else array


def offsets_of(lengths: Sequence[int] | Array) -> Index:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def runs(starts: Index, lengths: Index, step: int = 1) -> Index:
    """For each start, `length` numbers from it on that are `step` apart, one run after another."""
    offsets = offsets_of(lengths) * step
    index = np.repeat(starts - offsets[:-1], lengths)
    index += np.arange(0, offsets[-1], step)
    return index


def copy_runs(
    target: Array, target_starts: Index, source: Array, source_starts: Index, lengths: Index
) -> None:
    """Copies runs of rows between two arrays of one dtype. The runs must be in range."""
    as_bytes = source.flags.c_contiguous and target.flags.c_contiguous and source.size > 0
    if not as_bytes or source.dtype.hasobject or lengths.sum() < 8192 + 6 * len(lengths):
        target[runs(target_starts, lengths)] = source[runs(source_starts, lengths)]
        return
    # Seen as one item, a window of rows moves with one memcpy, where an index for each row costs
    # several times more. A run's last window overlaps the one before, so none passes its end.
    for width, below in ((64, np.inf), (8, 64), (1, 8)):
        chosen = np.flatnonzero((lengths >= width) & (lengths < below))
        if len(chosen):
            counts, starts = -(-lengths[chosen] // width), source_starts[chosen]
            origins = runs(starts, counts, width)
            origins[counts.cumsum() - 1] = starts + lengths[chosen] - width
            places = origins + (target_starts[chosen] - starts).repeat(counts)
            targets, sources = _windows(target, width), _windows(source, width)
            step = max(1, _CACHED_BYTES // sources.itemsize)
            for first in range(0, len(origins), step):
                targets[places[first : first + step]] = sources[origins[first : first + step]]


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _windows(array: Array, width: int) -> Array:
    row_bytes = array.nbytes // len(array)
    kind = f"V{width * row_bytes}"
    return np.ndarray(len(array) - width + 1, kind, _bytes_of(array), 0, (row_bytes,))


def copy_into_rows(target: Array, values: Array, offsets: Index) -> None:
    """Copies the values between each two `offsets` to the start of a row of a contiguous `target`."""
    if not values.size:
        return
    # Unlike NumPy, a memoryview does not let go of the GIL for each of these short copies.
    into, source = _bytes_of(target).data, _bytes_of(np.ascontiguousarray(values)).data
    bounds = itertools.pairwise((offsets * (values.nbytes // len(values))).tolist())
    for place, (start, stop) in zip(range(0, target.nbytes, target[0].nbytes), bounds, strict=True):
        into[place : place + stop - start] = source[start:stop]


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
    except (ValueError, TypeError, ArithmeticError):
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
