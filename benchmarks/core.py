"""Arrays in memory, from the source to ready sharded arrays."""

import functools
import json
import tracemalloc
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxrebatch as jr
from benchmarks import workloads
from benchmarks.harness import OURS, Contender, Figure, Result, median_seconds, race
from benchmarks.limits import CORES, bare_loader, gathering
from benchmarks.workloads import column_peers, placed
from jaxrebatch.elements import arrays
from jaxrebatch.elements.lending import lent


def loader(dataset: jr.Dataset, size: int) -> Contender:
    return Contender(dataset.batch(size).distribute, size)


def shuffled(columns: Any) -> jr.Dataset:
    return jr.from_arrays(columns).shuffle().repeat()


def tables() -> Iterator[Result]:
    table, narrow = workloads.table(), workloads.narrow_leaves()
    for name, columns, size, target in [
        ("Table rows, batch 1024", table, 1024, 3),
        ("Table rows, batch 32", table, 32, 2),
        ("40 narrow leaves, batch 1024", narrow, 1024, 2),
    ]:
        ours = {OURS: loader(shuffled(columns), size)}
        ours |= bare_loader(gathering(columns), len(jax.tree.leaves(columns)[0]), size)
        yield race(name, ours | placed(column_peers(columns, size), size), target)


def token_rows() -> Iterator[Result]:
    rows, size = workloads.tokens(), 256
    peers = placed(workloads.token_peers(rows, size, 512), size)

    def ragged(index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Most of the values, in shards of one size that ignore where rows end.
        taken = rows[index]
        values = taken.values[: 104 * len(index)].reshape(len(index) // size * 8, -1)
        return values, taken.lengths.astype(np.int32)

    ours = {OURS: loader(shuffled(rows), size)} | bare_loader(ragged, len(rows), size)
    yield race("Token rows as DeviceRagged, batch 256", ours | peers, 2)
    ours = {OURS: Contender(shuffled(rows).padded_batch(size, 512).distribute, size)}
    ours |= bare_loader(lambda index: lent(rows, index).to_dense(512), len(rows), size)
    yield race("Token rows, padded_batch to 512", ours | peers, 2)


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
    gather, compiled = gathering(columns), jax.jit(normalise)

    def in_parts(rows: int, index: np.ndarray) -> dict[str, np.ndarray]:
        """Calls the function on so many rows as stay in the cache, or on single ones."""
        block = gather(index)
        images = arrays.empty(block["image"].shape, np.float32)
        parts = (
            x.reshape(-1, rows, *x.shape[1:]) if rows > 1 else x for x in (*block.values(), images)
        )
        for image, label, out in zip(*parts, strict=True):
            out[...] = normalise({"image": image, "label": label})["image"]
        return block | {"image": images}

    # A function of one element leaves the peers that gather whole batches nothing to tune.
    each = {name: peers[name] for name in ("PyTorch", "Grain", "Grain, threads", "tf.data")}
    # A Python function without workers runs on one thread, and so does that of its limit.
    for name, style, reads, threads, rivals in [
        (
            "with vectorize=True",
            {"vectorize": True},
            [lambda i: jax.device_get(compiled(gather(i)))],
            CORES,
            peers,
        ),
        (
            "with batched=True",
            {"batched": True},
            [functools.partial(in_parts, n) for n in (64, 256)],
            1,
            peers,
        ),
        ("by a per-element map", {}, [functools.partial(in_parts, 1)], 1, each),
    ]:
        ours = {OURS: loader(source.map(normalise, **style), size)}
        for form, read in enumerate(reads, 1):
            limits = bare_loader(read, 50_000, size, most_threads=threads)
            ours |= {f"{limit}, form {form}": contender for limit, contender in limits.items()}
        yield race(f"Images normalised {name}", ours | placed(rivals, size), 2)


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
