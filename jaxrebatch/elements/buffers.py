"""Memory for blocks: aligned for JAX, and recycled once nothing refers to it."""

import itertools
import math
import time
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# JAX on CPU adopts a buffer with this alignment instead of copying it.
_ALIGNMENT = 64
_ALIGNED_FROM = 1 << 12
# The allocator hands large buffers back to the system, and the page faults of a new one cost
# several times more than filling it.
_RECYCLED_FROM = 1 << 17
_MOST_IDLE_BYTES = 96 << 20
_STALE_SECONDS = 5.0

# Oldest first. Only single operations touch it, since finalizers run on any thread at any time.
_idle: dict[int, tuple[NDArray[np.uint8], float]] = {}
_keys = itertools.count()


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An uninitialised array that JAX can place without a copy."""
    dtype = np.dtype(dtype)
    size = int(math.prod(shape)) * dtype.itemsize
    if size < _ALIGNED_FROM or dtype.hasobject:
        return np.empty(shape, dtype)
    if not _RECYCLED_FROM <= size <= _MOST_IDLE_BYTES // 2:
        return np.ndarray(shape, dtype, _aligned(size))
    step = 1 << size.bit_length() - 3  # Sizes are rounded up, so that near ones match.
    memory = _take_idle(-(-size // step) * step)
    # Every view of the array refers to `owner`, since the object behind that is no array.
    owner = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(owner, _keep_idle, memory).atexit = False
    return np.ndarray(shape, dtype, owner)


def _aligned(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]


def _take_idle(size: int) -> NDArray[np.uint8]:
    idle = _idle.copy()
    for key, (memory, _) in reversed(idle.items()):  # The newest may still be in the cache.
        if size <= len(memory) <= size + size // 4 and _idle.pop(key, None) is not None:
            return memory
    # What no running pipeline has asked for is let go, so that recycling does not raise the peak.
    stale = time.monotonic() - _STALE_SECONDS
    for key, (_, since) in idle.items():
        if since < stale:
            _idle.pop(key, None)
    return _aligned(size)


def _keep_idle(memory: NDArray[np.uint8]) -> None:
    _idle[next(_keys)] = (memory, time.monotonic())
    kept = 0
    for key, (other, _) in reversed(_idle.copy().items()):
        if (kept := kept + len(other)) > _MOST_IDLE_BYTES:
            _idle.pop(key, None)
