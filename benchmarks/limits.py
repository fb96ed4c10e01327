"""What a loader could reach at best: bare reads on other threads, and the cheapest placement.

The order is drawn beforehand, and there is no mask, no check and no state.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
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

type Read = Callable[[np.ndarray], Any]
CORES = usable_cores()
_BLOCK_BYTES = 16 << 20


def gathering(columns: workloads.Columns) -> Read:
    """Gathers into memory that JAX adopts without a copy."""
    return lambda index: {name: arrays.gather(x, index) for name, x in columns.items()}


def _steps_in_block(read: Read, rows: int, size: int, most: int) -> int:
    step_bytes = sum(x.nbytes for x in jax.tree.leaves(read(np.arange(size))))
    return 1 << max(1, min(_BLOCK_BYTES // step_bytes, most, rows // size)).bit_length() - 1


def _order(rows: int | np.ndarray, size: int) -> list[np.ndarray]:
    """Whole blocks of `rows`, which is their order, or the number of them to shuffle."""
    order = np.random.default_rng(0).permutation(rows) if isinstance(rows, int) else rows
    return list(order[: len(order) // size * size].reshape(-1, size))


def _blocks(
    read: Callable[[Any], Any], order: Sequence[Any], threads: int
) -> Iterator[list[np.ndarray]]:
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
    return _bare_loaders(read, order, forms, group, size, most_threads)


def bare_decoder(decode: Callable[[int], Any], parts: int, size: int) -> dict[str, Contender]:
    """`decode` gives arrays for one of the `parts` of a file, each of which has whole batches."""
    first = jax.tree.leaves(decode(0))
    forms, steps = (
        _forms(lambda index: [x[index] for x in first], size, None),
        len(first[0]) // size,
    )
    # Of the sizes that divide a part, the nearest to the best one.
    sizes = [n for n in range(1, steps + 1) if not steps % n]
    group = min(sizes, key=lambda n: abs(math.log(n / group_steps(len(forms)))))
    return _bare_loaders(decode, range(parts), forms, group, size, CORES)


def _bare_loaders(
    read: Callable[[Any], Any],
    order: Sequence[Any],
    forms: list[Form],
    group: int,
    size: int,
    most_threads: int,
) -> dict[str, Contender]:
    def batches(threads: int) -> Iterator[Any]:
        for leaves in _blocks(read, order, threads):
            yield from _placed(forms, leaves, group)

    return {
        f"{LIMIT}: a bare loader, {threads} reading": Contender(
            functools.partial(batches, threads), size
        )
        for threads in {1, most_threads}
    }


def bare_gather(read: Read, rows: int | np.ndarray, size: int) -> dict[str, Contender]:
    """Batches on the host, as views of blocks that all cores read."""
    count = rows if isinstance(rows, int) else len(rows)
    steps = _steps_in_block(read, count, size, max(1, 65_536 // size))
    order = _order(rows, steps * size)

    def batches() -> Iterator[Any]:
        for leaves in _blocks(read, order, CORES):
            yield from zip(*(x.reshape(steps, -1, *x.shape[1:]) for x in leaves), strict=True)

    return {f"{LIMIT}: the bare gather": Contender(batches, size, on_devices=False)}
