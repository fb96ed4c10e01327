"""Arrays in memory, from the source to ready sharded arrays."""

import itertools
import json
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import jaxrebatch as jr
from benchmarks import workloads
from benchmarks.harness import LIMIT, OURS, Contender, Figure, Result, median_seconds, race
from benchmarks.workloads import column_peers, placed
from jaxrebatch.devices.groups import MOST_STEPS as GROUP
from jaxrebatch.devices.groups import place_steps
from jaxrebatch.devices.placement import Form
from jaxrebatch.elements.arrays import gather


def loader(dataset: jr.Dataset, size: int) -> Contender:
    return Contender(dataset.batch(size).distribute, size)


def shuffled(columns: Any) -> jr.Dataset:
    return jr.from_arrays(columns).shuffle().repeat()


def prototype(columns: dict[str, Any], size: int) -> dict[str, Contender]:
    """A bare gather on one thread, and the cheapest placement on another, with a mask."""
    template = shuffled(columns).batch(size).distribute().element_spec
    forms = [Form(x.shape, x.dtype, x.sharding, None, None, 1) for x in jax.tree.leaves(template)]
    leaves, rows = jax.tree.leaves(columns), len(next(iter(columns.values())))
    order = list(
        itertools.islice(workloads.index_batches(rows, GROUP * size), rows // (GROUP * size))
    )

    def read(index: np.ndarray) -> list[np.ndarray]:
        groups = [*(gather(leaf, index) for leaf in leaves), np.ones(len(index), bool)]
        return [group.reshape(GROUP, size, *group.shape[1:]) for group in groups]

    def steps() -> Iterator[Any]:
        with ThreadPoolExecutor(1) as reader:
            reads = (reader.submit(read, index) for index in workloads.forever(order))
            for ready, _ in itertools.pairwise(reads):
                yield from zip(
                    *place_steps(list(zip(forms, ready.result(), strict=True))), strict=True
                )

    return {f"{LIMIT}: a bare gather and placement": Contender(steps, size)}


def tables() -> Iterator[Result]:
    table = workloads.table()
    narrow = {f"leaf{n}": np.arange(200_000, dtype=np.int32) + n for n in range(40)}
    for name, columns, size, target in [
        ("Table rows, batch 1024", table, 1024, 3),
        ("Table rows, batch 32", table, 32, 2),
        ("40 narrow leaves, batch 1024", narrow, 1024, 2),
    ]:
        ours = {OURS: loader(shuffled(columns), size)} | prototype(columns, size)
        yield race(name, ours | placed(column_peers(columns, size), size), target)


def token_rows() -> Iterator[Result]:
    rows = workloads.tokens()
    peers = placed(workloads.token_peers(rows, 256, 512), 256)
    yield race(
        "Token rows as DeviceRagged, batch 256", {OURS: loader(shuffled(rows), 256)} | peers, 2
    )
    padded = Contender(shuffled(rows).padded_batch(256, 512).distribute, 256)
    yield race("Token rows, padded_batch to 512", {OURS: padded} | peers, 2)


def normalise(x: dict[str, Any]) -> dict[str, Any]:
    image = x["image"].astype(np.float32)
    image *= 1 / 127.5
    image -= 1
    return {"image": image, "label": x["label"]}


def images() -> Iterator[Result]:
    import tensorflow as tf

    rng, size = np.random.default_rng(0), 256
    columns = {
        "image": rng.integers(256, size=(50_000, 32, 32, 3), dtype=np.uint8),
        "label": rng.integers(10, size=50_000, dtype=np.int32),
    }

    def tf_normalise(x: dict[str, Any]) -> dict[str, Any]:
        return {"image": tf.cast(x["image"], tf.float32) * (1 / 127.5) - 1, "label": x["label"]}

    source, peers = shuffled(columns), column_peers(columns, size, normalise, tf_normalise)
    ours = {
        OURS: loader(source.map(normalise, vectorize=True), size),
    }
    yield race("Images normalised with vectorize=True", ours | placed(peers, size), 2)
    ours = {OURS: loader(source.map(normalise, batched=True), size)}
    yield race("Images normalised with batched=True", ours | placed(peers, size), 2)

    # A function of one element leaves the peers that gather whole batches nothing to tune.
    each = {name: peers[name] for name in ("PyTorch", "Grain", "Grain, threads", "tf.data")}
    rows = [{"image": image, "label": 0} for image in columns["image"]]
    ours = {
        OURS: loader(source.map(normalise), size),
        f"{LIMIT}: the bare function": Contender(
            lambda: map(normalise, workloads.forever(rows)), 1, on_devices=False
        ),
    }
    yield race("Images normalised by a per-element map", ours | placed(each, size), 2)


def huge_shuffle() -> Iterator[Figure]:
    numbers = jr.range(10**10).shuffle().map(lambda n: np.divmod(n, 2**31), batched=True)
    dataset = numbers.batch(1024).distribute()
    batches = iter(dataset)
    batches.skip(5_000_000)
    state = batches.get_state()

    def restore() -> None:
        with iter(dataset) as iterator:
            iterator.set_state(state)
            next(iterator)

    name = "Shuffle of 10^10"
    yield Figure(
        f"{name}: first batch", 1e3 * median_seconds(lambda: next(iter(dataset))), "ms", "under 50"
    )
    yield Figure(f"{name}: restore and one batch", 1e3 * median_seconds(restore), "ms", "under 50")
    yield Figure(f"{name}: state", len(json.dumps(state)), "bytes", "under 2,000")
    tracemalloc.start()
    for _ in zip(range(2000), batches, strict=False):
        pass
    yield Figure(
        f"{name}: peak extra memory", tracemalloc.get_traced_memory()[1] / 1e6, "MB", "under 50"
    )
    tracemalloc.stop()


def run() -> Iterator[Result | Figure]:
    for part in (tables, token_rows, images, huge_shuffle):
        yield from part()
