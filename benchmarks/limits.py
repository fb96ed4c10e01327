"""What a loader could reach at best: bare reads on other threads, and the cheapest placement.

The order is drawn beforehand, and there is no mask, no check and no state.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import workloads
from benchmarks.harness import LIMIT, Contender
from jaxrebatch.devices.groups import MOST_STEPS, group_steps, place_steps
from jaxrebatch.devices.placement import Form
from jaxrebatch.elements import arrays
from jaxrebatch.runtime.tuning import usable_cores

Read = Callable[[np.ndarray], Any]
CORES = usable_cores()
_BLOCK_BYTES = 16 << 20


def gathering(columns: workloads.Columns) -> Read:
    """Gathers into memory that JAX adopts without a copy."""
    return lambda index: {name: arrays.gather(x, index) for name, x in columns.items()}


def _steps_in_block(read: Read, rows: int, size: int, most: int) -> int:
    step_bytes = sum(x.nbytes for x in jax.tree.leaves(read(np.arange(size))))
    return 1 << max(1, min(_BLOCK_BYTES // step_bytes, most, rows // size)).bit_length() - 1


def _order(rows: int, size: int) -> list[np.ndarray]:
    return list(itertools.islice(workloads.index_batches(rows, size), rows // size))


def _blocks(read: Read, order: list[np.ndarray], threads: int) -> Iterator[list[np.ndarray]]:
    with ThreadPoolExecutor(threads) as readers:
        started = (readers.submit(read, index) for index in workloads.forever(order))
        ahead = collections.deque(itertools.islice(started, threads))
        while True:
            ahead.append(next(started))
            yield jax.tree.leaves(ahead.popleft().result())


def _forms(read: Read, size: int, devices: Any) -> list[Form]:
    sharding = NamedSharding(Mesh(devices or jax.devices(), ("data",)), PartitionSpec("data"))
    return [
        Form(x.shape, x.dtype, sharding, 0, None, 1) for x in jax.tree.leaves(read(np.arange(size)))
    ]


def _placed(forms: list[Form], leaves: list[np.ndarray], group: int) -> Iterator[Any]:
    blocks = [x.reshape(-1, group, *form.shape) for x, form in zip(leaves, forms, strict=True)]
    for groups in zip(*blocks, strict=True):
        placed = list(zip(*place_steps(forms, groups), strict=True))[::-1]
        while placed:
            yield placed.pop()


def bare_loader(
    read: Read, rows: int, size: int, devices: Any = None, most_threads: int = CORES
) -> dict[str, Contender]:
    """`read` gives arrays for some of `rows` rows, on one thread or on `most_threads`."""
    forms, steps = _forms(read, size, devices), _steps_in_block(read, rows, size, MOST_STEPS)
    order, group = _order(rows, steps * size), min(steps, group_steps(len(forms)))

    def batches(threads: int) -> Iterator[Any]:
        for leaves in _blocks(read, order, threads):
            yield from _placed(forms, leaves, group)

    return {
        f"{LIMIT}: a bare loader, {threads} reading": Contender(
            functools.partial(batches, threads), size
        )
        for threads in {1, most_threads}
    }


def bare_passes(read: Read, rows: int, size: int) -> dict[str, Contender]:
    """Reads all rows once a pass has started, and places them as one group."""
    forms, order = _forms(read, size, None), np.random.default_rng(0).permutation(rows)

    def batches() -> Iterator[Any]:
        while True:
            yield from _placed(forms, jax.tree.leaves(read(order)), rows // size)

    return {f"{LIMIT}: bare passes": Contender(batches, size)}


def bare_gather(read: Read, rows: int, size: int) -> dict[str, Contender]:
    """Batches on the host, as views of blocks that all cores read."""
    steps = _steps_in_block(read, rows, size, max(1, 65_536 // size))
    order = _order(rows, steps * size)

    def batches() -> Iterator[Any]:
        for leaves in _blocks(read, order, CORES):
            yield from zip(*(x.reshape(steps, -1, *x.shape[1:]) for x in leaves), strict=True)

    return {f"{LIMIT}: the bare gather": Contender(batches, size, on_devices=False)}
