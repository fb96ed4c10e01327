"""Copying runs of rows, such as the values of ragged rows, from one array to another."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from jaxrebatch.elements.arrays import Array, Defer, Index, bytes_of, is_worth_deferring, runs

_CACHED_BYTES = 1 << 20  # Windows pass through a buffer of this size.


def copy_runs(
    target: Array,
    target_starts: Index,
    source: Array,
    source_starts: Index,
    lengths: Index,
    defer: Defer | None = None,
) -> None:
    """Copies runs of rows between two arrays of one dtype. The runs must be in range."""
    as_bytes = source.flags.c_contiguous and target.flags.c_contiguous and source.size > 0
    if not as_bytes or source.dtype.hasobject or (rows := lengths.sum()) < 8192 + 6 * len(lengths):
        target[runs(target_starts, lengths)] = source[runs(source_starts, lengths)]
        return
    row_bytes = source[:1].nbytes
    if defer is None or not is_worth_deferring(int(rows) * row_bytes, source.dtype):
        defer = _at_once
    # Seen as one item, a window of rows moves with one memcpy, where an index for each row costs
    # several times more. Two windows cover a run: the largest power of two, from either end.
    bits = np.frexp(lengths)[1].astype(np.uint8)
    order, counts = bits.argsort(kind="stable"), np.bincount(bits)
    places, origins, lengths = (x.take(order) for x in (target_starts, source_starts, lengths))
    shifts = lengths - (1 << np.arange(len(counts)) >> 1).repeat(counts)
    places, origins = (np.stack([starts, starts + shifts]) for starts in (places, origins))
    for power, (start, stop) in enumerate(itertools.pairwise(counts.cumsum().tolist())):
        step = _CACHED_BYTES // (2 * row_bytes << power)
        for first in range(start, stop, step or 1):
            part = slice(first, min(first + step, stop))
            if step:
                spans = places[:, part].ravel(), origins[:, part].ravel()
                copy = functools.partial(_copy_windows, target, source, 1 << power, *spans)
                defer(copy, len(spans[0]) * 2 * row_bytes << power)  # Into the buffer, and out.
            else:  # It is long enough to be worth a call of its own.
                run = source[origins[0, first] :][: lengths[first]]
                room = target[places[0, first] :][: len(run)]
                defer(functools.partial(np.copyto, room, run), run.nbytes)


def _at_once(part: Callable[[], object], nbytes: int) -> None:
    part()


def _copy_windows(target: Array, source: Array, width: int, places: Index, origins: Index) -> None:
    _windows(target, width)[places] = _windows(source, width)[origins]


def _windows(array: Array, width: int) -> Array:
    row_bytes = array.nbytes // len(array)
    kind = f"V{width * row_bytes}"
    return np.ndarray(len(array) - width + 1, kind, bytes_of(array), 0, (row_bytes,))


def copy_into_rows(target: Array, values: Array, offsets: Index) -> None:
    """Copies the values between each two `offsets` to the start of a row of a contiguous `target`."""
    if not values.size:
        return
    # Unlike NumPy, a memoryview does not let go of the GIL for each of these short copies.
    into, source = bytes_of(target).data, bytes_of(np.ascontiguousarray(values)).data
    bounds = itertools.pairwise((offsets * (values.nbytes // len(values))).tolist())
    for place, (start, stop) in zip(range(0, target.nbytes, target[0].nbytes), bounds, strict=True):
        into[place : place + stop - start] = source[start:stop]
