"""Memory for blocks: aligned for JAX, and recycled once nothing refers to it."""

import itertools
import math
import time
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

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
_idle: dict[int, _Idle] = {}
_keys = itertools.count()
_allowances: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_allowed_bytes = _MOST_IDLE_BYTES


class _Idle(NamedTuple):
    memory: Any
    kind: Hashable  # None for plain bytes.
    size: int
    since: float


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An uninitialised array that JAX can place without a copy."""
    dtype = np.dtype(dtype)
    size = int(math.prod(shape)) * dtype.itemsize
    if size < _ALIGNED_FROM or dtype.hasobject:
        return np.empty(shape, dtype)
    if not is_worth_recycling(size):
        return np.ndarray(shape, dtype, _aligned(size))
    step = 1 << size.bit_length() - 3  # Sizes are rounded up, so that near ones match.
    size = -(-size // step) * step
    memory = take_idle(None, size)
    memory = _aligned(size) if memory is None else memory
    return np.ndarray(shape, dtype, recycled_after(memory, memory, None))


def _aligned(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]


def is_worth_recycling(size: int) -> bool:
    return _RECYCLED_FROM <= size <= _MOST_IDLE_BYTES // 2


def recycled_after(data: NDArray[np.uint8], memory: object, kind: Hashable) -> NDArray[np.uint8]:
    """`data`, the bytes of `memory`, which becomes idle once they and all their views are gone."""
    # Every view refers to `owner`, since the object behind that is no array.
    owner = np.frombuffer(data.data, np.uint8)
    weakref.finalize(owner, _keep_idle, memory, kind, len(data)).atexit = False
    return owner


def take_idle(kind: Hashable, size: int) -> Any:
    """Memory of this kind, with `size` bytes or a few more. None if there is none."""
    entries = _idle.copy()
    for key, idle in reversed(entries.items()):  # The newest may still be in the cache.
        suits = size <= idle.size <= size + size // 4 and idle.kind == kind
        if suits and _idle.pop(key, None) is not None:
            return idle.memory
    # What no running pipeline has asked for is let go, so that recycling does not raise the peak.
    stale = time.monotonic() - _STALE_SECONDS
    for key, idle in entries.items():
        if idle.since < stale:
            _idle.pop(key, None)
    return None


def allow_idle(owner: object, most_bytes: int) -> None:
    """No more memory stays idle than all owners allow together, or else the last ones did."""
    _allowances.setdefault(owner, most_bytes)
    _add_allowances()


def end_allowance(owner: object) -> None:
    _allowances.pop(owner, None)
    _add_allowances()


def _add_allowances() -> None:
    global _allowed_bytes
    _allowed_bytes = min(sum(_allowances.values()) or _allowed_bytes, _MOST_IDLE_BYTES)


def _keep_idle(memory: object, kind: Hashable, size: int) -> None:
    _idle[next(_keys)] = _Idle(memory, kind, size, time.monotonic())
    kept = 0
    for key, idle in reversed(_idle.copy().items()):
        if (kept := kept + idle.size) > _allowed_bytes:
            _idle.pop(key, None)
