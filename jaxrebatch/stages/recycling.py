"""Having a compiled function write its large results over earlier ones that are out of use.

JAX allocates each result anew, and the page faults cost more than a cheap function does.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.elements import buffers
from jaxrebatch.elements.arrays import Array, bytes_of
from jaxrebatch.elements.tree import Tree, flatten

_LEAST_BYTES = 1 << 21  # The allocator reuses smaller blocks by itself.


@final
class Recycling:
    """`jit(fn)` from host arrays to read-only host arrays. The default device must be a CPU."""

    def __init__(self, fn: Callable[..., Tree]) -> None:
        self._traced = traced = jax.jit(fn)
        self._compiled = jax.jit(
            lambda spares, inputs: traced(*inputs), donate_argnums=0, keep_unused=True
        )
        self._large_results: dict[Hashable, list[jax.ShapeDtypeStruct]] = {}

    def __call__(self, *inputs: Tree) -> Tree:
        leaves, structure = flatten(inputs)
        form = (structure, jax.enable_x64.value, *((leaf.shape, leaf.dtype) for leaf in leaves))
        if (large := self._large_results.get(form)) is None:
            results = jax.tree.leaves(self._traced.eval_shape(*inputs))
            large = self._large_results[form] = list(filter(_is_large, results))
        results, structure = flatten(self._compiled(list(map(_spare, large)), inputs))
        return structure.unflatten(map(_on_host, results))


def _kind(array: Any) -> Hashable:
    return array.shape, array.dtype


def _size(array: Any) -> int:
    return int(math.prod(array.shape) * array.dtype.itemsize)


def _is_large(array: Any) -> bool:
    return _size(array) >= _LEAST_BYTES and buffers.is_worth_recycling(_size(array))


def _spare(like: jax.ShapeDtypeStruct) -> jax.Array | Array:
    spare: jax.Array | None = buffers.take_idle(_kind(like), _size(like))
    return np.empty(like.shape, like.dtype) if spare is None or spare.is_deleted() else spare


def _on_host(result: jax.Array) -> Array:
    array = np.asarray(result)
    if not _is_large(array) or result.committed:  # That would tie a later call to its device.
        return array
    data = buffers.recycled_after(bytes_of(array), result, _kind(array))
    return np.ndarray(array.shape, array.dtype, data)
