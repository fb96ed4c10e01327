"""The sources and stages that no other module times, each on the host and in batches of 256.

Where Python makes each element, the limit is a loop that makes them and joins their bytes, with no
check, and no copy before the next one is made.
"""

import functools
import itertools
import os
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grain
import numpy as np
import tensorflow as tf
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import jaxrebatch as jr
from benchmarks import workloads
from benchmarks.harness import LIMIT, OURS, Contender, Result, race
from benchmarks.limits import bare_gather, gathering
from benchmarks.workloads import Records, forever, gather, index_batches, on_host, python_peers

SIZE, ROWS = 256, 100_000
TABLE = workloads.table(ROWS)
NO_THREADS = grain.ReadOptions(0, 0)
type Start = Callable[[], Iterable[Any]]


def host_race(
    name: str,
    batches: jr.Dataset,
    others: dict[str, Start],
    limits: dict[str, Contender] | None = None,
) -> Result:
    contenders = on_host({OURS: batches.repeat} | others, SIZE) | (limits or {})
    return race(name, contenders, 2, ready=False, seconds=0.15)


def tf_start(batches: Any) -> Start:
    return batches.repeat().prefetch(tf.data.AUTOTUNE).as_numpy_iterator


def grain_start(elements: Any) -> Start:
    return lambda: forever(elements.batch(SIZE))


def bare_loop(results: Start) -> dict[str, Start]:
    def joined(elements: Any) -> list[Any]:
        labels = np.array([x["label"] for x in elements])
        return [
            labels,
            *(b"".join([x[k].tobytes() for x in elements]) for k in ("features", "ids")),
        ]

    batches = functools.partial(itertools.batched, n=SIZE, strict=False)
    return {LIMIT: lambda: map(joined, batches(forever(Generated(results))))}


class Generated(IterableDataset):
    def __init__(self, start: Start) -> None:
        self.start = start

    def __iter__(self) -> Iterator[Any]:
        return iter(self.start())


def torch_start(elements: Start) -> Start:
    return lambda: forever(DataLoader(Generated(elements), SIZE))


def row(number: int) -> dict[str, Any]:
    return {name: column[number] for name, column in TABLE.items()}


def rows() -> Iterator[dict[str, Any]]:
    return map(row, range(ROWS))


def sources() -> Iterator[Result]:
    one_by_one = python_peers(ROWS, SIZE, row, None)
    order = np.random.default_rng(0).permutation(ROWS).tolist()
    yield host_race(
        "from_source, shuffled",
        jr.from_source(Records(ROWS, row)).shuffle().batch(SIZE),
        one_by_one | bare_loop(lambda: map(row, order)),
    )

    def scaled(x: Any) -> Any:
        return x | {"features": 2 * x["features"]}

    yield host_race(
        "from_source, shuffled and mapped",
        jr.from_source(Records(ROWS, row)).shuffle().map(scaled).batch(SIZE),
        python_peers(ROWS, SIZE, lambda n: scaled(row(n)), None)
        | bare_loop(lambda: map(scaled, map(row, order))),
    )
    examples = TensorDataset(*map(torch.from_numpy, TABLE.values()))
    yield host_race(
        "from_source of a TensorDataset, shuffled",
        jr.from_source(examples).shuffle().batch(SIZE),
        {
            "PyTorch": lambda: forever(DataLoader(examples, SIZE, shuffle=True)),
            LIMIT: lambda: ([examples[n] for n in x.tolist()] for x in index_batches(ROWS, SIZE)),
        },
    )
    records = list(rows())
    yield host_race(
        "from_elements, shuffled",
        jr.from_elements(records).shuffle().batch(SIZE),
        python_peers(ROWS, SIZE, records.__getitem__, None)
        | bare_loop(lambda: map(records.__getitem__, order)),
    )
    yield token_lists()
    specs = {name: tf.TensorSpec(x.shape[1:], x.dtype) for name, x in TABLE.items()}
    generated = tf.data.Dataset.from_generator(rows, output_signature=specs)
    generator_peers = {"PyTorch": torch_start(rows), "tf.data": tf_start(generated.batch(SIZE))}
    generator_peers |= bare_loop(rows)
    yield host_race("from_generator", jr.from_generator(rows).batch(SIZE), generator_peers)
    yield host_race(
        "from_generator and prefetch(1024)",
        jr.from_generator(rows).prefetch(1024).batch(SIZE),
        generator_peers,
    )
    declared = {name: jr.Spec(x.shape[1:], x.dtype) for name, x in TABLE.items()}
    yield host_race(
        "from_generator with spec=",
        jr.from_generator(rows, spec=declared).batch(SIZE),
        generator_peers,
    )
    tensors = tf.data.Dataset.from_tensor_slices(TABLE)
    yield host_race(
        "cache, shuffled",
        jr.from_generator(rows).cache().shuffle().batch(SIZE),
        {"tf.data": tf_start(tensors.cache().shuffle(10_000).batch(SIZE))},
    )


def token_lists() -> Result:
    """Records as a tokenizer leaves them, with a list of Python ints."""
    lists = workloads.tokens(20_000, 128).to_list()
    records = Records(len(lists), lambda n: {"ids": lists[n], "label": n})

    def padded(examples: Any) -> dict[str, np.ndarray]:
        ids = np.zeros((len(examples), 128), np.int64)
        for out, example in zip(ids, examples, strict=True):
            out[: len(example["ids"])] = example["ids"]
        return {"ids": ids, "label": np.array([example["label"] for example in examples])}

    def converted(index: np.ndarray) -> list[bytes]:
        examples = (records[n]["ids"] for n in index.tolist())
        return [packers[len(ids)](*ids) for ids in examples]

    packers = [struct.Struct(f"{count}q").pack for count in range(129)]
    shuffled = grain.MapDataset.source(records).shuffle(0)
    return host_race(
        "from_source of token lists, shuffled and padded",
        jr.from_source(records).shuffle().padded_batch(SIZE, 128),
        {
            "PyTorch": lambda: forever(DataLoader(records, SIZE, shuffle=True, collate_fn=padded)),
            "Grain": lambda: forever(shuffled.batch(SIZE, batch_fn=padded)),
            LIMIT: lambda: map(converted, index_batches(len(lists), SIZE)),
        },
    )


def shuffled_records(size: int, count: int) -> Iterator[Result]:
    """The peers map the file into memory. The reader makes system calls, so that it can report errors."""
    rng = np.random.default_rng(0)
    with tempfile.NamedTemporaryFile() as file:
        file.write(rng.bytes(size * count))
        file.flush()

        def fetched(index: np.ndarray) -> bytes:
            starts = (size * index).tolist()
            return b"".join([os.pread(file.fileno(), size, start) for start in starts])

        mapped = np.memmap(file.name, np.uint8, "r", shape=(count, size))
        read = functools.partial(np.asarray(mapped).take, axis=0)
        peers = {n: p for n, p in python_peers(count, SIZE, read, read).items() if "," in n}
        yield host_race(
            f"read_fixed_length, {size:,} bytes, shuffled",
            jr.read_fixed_length(file.name, size).shuffle().batch(SIZE),
            peers | {LIMIT: lambda: map(fetched, index_batches(count, SIZE))},
        )
        yield host_race(
            f"from_arrays of that file's memmap, {size:,} bytes, shuffled",
            jr.from_arrays(mapped).shuffle().batch(SIZE),
            peers,
            bare_gather(gathering({"x": np.asarray(mapped)}), rng.permutation(count), SIZE),
        )


def functions() -> Iterator[Result]:
    source, tensors = jr.from_arrays(TABLE), tf.data.Dataset.from_tensor_slices(TABLE)
    records = grain.MapDataset.source(Records(ROWS, row))

    def is_kept(x: Any) -> Any:
        return x["label"] > 0

    yield host_race(
        "filter",
        source.filter(is_kept).batch(SIZE),
        {
            "tf.data": tf_start(tensors.filter(is_kept).batch(SIZE)),
            "Grain": grain_start(records.filter(is_kept).to_iter_dataset(NO_THREADS)),
            "PyTorch": torch_start(lambda: filter(is_kept, rows())),
        },
    )

    def noisy(x: Any, rng: np.random.Generator) -> Any:
        return x | {"features": x["features"] + rng.random(32, np.float32)}

    def tf_noisy(x: Any) -> Any:
        return x | {"features": x["features"] + tf.random.uniform([32])}

    shared = functools.partial(noisy, rng=np.random.default_rng(0))
    yield host_race(
        "random_map",
        source.random_map(noisy).batch(SIZE),
        {
            "tf.data": tf_start(tensors.map(tf_noisy).batch(SIZE)),
            "Grain": grain_start(records.random_map(noisy, seed=0).to_iter_dataset(NO_THREADS)),
            "PyTorch": torch_start(lambda: map(shared, rows())),
        }
        | bare_loop(lambda: map(shared, rows())),
    )

    def counted(total: Any, x: Any) -> tuple[Any, Any]:
        return total + x["label"], x | {"label": total}

    def scanned() -> Iterator[Any]:
        total = np.int32(0)
        for x in rows():
            total, result = counted(total, x)
            yield result

    yield host_race(
        "scan",
        source.scan(np.int32(0), counted).batch(SIZE),
        {"tf.data": tf_start(tensors.scan(0, counted).batch(SIZE)), "PyTorch": torch_start(scanned)}
        | bare_loop(scanned),
    )


def combinations() -> Iterator[Result]:
    source, tensors = jr.from_arrays(TABLE), tf.data.Dataset.from_tensor_slices(TABLE)
    pairs = python_peers(ROWS, SIZE, lambda n: (row(n), n), lambda n: (gather(TABLE, n), n))
    zipped = jr.zip(source, jr.range(ROWS)).shuffle().batch(SIZE)
    order = np.random.default_rng(0).permutation(ROWS)
    yield host_race("zip, shuffled", zipped, pairs, bare_gather(gathering(TABLE), order, SIZE))
    records, half = grain.MapDataset.source(Records(ROWS, row)), ROWS // 2
    both = grain.MapDataset.concatenate([records[:half], records[half:]]).shuffle(0)
    joined = tensors.take(half).concatenate(tensors.skip(half)).shuffle(10_000)
    yield host_race(
        "concatenate, shuffled",
        jr.concatenate([source.take(half), source.skip(half)]).shuffle().batch(SIZE),
        {"Grain": grain_start(both), "tf.data": tf_start(joined.batch(SIZE))},
    )
    hundreds = {name: x.reshape(-1, 100, *x.shape[1:]) for name, x in TABLE.items()}
    yield host_race(
        "unbatch",
        jr.from_arrays(hundreds).unbatch().batch(SIZE),
        {"tf.data": tf_start(tf.data.Dataset.from_tensor_slices(hundreds).rebatch(SIZE))},
    )


def nesting() -> Iterator[Result]:
    values = np.arange(16 * ROWS, dtype=np.int32)
    for width in (16, 1000):
        groups = values.reshape(-1, width)
        tensors = tf.data.Dataset.from_tensor_slices(groups)
        yield host_race(
            f"flat_map, {width:,} elements each",
            jr.from_arrays(groups).flat_map(jr.from_arrays).batch(SIZE),
            {"tf.data": tf_start(tensors.flat_map(tf.data.Dataset.from_tensor_slices).batch(SIZE))},
        )
    source, tensors = jr.from_arrays(values), tf.data.Dataset.from_tensor_slices(values)

    def windows(dataset: Any) -> Any:
        return (
            dataset.window(16, 1, drop_remainder=True).flat_map(lambda w: w.batch(16)).batch(SIZE)
        )

    def plans() -> Iterator[Any]:
        made = (window.batch(16) for window in source.window(16, 1, drop_remainder=True))
        return itertools.batched(made, SIZE, strict=False)

    yield host_race(
        "window of 16, as arrays",
        windows(source),
        {
            "tf.data": tf_start(windows(tensors)),
            LIMIT: plans,
        },
    )

    def grouped(dataset: Any, key: Callable[[Any], Any]) -> Any:
        return dataset.group_by_window(key, lambda _, group: group.batch(SIZE), SIZE)

    yield host_race(
        "group_by_window, 8 keys",
        grouped(source, lambda x: x % 8),
        {"tf.data": tf_start(grouped(tensors, lambda x: tf.cast(x % 8, tf.int64)))},
    )


def run() -> Iterator[Result]:
    yield from sources()
    yield from shuffled_records(128, 2_000_000)
    yield from shuffled_records(3073, 50_000)
    yield from functions()
    yield from combinations()
    yield from nesting()
