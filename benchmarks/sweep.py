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
from benchmarks.limits import bare_loader, gathering
from benchmarks.workloads import BatchedRecords, Records, forever, gather, index_batches, same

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


def torch_batches(columns: dict[str, Any], size: int) -> Iterable[Any]:
    """The fastest peer on arrays in memory: little more than a loop around one gather."""
    from torch.utils.data import DataLoader

    rows = len(next(iter(columns.values())))
    records = BatchedRecords(rows, lambda index: gather(columns, index))
    return DataLoader(records, batch_sampler=index_batches(rows, size), collate_fn=same)


def races(name: str, columns: dict[str, Any], size: int) -> Iterator[Result]:
    dataset = jr.from_arrays(columns).shuffle().repeat().batch(size)
    rows = len(next(iter(columns.values())))
    index = list(itertools.islice(index_batches(rows, size), rows // size))
    limit = {
        f"{LIMIT}: the bare gather": Contender(
            lambda: (gather(columns, i) for i in forever(index)), size, on_devices=False
        )
    }
    contenders = {
        OURS: Contender(lambda: dataset, size),
        "PyTorch, index arrays": Contender(lambda: torch_batches(columns, size), size),
    }
    yield race(f"{name}: host", contenders | limit, 2, ready=False, seconds=0.15)
    for count in (1, 8):
        devices = jax.devices()[:count]
        contenders = {
            OURS: Contender(
                lambda devices=devices: dataset.distribute(Mesh(devices, ("data",))), size
            ),
            "PyTorch, index arrays": Contender(
                lambda devices=devices: on_devices(torch_batches(columns, size), devices), size
            ),
        }
        contenders |= bare_loader(gathering(columns), rows, size, devices)
        yield race(f"{name}: {count} device{'s' * (count > 1)}", contenders, 2, seconds=0.25)


def shapes() -> Iterator[Result]:
    for size, leaves, row_bytes in SHAPES:
        name = f"Batch {size:,}, {leaves} x {row_bytes:,} bytes"
        yield from races(name, columns_of(size, leaves, row_bytes), size)


def indexed(dataset: Any, order: Iterable[int]) -> Iterator[Any]:
    return map(dataset.__getitem__, forever(order))


def interfaces() -> Iterator[Result]:
    import grain

    table, devices = workloads.table(200_000), jax.devices()
    source = jr.from_arrays(table).shuffle()

    def to_each_device() -> Iterator[Any]:
        for batch, device in zip(torch_batches(table, 128), itertools.cycle(devices)):
            yield jax.device_put(batch, device)

    ours = Contender(
        lambda: jr.MultiDeviceIterator(source.repeat().batch(128), devices), 128 * len(devices)
    )
    yield race(
        "MultiDeviceIterator",
        {OURS: ours, "PyTorch, index arrays": Contender(to_each_device, 128)},
        2,
        seconds=0.3,
    )

    small = workloads.table(200)
    loader, peer = jr.from_arrays(small).shuffle().batch(40).distribute(), torch_batches(small, 40)
    contenders = {
        OURS: Contender(lambda: forever(loader), 40),
        f"{OURS}, repeat()": Contender(
            jr.from_arrays(small).shuffle().repeat().batch(40).distribute, 40
        ),
        "PyTorch, index arrays": Contender(
            lambda: on_devices(x for _ in itertools.count() for x in itertools.islice(peer, 5)), 40
        ),
    }
    yield race("Epochs of 5 steps", contenders, 2, seconds=0.3)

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
        yield race(f"ds[i], {name}", contenders, 2, ready=False, seconds=0.2)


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
    for part in (shapes, interfaces, latencies):
        yield from part()
