"""What a loader could reach at best: a bare read on one thread, and the cheapest placement on another."""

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

Read = Callable[[np.ndarray], Any]
_BLOCK_BYTES = 16 << 20


def gathering(columns: workloads.Columns) -> Read:
    """Gathers into memory that JAX adopts without a copy."""
    return lambda index: {name: arrays.gather(x, index) for name, x in columns.items()}


def bare_loader(read: Read, rows: int, size: int, devices: Any = None) -> dict[str, Contender]:
    """`read` gives arrays for some of `rows` rows. The order is drawn beforehand, and there is no
    mask, no check and no state."""
    sharding = NamedSharding(Mesh(devices or jax.devices(), ("data",)), PartitionSpec("data"))
    example = jax.tree.leaves(read(np.arange(size)))
    forms = [Form(x.shape, x.dtype, sharding, 0, None, 1) for x in example]
    affordable = min(_BLOCK_BYTES // sum(x.nbytes for x in example), MOST_STEPS, rows // size)
    steps = 1 << max(1, affordable).bit_length() - 1
    group = min(steps, group_steps(len(forms)))
    order = workloads.index_batches(rows, steps * size)
    order = list(itertools.islice(order, rows // (steps * size)))

    def batches() -> Iterator[Any]:
        with ThreadPoolExecutor(1) as reader:
            reads = (reader.submit(read, index) for index in workloads.forever(order))
            for ready, _ in itertools.pairwise(reads):
                leaves = zip(jax.tree.leaves(ready.result()), forms, strict=True)
                blocks = [x.reshape(-1, group, *form.shape) for x, form in leaves]
                for groups in zip(*blocks, strict=True):
                    placed = list(zip(*place_steps(forms, groups), strict=True))[::-1]
                    while placed:
                        yield placed.pop()

    return {f"{LIMIT}: a bare loader": Contender(batches, size)}
