"""Every interface, on small and large inputs, beside the fastest tuned peer and the limit."""

import functools
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import jaxrebatch as jr
from benchmarks import workloads
from benchmarks.harness import (
    LIMIT,
    OURS,
    Contender,
    Figure,
    Result,
    median_seconds,
    on_devices,
    race,
)
from benchmarks.limits import Read, bare_gather, bare_loader, gathering
from benchmarks.workloads import BatchedRecords, Records, forever, gather, index_batches, same

TORCH = "PyTorch, index arrays"
# The batch size, the number of leaves, and the bytes of one leaf in one row.
SHAPES = [
    (8, 1, 4),
    (8, 4, 256),
    (256, 100, 4),
    (4096, 10, 64),
    (65_536, 2, 4),
    (64, 1, 16_384),
    (8, 1, 1 << 20),
]


def columns_of(size: int, leaves: int, row_bytes: int) -> dict[str, np.ndarray]:
    rows = max(4 * size, min(500_000, (200 << 20) // (leaves * row_bytes)))
    return {f"leaf{n}": np.full((rows, row_bytes // 4), n, np.float32) for n in range(leaves)}


def torch_batches(read: Read, rows: int, size: int) -> Iterable[Any]:
    """The fastest peer on arrays in memory: little more than a loop around one gather."""
    from torch.utils.data import DataLoader

    batches = index_batches(rows, size)
    return DataLoader(BatchedRecords(rows, read), batch_sampler=batches, collate_fn=same)


def races(
    name: str, columns: dict[str, Any], size: int, theirs: Read, bare: Read
) -> Iterator[Result]:
    dataset = jr.from_arrays(columns).shuffle().repeat().batch(size)
    rows = len(next(iter(columns.values())))
    peer = functools.partial(torch_batches, theirs, rows, size)
    contenders = {OURS: Contender(lambda: dataset, size), TORCH: Contender(peer, size)}
    contenders |= bare_gather(bare, rows, size)
    yield race(f"{name}: host", contenders, 2, ready=False, seconds=0.5)
    for count in (1, 8):
        devices = jax.devices()[:count]
        contenders = {
            OURS: Contender(functools.partial(dataset.distribute, Mesh(devices, ("data",))), size),
            TORCH: Contender(lambda devices=devices: on_devices(peer(), devices), size),
        }
        contenders |= bare_loader(bare, rows, size, devices)
        yield race(f"{name}: {count} device{'s' * (count > 1)}", contenders, 2, seconds=0.15)


def shapes() -> Iterator[Result]:
    for size, leaves, row_bytes in SHAPES:
        name = f"Batch {size:,}, {leaves} x {row_bytes:,} bytes"
        columns = columns_of(size, leaves, row_bytes)
        yield from races(
            name, columns, size, functools.partial(gather, columns), gathering(columns)
        )


def ragged_shapes() -> Iterator[Result]:
    rng, rows, longest = np.random.default_rng(0), 500_000, 32
    lengths = rng.integers(1, longest + 1, rows, np.int32)
    ids = jr.Ragged.from_lengths(rng.integers(10**6, size=lengths.sum(), dtype=np.int32), lengths)
    columns, places = {"ids": ids, "label": lengths}, np.arange(longest)

    def padded(index: np.ndarray) -> dict[str, np.ndarray]:
        counts = lengths[index]
        dense = ids.values.take(ids.offsets[index, None] + places, mode="clip")
        return {
            "ids": dense * (places < counts[:, None]),
            "lengths": counts,
            "label": lengths[index],
        }

    def bare(index: np.ndarray) -> tuple[np.ndarray, ...]:
        taken = ids[index]  # Its values are cut or repeated to 16 for each row.
        values = np.resize(taken.values, (len(index), 16))
        return values, taken.lengths.astype(np.int32), lengths.take(index)

    for size in (8, 4096):
        yield from races(f"Batch {size:,}, a label and up to 32 ids", columns, size, padded, bare)


def indexed(dataset: Any, order: Iterable[int]) -> Iterator[Any]:
    return map(dataset.__getitem__, forever(order))


def in_passes(batches: Iterable[Any], steps: int) -> Iterable[Any]:
    return on_devices(x for _ in itertools.count() for x in itertools.islice(batches, steps))


def interfaces() -> Iterator[Result]:
    import grain

    table, devices = workloads.table(200_000), jax.devices()
    source = jr.from_arrays(table).shuffle()

    def to_each_device() -> Iterator[Any]:
        batches = torch_batches(functools.partial(gather, table), 200_000, 128)
        return map(jax.device_put, batches, itertools.cycle(devices))

    def as_shards() -> Iterator[Any]:
        for batch in on_devices(itertools.repeat(gathering(table)(np.arange(128 * len(devices))))):
            yield [x.addressable_data(n) for x in batch.values() for n in range(len(devices))]

    dealt, rows = source.repeat().batch(128), 128 * len(devices)
    contenders = {
        OURS: Contender(lambda: jr.MultiDeviceIterator(dealt, devices), rows),
        TORCH: Contender(to_each_device, 128),
        f"{LIMIT}: the bare placement": Contender(as_shards, rows),
    }
    yield race("MultiDeviceIterator", contenders, 2)

    for steps in (5, 32):
        small = workloads.table(40 * steps)
        loader = jr.from_arrays(small).shuffle().batch(40).distribute()
        peer = torch_batches(functools.partial(gather, small), 40 * steps, 40)
        contenders = {
            OURS: Contender(functools.partial(forever, loader), 40),
            TORCH: Contender(functools.partial(in_passes, peer, steps), 40),
        }
        # Passes cost nothing if they are read as one.
        joined = {name: np.concatenate([x] * (640 // steps)) for name, x in small.items()}
        contenders |= bare_loader(gathering(joined), 640 * 40, 40)
        yield race(f"Epochs of {steps} steps", contenders, 2)

    records = Records(200_000, lambda row: {name: x[row] for name, x in table.items()})
    theirs = grain.MapDataset.source(records).shuffle(0)
    in_order, at_random = range(3000), np.random.default_rng(0).permutation(200_000).tolist()
    for name, ours, peer, rows, order in [
        ("one row after another", source, theirs, 1, in_order),
        ("one row at random", source, theirs, 1, at_random),
        ("a batch of 64", source.batch(64), theirs.batch(64), 64, in_order),
    ]:
        contenders = {
            who: Contender(functools.partial(indexed, dataset, order), rows)
            for who, dataset in ((OURS, ours), ("Grain", peer))
        }
        bare = at_random if rows == 1 else np.reshape(at_random, (-1, rows))
        contenders[f"{LIMIT}: the bare gather"] = Contender(
            functools.partial(map, functools.partial(gather, table), forever(bare)), rows
        )
        yield race(f"ds[i], {name}", contenders, 2, ready=False, seconds=0.1)


def latencies() -> Iterator[Figure]:
    import grain
    from orbax.checkpoint import v1

    ours = jr.range(10**6).shuffle().batch(1024)
    theirs = (
        grain.MapDataset.range(10**6)
        .shuffle(0)
        .batch(1024)
        .to_iter_dataset(grain.ReadOptions(0, 0))
    )
    with tempfile.TemporaryDirectory() as folder:
        paths = (Path(folder) / str(n) for n in itertools.count())
        for name, dataset, module in [(OURS, ours, "jaxrebatch"), ("Grain", theirs, "grain, jax")]:
            iterator, saved = iter(dataset), next(paths)
            next(iterator)
            v1.save_checkpointables(saved, {"data": iterator})
            actions = {
                "first batch": lambda dataset=dataset: next(iter(dataset)),
                "get_state": iterator.get_state,
                "Orbax save": lambda it=iterator: v1.save_checkpointables(
                    next(paths), {"data": it}
                ),
                "Orbax restore": lambda it=iterator, path=saved: v1.load_checkpointables(
                    path, {"data": it}
                ),
                "import, with JAX": lambda m=module: subprocess.run(
                    [sys.executable, "-c", f"import {m}"], check=True
                ),
            }
            for action, call in actions.items():
                yield Figure(f"{name}: {action}", 1e3 * median_seconds(call), "ms")


def run() -> Iterator[Result | Figure]:
    for part in (shapes, ragged_shapes, interfaces, latencies):
        yield from part()
