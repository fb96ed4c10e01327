"""Page-locked memory for blocks. A GPU reads it directly, where JAX would copy other memory first."""

import dataclasses
import weakref
from typing import Any, final

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from jaxrebatch.elements import buffers

# The system cannot swap it out and JAX never hands it back, so a cache must not fill up with it.
_MOST_BYTES = 512 << 20
# Only single operations touch it, since finalizers run on any thread at any time.
_sizes: dict[int, int] = {}


@final
class _Writable:
    """Shows NumPy the memory of an array that nothing else reads."""

    def __init__(self, array: NDArray[np.uint8]) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        _sizes[id(self)] = len(array)
        weakref.finalize(self, _sizes.pop, id(self)).atexit = False


def bytes_in_use() -> int:
    return sum(_sizes.copy().values())


@final
@dataclasses.dataclass(frozen=True)
class Pinned:
    """Allocates memory that is pinned for `device`, and ordinary memory once much of that is in use."""

    device: Any

    def __call__(self, size: int) -> NDArray[np.uint8]:
        ordinary = buffers.aligned(size)
        if bytes_in_use() + size > _MOST_BYTES:
            return ordinary
        mesh = Mesh([self.device], "device")
        sharding = NamedSharding(mesh, PartitionSpec(), memory_kind="pinned_host")
        with jax.transfer_guard("allow"):
            # The view keeps the memory, even if the JAX array is deleted.
            view = np.asarray(jax.device_put(ordinary, sharding))
        return np.asarray(_Writable(view))
