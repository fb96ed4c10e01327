"""From files to batches: TFRecord, Parquet, text and fixed-length records."""

import functools
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import grain
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import tensorflow as tf

import jaxrebatch as jr
from benchmarks.harness import OURS, Contender, Figure, Result, on_devices, race
from benchmarks.limits import bare_decoder

BATCH = 1024
ROWS = 200 * BATCH
WINDOW = 10 * BATCH
RECORD_BYTES = 128
LONGEST = 32


def run() -> Iterator[Result | Figure]:
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield tfrecord(write_tfrecord(folder / "a.tfrecord", ROWS))
        yield parquet(write_parquet(folder / "floats.parquet", ROWS, lists=False), lists=False)
        yield parquet(write_parquet(folder / "lists.parquet", ROWS), lists=True)
        yield text(write_text(folder / "a.txt", ROWS))
        yield fixed_length(write_fixed_length(folder / "a.bin", ROWS))
        yield from growth(folder)


def write_tfrecord(path: Path, rows: int) -> str:
    rng = np.random.default_rng(0)

    def example() -> bytes:
        message = tf.train.Example()
        message.features.feature["x"].float_list.value.extend(rng.random(16))
        message.features.feature["ids"].int64_list.value.extend(rng.integers(50_000, size=8))
        message.features.feature["label"].int64_list.value.append(rng.integers(1000))
        return message.SerializeToString()

    with tf.io.TFRecordWriter(str(path)) as writer:
        for _ in range(WINDOW):
            writer.write(example())
    path.write_bytes(path.read_bytes() * (rows // WINDOW))
    return str(path)


def write_parquet(path: Path, rows: int, *, lists: bool = True) -> str:
    rng, size = np.random.default_rng(0), 50 * BATCH
    columns: dict[str, Any] = {f"x{n}": rng.random(size, np.float32) for n in range(6)}
    if lists:
        offsets = np.append(0, rng.integers(1, LONGEST + 1, size).cumsum())
        ids = rng.integers(50_000, size=offsets[-1], dtype=np.int32)
        columns["ids"] = pa.ListArray.from_arrays(offsets, ids)
    group = pa.table(columns)
    with pq.ParquetWriter(path, group.schema) as writer:
        for _ in range(rows // size):
            writer.write_table(group)
    return str(path)


def write_text(path: Path, rows: int) -> str:
    lines = "".join(f"line {n} of a café's menu{' and more' * (n % 12)}\n" for n in range(BATCH))
    path.write_bytes(lines.encode() * (rows // BATCH))
    return str(path)


def write_fixed_length(path: Path, rows: int) -> str:
    path.write_bytes(np.random.default_rng(0).bytes(BATCH * RECORD_BYTES) * (rows // BATCH))
    return str(path)


def again(start: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    return itertools.chain.from_iterable(start() for _ in itertools.count())


def contenders(starts: dict[str, Callable[[], Iterable[Any]]]) -> dict[str, Contender]:
    return {name: Contender(start, BATCH) for name, start in starts.items()}


def tfrecord(path: str) -> Result:
    ours = {
        "x": jr.Spec((16,), np.float32),
        "ids": jr.Spec((8,), np.int64),
        "label": jr.Spec((), np.int64),
    }
    theirs = {name: tf.io.FixedLenFeature(s.shape, s.dtype) for name, s in ours.items()}
    records = jr.read_tfrecord(path).repeat()
    loader = records.shuffle(buffer_size=WINDOW).parse_example(ours).batch(BATCH).distribute()
    peer = (
        tf.data.TFRecordDataset(path, buffer_size=1 << 20)
        .repeat()
        .shuffle(WINDOW)
        .batch(BATCH, drop_remainder=True)
        .map(lambda batch: tf.io.parse_example(batch, theirs), tf.data.AUTOTUNE)
        .prefetch(tf.data.AUTOTUNE)
    )
    starts = {OURS: lambda: loader, "tf.data": lambda: on_devices(peer.as_numpy_iterator())}
    workload = "TFRecord, window shuffle, parse_example, batch 1024"
    return race(workload, contenders(starts), 2)


def dense(table: Any) -> dict[str, np.ndarray]:
    """An Arrow batch as arrays of one shape, with no Python for each row."""
    batch = {name: table[name].to_numpy() for name in table.schema.names if name != "ids"}
    if "ids" in table.schema.names:
        batch["lengths"] = pc.list_value_length(table["ids"]).to_numpy()
        batch["ids"] = np.zeros((len(table), LONGEST), np.int32)
        values = pc.list_flatten(table["ids"]).to_numpy()
        batch["ids"][np.arange(LONGEST) < batch["lengths"][:, None]] = values
    return batch


def parquet(path: str, *, lists: bool) -> Result:
    def padded(rows: Any) -> np.ndarray:
        return np.stack([np.pad(row, (0, LONGEST - len(row))) for row in rows])

    def pad_batch(batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"ids": padded(batch["ids"])} if lists else batch

    def pad_row(row: dict[str, Any]) -> dict[str, Any]:
        return row | {"ids": padded([row["ids"]])[0]} if lists else row

    def batches(source: Any, form: str, convert: Callable[[Any], Any]) -> Callable[[], Any]:
        formatted = source.with_format(form)
        return lambda: on_devices(map(convert, again(lambda: formatted.iter(BATCH))))

    loader = jr.read_parquet(path).repeat().batch(BATCH).distribute()
    streamed = datasets.IterableDataset.from_parquet(path)
    # Its copy in Arrow files is made beforehand, and that time does not count.
    cached = datasets.Dataset.from_parquet(path, cache_dir=f"{path}.cache")
    rows = grain.experimental.ParquetIterDataset(path).map(pad_row).batch(BATCH)
    starts = {
        OURS: lambda: loader,
        "datasets, Arrow batches, streaming": batches(streamed, "arrow", dense),
        "datasets, Arrow batches, from its cache": batches(cached, "arrow", dense),
        "datasets, NumPy batches, from its cache": batches(cached, "numpy", pad_batch),
        "Grain": lambda: on_devices(again(lambda: rows)),
    }
    workload = f"Parquet, 6 float columns{' and a list column' * lists}, batch 1024"
    limit = bare_decoder(
        functools.partial(row_group, path), pq.read_metadata(path).num_row_groups, BATCH
    )
    return race(workload, contenders(starts) | limit, 2)


def row_group(path: str, number: int) -> list[np.ndarray]:
    """Its columns. Of the ids it gives the lengths, and 16 for each row whatever row they are in."""
    table = pq.ParquetFile(path).read_row_group(number, use_threads=False)
    columns = [table[name].to_numpy() for name in table.schema.names if name != "ids"]
    if "ids" in table.schema.names:
        values = pc.list_flatten(table["ids"]).to_numpy()[: 16 * len(table)]
        columns += [pc.list_value_length(table["ids"]).to_numpy(), values.reshape(-1, 16)]
    return columns


def on_the_host(workload: str, ours: jr.Dataset, peer: Any) -> Result:
    starts = {
        OURS: lambda: ours.repeat().batch(BATCH),
        "tf.data": peer.prefetch(tf.data.AUTOTUNE).as_numpy_iterator,
    }
    workload = f"{workload}, batch 1024, host only"
    return race(workload, contenders(starts), 2, ready=False)


def text(path: str) -> Result:
    peer = tf.data.TextLineDataset(path, buffer_size=1 << 20).repeat().batch(BATCH)
    return on_the_host("Text lines", jr.read_text(path), peer)


def fixed_length(path: str) -> Result:
    records = tf.data.FixedLengthRecordDataset(path, RECORD_BYTES, buffer_size=1 << 20)
    peer = records.repeat().batch(BATCH).map(lambda batch: tf.io.decode_raw(batch, tf.uint8))
    ours = jr.read_fixed_length(path, RECORD_BYTES)
    return on_the_host(f"Fixed-length records of {RECORD_BYTES} bytes", ours, peer)


# Runs in a process of its own, whose peak memory is that of reading alone.
_MEASURE = """
import json, re, statistics, sys
import jaxrebatch as jr
from benchmarks.harness import median_seconds

def restore(dataset, state):
    with iter(dataset) as batches:
        batches.set_state(state)
        next(batches)

reader, tasks = json.loads(sys.argv[1])
saved, peaks = [], []
for arguments, steps in tasks:
    dataset = getattr(jr, reader)(*arguments).batch(1024)
    with iter(dataset) as batches:
        for _ in range(steps):
            next(batches)
        saved.append((dataset, batches.get_state()))
    restore(*saved[-1])
    with open("/proc/self/status") as status:
        peaks.append(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1])
turns = [[median_seconds(lambda: restore(*x), 1) for x in saved] for _ in range(15)]
for peak, seconds in zip(peaks, zip(*turns)):
    print(peak, statistics.median(seconds))
"""


def growth(folder: Path) -> Iterator[Figure]:
    """Peak memory and the time to restore near the end, for a file and one ten times as large."""
    formats = {
        "read_tfrecord": (write_tfrecord, []),
        "read_parquet": (write_parquet, []),
        "read_text": (write_text, []),
        "read_fixed_length": (write_fixed_length, [RECORD_BYTES]),
    }
    for reader, (write, arguments) in formats.items():
        tasks = [
            ([write(folder / str(rows), rows), *arguments], rows // BATCH - 2)
            for rows in (2 * ROWS, 20 * ROWS)
        ]
        command = [sys.executable, "-c", _MEASURE, json.dumps([reader, tasks])]
        small, large = np.loadtxt(subprocess.check_output(command, text=True).splitlines())
        for what, ratio in zip(("peak memory", "restore time"), large / small, strict=True):
            yield Figure(f"{reader}, a file ten times larger: {what}", float(ratio), "x", "1x")
