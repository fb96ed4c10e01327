"""Placement on a GPU: its rate, whether it overlaps the step, and what pinned memory would add."""

import collections
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import workloads
from benchmarks.core import loader, shuffled
from benchmarks.harness import OURS, Contender, Figure, Result, race
from benchmarks.limits import bare_loader, gathering
from benchmarks.workloads import Columns, gather, placed, python_peers

STEP_SECONDS = 0.005
type Step = Callable[[jax.Array, Any], jax.Array]


def images(rows: int, side: int) -> Columns:
    pixels = np.random.default_rng(0).integers(256, size=(rows, side, side, 3), dtype=np.uint8)
    return {"image": pixels, "label": np.arange(rows, dtype=np.int32)}


@functools.cache
def sources() -> dict[str, tuple[Columns, int]]:
    table, photos = workloads.table(), images(4096, 224)
    return {
        "Table rows, batch 1024": (table, 1024),
        "Table rows, batch 32": (table, 32),
        "40 narrow leaves, batch 1024": (workloads.narrow_leaves(), 1024),
        "Images of 32 x 32, batch 256": (images(50_000, 32), 256),
        "Images of 224 x 224, batch 64": (photos, 64),
        "Images of 224 x 224, batch 256": (photos, 256),
    }


def placement() -> Iterator[Result]:
    for name, (columns, size) in sources().items():
        rows, read = len(jax.tree.leaves(columns)[0]), functools.partial(gather, columns)
        peers = {n: p for n, p in python_peers(rows, size, read, read).items() if "index" in n}
        ours = {OURS: loader(shuffled(columns), size)} | bare_loader(gathering(columns), rows, size)
        yield race(name, ours | placed(peers, size), 2, seconds=0.12)


def training_step() -> tuple[Step, jax.Array]:
    """Matrix products that take `STEP_SECONDS` and depend on all of a batch, and their weights."""

    def step(products: int, weights: jax.Array, batch: Any) -> jax.Array:
        result = weights + sum(x.mean() for x in jax.tree.leaves(batch)).astype(weights.dtype)
        for _ in range(products):
            result @= weights
        return jnp.tanh(result) / 64

    compiled = jax.jit(step, static_argnums=0)
    weights = jax.random.normal(jax.random.key(0), (4096, 4096), jnp.bfloat16) / 64
    products, rows = 20, itertools.repeat(weights[0])
    for _ in range(2):  # A GPU's speed depends on the length of its work, and on the values.
        seconds = step_seconds(functools.partial(compiled, products), weights, rows, 10)
        products = max(1, round(products * STEP_SECONDS / seconds))
    return functools.partial(compiled, products), weights


def step_seconds(step: Step, weights: jax.Array, batches: Iterable[Any], wait_every: int) -> float:
    """The time of a step, in a loop that waits for its result now and then, as to log a loss."""
    items, steps = iter(batches), 100
    for count in (steps // 2, steps):  # The first stretch is the run-up.
        start = time.perf_counter()
        for number in range(1, count + 1):
            weights = step(weights, next(items))
            if number % wait_every == 0 or number == count:
                weights.block_until_ready()
    return (time.perf_counter() - start) / steps


def overlap() -> Iterator[Figure]:
    timed = functools.partial(step_seconds, *training_step())
    yield Figure("The training step", 1e3 * timed(itertools.repeat(jnp.ones(1)), 10), "ms")
    for name, (columns, size) in sources().items():
        if name.startswith(("Table rows, batch 1024", "Images of 224")):
            batches = shuffled(columns).batch(size).distribute()
            resident = itertools.repeat(next(iter(batches)))
            for every in (1, 10, 100):
                turns = [[timed(x, every) for x in (batches, resident)] for _ in range(3)]
                added = 100 * (np.divide(*np.median(turns, axis=0)) - 1)
                yield Figure(
                    f"{name}: added to a step, waiting every {every}", added, "%", "under 1"
                )


def in_flight(send: Callable[[], jax.Array]) -> Iterator[jax.Array]:
    sent = collections.deque(send() for _ in range(3))
    while True:
        sent.append(send())
        yield sent.popleft()


def pinned_memory() -> Iterator[Figure]:
    device = NamedSharding(Mesh(jax.devices()[:1], "data"), PartitionSpec())
    pinned, data = device.with_memory_kind("pinned_host"), images(256, 224)["image"]
    waiting = jax.device_put(data, pinned)
    ways = {
        "from NumPy": lambda: jax.device_put(data, device),
        "from NumPy through pinned memory": lambda: jax.device_put(
            jax.device_put(data, pinned), device
        ),
        "from pinned memory": lambda: jax.device_put(waiting, device),
    }
    contenders = {
        name: Contender(functools.partial(in_flight, send), data.nbytes / 1e9)
        for name, send in ways.items()
    }
    for name, rate in race("", contenders, seconds=0.1).rates.items():
        yield Figure(f"Transfers of 39 MB, {name}", rate, "GB/s")


def run() -> Iterator[Result | Figure]:
    if jax.default_backend() == "gpu":
        for part in (placement, overlap, pinned_memory):
            yield from part()
