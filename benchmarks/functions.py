"""Users' functions on workers, and the stages that combine and recut."""

import functools
import io
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

import jaxrebatch as jr
from benchmarks import workloads
from benchmarks.harness import LIMIT, OURS, Contender, Figure, Result, race
from benchmarks.limits import CORES, bare_gather, bare_loader, gathering
from benchmarks.workloads import Records, forever, on_host, placed
from jaxrebatch.elements import arrays

ONE_CORE, ALL_CORES = f"{LIMIT}: cores x one core", f"{LIMIT}: the bare function on all cores"


def jpegs(count: int = 256) -> list[bytes]:
    rng, files = np.random.default_rng(0), []
    for _ in range(count):
        coarse = Image.fromarray(rng.integers(256, size=(40, 40, 3), dtype=np.uint8))
        coarse.resize((224, 224), Image.Resampling.BICUBIC).save(
            file := io.BytesIO(), "JPEG", quality=90
        )
        files.append(file.getvalue())
    return files


def decode(data: bytes) -> np.ndarray:
    return simplejpeg.decode_jpeg(data)  # libjpeg-turbo, as in tf.data.


def decode_block(files: list[bytes], index: np.ndarray) -> np.ndarray:
    images = arrays.empty((len(index), 224, 224, 3), np.uint8)
    for image, number in zip(images, index.tolist(), strict=True):
        image[...] = decode(files[number])
    return images


def spin(number: Any) -> int:
    """About 1 ms of pure Python."""
    total = int(number)
    for step in range(30_000):
        total += step & 3
    return total


def nap(number: Any) -> Any:
    time.sleep(0.005)
    return number


def limits(fn: Callable[[Any], Any], items: Any, pool: Executor) -> dict[str, Contender]:
    """The bare function: on one core times the cores, and on all cores at once, which share caches."""

    def at_once() -> Iterator[Any]:
        while True:
            yield list(pool.map(call_all, [fn] * CORES, [items] * CORES))

    return {
        ONE_CORE: Contender(lambda: map(fn, forever(items)), CORES, on_devices=False),
        ALL_CORES: Contender(at_once, CORES * len(items), on_devices=False),
    }


def call_all(fn: Callable[[Any], Any], items: Any) -> None:
    for item in items:
        fn(item)


def ours(
    source: jr.Dataset, fn: Any, counts: list[int], executor: Any = "thread"
) -> dict[str, Contender]:
    def contender(workers: Any) -> Contender:
        mapped = source.shuffle().repeat().map(fn, workers=workers, executor=executor)
        return Contender(mapped.batch(32).distribute, 32)

    return {OURS: contender("auto")} | {f"{OURS}, {n} workers": contender(n) for n in counts}


def with_shares(result: Result, of_limit: str | None = None) -> Iterator[Result | Figure]:
    yield result
    rates = result.rates
    best = max(rate for name, rate in rates.items() if name.startswith(f"{OURS}, "))
    yield Figure(
        f'{result.workload}: "auto"', 100 * rates[OURS] / best, "% of the best fixed count", "90"
    )
    if of_limit:
        for limit in (name for name in rates if name.startswith(LIMIT)):
            unit, target = f"% of {limit.partition(': ')[2]}", of_limit * (limit == ONE_CORE)
            yield Figure(result.workload, 100 * rates[OURS] / rates[limit], unit, target)


def workers() -> Iterator[Result | Figure]:
    import grain
    import tensorflow as tf
    from torch.utils.data import DataLoader

    files, numbers = jpegs(), jr.range(4096)
    decoded = grain.MapDataset.source(files).shuffle(0).repeat().map(decode).batch(32)
    tf_decoded = tf.data.Dataset.from_tensor_slices(files).shuffle(256).repeat()
    tf_decoded = tf_decoded.map(
        lambda data: tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE"), tf.data.AUTOTUNE
    )
    peers = {
        "tf.data": tf_decoded.batch(32).prefetch(tf.data.AUTOTUNE).as_numpy_iterator,
        "Grain, threads": lambda: decoded.to_iter_dataset(grain.ReadOptions(CORES, 2 * CORES)),
    }
    contenders = ours(jr.from_elements(files), decode, [0, CORES, 2 * CORES]) | placed(peers, 32)
    bare = bare_loader(functools.partial(decode_block, files), len(files), 32)
    contenders[f"{LIMIT}: a bare loader on all cores"] = bare[
        f"{LIMIT}: a bare loader, {CORES} reading"
    ]
    yield from with_shares(
        race(
            "JPEG decoding",
            contenders | limits(decode, files, ThreadPoolExecutor(CORES)),
            1,
            seconds=0.7,
        ),
        "90",
    )

    torch_loader = DataLoader(
        Records(4096, spin),
        32,
        shuffle=True,
        num_workers=CORES,
        persistent_workers=True,
        multiprocessing_context="spawn",
    )
    contenders = ours(numbers, spin, [CORES], "process")
    contenders |= placed({"PyTorch workers": lambda: forever(torch_loader)}, 32) | limits(
        spin, range(100), ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn"))
    )
    yield from with_shares(race("Pure Python on processes", contenders, 1, seconds=0.8), "85")
    yield from with_shares(
        race("Pure Python on threads", ours(numbers, spin, [0, CORES]), seconds=0.4)
    )
    yield from with_shares(
        race("A function that sleeps 5 ms", ours(numbers, nap, [8, 32, 64]), seconds=0.4)
    )


def stages() -> Iterator[Result]:
    import grain
    import tensorflow as tf
    from tensorflow.python.data.experimental.ops.distribute import _LegacyRebatchDataset

    table, size, part = workloads.table(400_000), 1024, 50_000
    source, tensors = jr.from_arrays(table), {name: tf.constant(x) for name, x in table.items()}
    no_threads = grain.ReadOptions(0, 0)

    def tf_rows(start: Any, stop: Any) -> Any:
        return {name: x[start:stop] for name, x in tensors.items()}

    def tf_part(n: Any) -> Any:
        return tf.data.Dataset.from_tensor_slices(tf_rows(n * part, (n + 1) * part))

    def tf_gathered(indices: Any) -> Any:
        return workloads.tf_tuned(
            indices.batch(size), lambda i: {k: tf.gather(x, i) for k, x in tensors.items()}
        )

    def tf_numbers(n: Any) -> Any:
        return tf.data.Dataset.range(n * part, (n + 1) * part)

    def grain_part(n: int) -> Any:
        return grain.MapDataset.range(n * part, (n + 1) * part)

    def grain_gathered(indices: Any) -> Any:
        return lambda: indices.batch(size).map(lambda index: workloads.gather(table, index))

    def host_race(
        name: str, dataset: jr.Dataset, peers: dict[str, Any], order: np.ndarray, rows: int = size
    ) -> Result:
        """`order` has the numbers of the rows that `dataset` gives."""
        contenders = {OURS: Contender(lambda: dataset, rows)} | on_host(peers, rows)
        contenders |= bare_gather(gathering(table), order, rows)
        return race(f"{name}, host only", contenders, 2, ready=False, seconds=0.2)

    parts, eight = (
        [source.skip(n * part).take(part) for n in range(8)],
        tf.data.Dataset.range(8).repeat(),
    )
    grain_parts = (
        grain.MapDataset.range(8).repeat().map(lambda n: grain_part(n).to_iter_dataset(no_threads))
    )
    yield host_race(
        "interleave",
        jr.range(8).repeat().interleave(parts.__getitem__, 4).batch(size),
        {
            "tf.data": eight.interleave(tf_part, 4).batch(size).prefetch(4).as_numpy_iterator,
            "tf.data, index batches": tf_gathered(eight.interleave(tf_numbers, 4)),
            "Grain, index batches": grain_gathered(
                grain.experimental.InterleaveIterDataset(grain_parts, cycle_length=4)
            ),
        },
        np.arange(400_000).reshape(2, 4, part).transpose(0, 2, 1).ravel(),
    )
    weights, sample = [0.5, 0.3, 0.2], tf.data.Dataset.sample_from_datasets
    yield host_race(
        "mix",
        jr.mix([dataset.repeat() for dataset in parts[:3]], weights).batch(size),
        {
            "tf.data": sample([tf_part(n).repeat() for n in range(3)], weights)
            .batch(size)
            .as_numpy_iterator,
            "tf.data, index batches": tf_gathered(
                sample([tf_numbers(n).repeat() for n in range(3)], weights)
            ),
            "Grain, index batches": grain_gathered(
                grain.MapDataset.mix([grain_part(n).repeat() for n in range(3)], weights)
            ),
        },
        next(
            iter(
                jr.mix(
                    [jr.range(n * part, (n + 1) * part).repeat() for n in range(3)], weights
                ).batch(400_000)
            )
        ),
    )

    def tf_batches(rows: int) -> Any:
        return (
            tf.data.Dataset.range(0, 400_000 - rows, rows)
            .repeat()
            .map(lambda i: tf_rows(i, i + rows))
        )

    def tf_kept(batch: Any) -> Any:
        kept = tf.where(batch["label"] > 0)[:, 0]
        return {name: tf.gather(x, kept) for name, x in batch.items()}

    yield host_race(
        "Batched filter",
        source.repeat().filter(lambda rows: rows["label"] > 0, batched=True).batch(size),
        {
            "tf.data, masked batches": tf_batches(8192)
            .map(tf_kept, 2)
            .rebatch(size)
            .prefetch(4)
            .as_numpy_iterator,
        },
        np.flatnonzero(table["label"] > 0),
    )
    in_order = np.arange(400_000)
    batches, unfused = source.repeat().batch(size), jr.Options(rebatch_fusion=False)
    peer = {"tf.data": tf_batches(size).rebatch(300).prefetch(4).as_numpy_iterator}
    yield host_race(
        "rebatch(300), unfused", batches.rebatch(300).with_options(unfused), peer, in_order, 300
    )
    peer = {"tf.data": _LegacyRebatchDataset(tf_batches(size), 8).prefetch(8).as_numpy_iterator}
    yield host_race(
        "rebatch(num_replicas=8), unfused",
        batches.rebatch(num_replicas=8).with_options(unfused),
        peer,
        in_order,
        128,
    )


def run() -> Iterator[Result | Figure]:
    yield from workers()
    yield from stages()
