"""Data for the benchmarks, and the peers' ways to read shuffled batches of it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import jaxrebatch as jr
from benchmarks.harness import Contender, on_devices
from jaxrebatch.runtime.tuning import usable_cores

Columns = dict[str, Any]
THREADS = min(usable_cores(), 8)


def table(rows: int = 1_000_000) -> Columns:
    rng = np.random.default_rng(0)
    return {
        "features": rng.random((rows, 32), np.float32),
        "ids": rng.integers(10**6, size=(rows, 8), dtype=np.int32),
        "label": rng.integers(2, size=rows, dtype=np.int32),
    }


def narrow_leaves() -> Columns:
    return {f"leaf{n}": np.arange(200_000, dtype=np.int32) + n for n in range(40)}


def tokens(rows: int = 200_000, longest: int = 512) -> jr.Ragged:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(4.6, 0.8, rows).astype(int).clip(1, longest)
    return jr.Ragged.from_lengths(rng.integers(1, 32_000, lengths.sum(), np.int32), lengths)


def index_batches(rows: int, size: int) -> Iterator[np.ndarray]:
    """Shuffled batches of row numbers, without end."""
    rng = np.random.default_rng(0)
    while True:
        yield from rng.permutation(rows)[: rows // size * size].reshape(-1, size)


def gather(columns: Columns, index: Any) -> Columns:
    return {name: column.take(index, axis=0) for name, column in columns.items()}


def forever(batches: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from batches


def same(batch: Any) -> Any:
    return batch


class Records:
    """A map-style data source that reads one record at a time."""

    def __init__(self, rows: int, read: Callable[[int], Any]) -> None:
        self.rows, self.read = rows, read

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> Any:
        return self.read(index)


class BatchedRecords(Records):
    def __getitems__(self, indices: Any) -> Any:
        return self.read(indices)


def python_peers(
    rows: int, size: int, read_one: Callable[[int], Any], read_many: Callable[[Any], Any] | None
) -> dict[str, Callable[[], Iterable[Any]]]:
    """PyTorch and Grain as their docs teach, and with `read_many` as an expert would tune them."""
    import grain
    from torch.utils.data import DataLoader

    def grain_batches(dataset: Any, threads: int) -> Callable[[], Iterable[Any]]:
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        return lambda: dataset.to_iter_dataset(options)

    records = Records(rows, read_one)
    shuffled = grain.MapDataset.source(records).shuffle(0).repeat().batch(size)
    peers = {
        "PyTorch": lambda: forever(DataLoader(records, size, shuffle=True, drop_last=True)),
        "Grain": grain_batches(shuffled, 0),
        "Grain, threads": grain_batches(shuffled, THREADS),
    }
    if read_many is None:
        return peers
    many, batches = BatchedRecords(rows, read_many), rows // size
    order = np.random.default_rng(0).permutation(rows)[: batches * size].reshape(batches, size)
    gathered = grain.MapDataset.source(order).map(read_many).repeat()
    return peers | {
        "PyTorch, __getitems__": lambda: forever(
            DataLoader(many, size, shuffle=True, drop_last=True, collate_fn=same)
        ),
        "PyTorch, __getitems__ of index arrays": lambda: DataLoader(
            many, batch_sampler=index_batches(rows, size), collate_fn=same
        ),
        "Grain, index arrays": grain_batches(gathered, 0),
        "Grain, index arrays, threads": grain_batches(gathered, THREADS),
    }


def tf_index_batches(rows: int, size: int) -> Any:
    import tensorflow as tf

    def epoch(_: Any) -> Any:
        order = tf.random.shuffle(tf.range(rows))[: rows // size * size]
        return tf.data.Dataset.from_tensor_slices(tf.reshape(order, (-1, size)))

    return tf.data.Dataset.counter().flat_map(epoch)


def tf_tuned(indices: Any, read: Callable[[Any], Any]) -> Callable[[], Iterable[Any]]:
    return indices.map(read, num_parallel_calls=THREADS).prefetch(4).as_numpy_iterator


def column_peers(
    columns: Columns, size: int, fn: Callable[[Any], Any] = same, tf_fn: Callable[[Any], Any] = same
) -> dict[str, Callable[[], Iterable[Any]]]:
    """All peers' shuffled batches of dense columns, with `fn` applied to rows or to batches."""
    import tensorflow as tf

    rows = len(next(iter(columns.values())))
    tensors = {name: tf.constant(column) for name, column in columns.items()}
    plain = tf.data.Dataset.from_tensor_slices(tensors).shuffle(min(rows, 10_000)).repeat()
    return python_peers(
        rows,
        size,
        lambda row: fn({name: column[row] for name, column in columns.items()}),
        lambda index: fn(gather(columns, np.asarray(index))),
    ) | {
        "tf.data": plain.map(tf_fn).batch(size).prefetch(tf.data.AUTOTUNE).as_numpy_iterator,
        "tf.data, index batches": tf_tuned(
            tf_index_batches(rows, size),
            lambda index: tf_fn({name: tf.gather(x, index) for name, x in tensors.items()}),
        ),
    }


def token_peers(rows: jr.Ragged, size: int, length: int) -> dict[str, Callable[[], Iterable[Any]]]:
    """All peers' shuffled batches of ragged rows, padded to `length`."""
    import tensorflow as tf

    values, offsets = rows.values, rows.offsets

    def read_one(row: int) -> np.ndarray:
        return read_many([row])[0]

    def read_many(index: Any) -> np.ndarray:
        padded, index = np.zeros((len(index), length), values.dtype), np.asarray(index)
        for out, start, stop in zip(
            padded, offsets[index].tolist(), offsets[index + 1].tolist(), strict=True
        ):
            out[: stop - start] = values[start:stop]
        return padded

    ragged = tf.RaggedTensor.from_row_splits(values, offsets)
    plain = tf.data.Dataset.from_tensor_slices(ragged).map(same).shuffle(10_000).repeat()
    return python_peers(len(rows), size, read_one, read_many) | {
        "tf.data": plain.padded_batch(size, [length]).prefetch(tf.data.AUTOTUNE).as_numpy_iterator,
        "tf.data, index batches": tf_tuned(
            tf_index_batches(len(rows), size),
            lambda index: tf.gather(ragged, index).to_tensor(shape=(size, length)),
        ),
    }


def placed(peers: dict[str, Callable[[], Iterable[Any]]], size: float) -> dict[str, Contender]:
    return {
        name: Contender(lambda start=start: on_devices(start()), size)
        for name, start in peers.items()
    }


def on_host(peers: dict[str, Callable[[], Iterable[Any]]], size: float) -> dict[str, Contender]:
    return {name: Contender(start, size) for name, start in peers.items()}
