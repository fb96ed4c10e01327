"""Making arrays of Python values."""

from typing import Any

import numpy as np

from jaxrebatch.elements.arrays import Array, Index


def objects(items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def byte_strings(data: bytes, starts: Index, stops: Index) -> Array:
    """The `bytes` between each start and stop in `data`."""
    lengths = stops - starts
    order = np.argsort(lengths)
    changes = np.flatnonzero(np.diff(lengths[order])) + 1
    if len(order) < 64 * (len(changes) + 1) or lengths.mean() > 512:
        bounds = zip(starts.tolist(), stops.tolist(), strict=True)
        return objects([data[start:stop] for start, stop in bounds])
    # NumPy makes many short strings of one length three times as fast as slicing does.
    strings = np.empty(len(order), object)
    for places in np.split(order, changes):
        length = int(lengths[places[0]])
        items = np.ndarray(len(data) - length + 1, f"V{length}", data, 0, (1,))
        strings[places] = items[starts[places]].astype(object) if length else b""
    return strings
