"""Packing, bucketing, and a training step on ragged rows."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrebatch as jr
from benchmarks import workloads
from benchmarks.harness import LIMIT, OURS, Contender, Figure, Result, race
from benchmarks.workloads import Records, placed


def packing() -> Iterator[Result | Figure]:
    import grain

    rows = workloads.tokens(longest=1024)
    ours = jr.from_arrays({"ids": rows}).shuffle().repeat().pack(1024)
    source = grain.MapDataset.source(Records(len(rows), lambda row: {"ids": rows[row]}))
    theirs = grain.experimental.FirstFitPackIterDataset(
        source.shuffle(0).repeat().to_iter_dataset(grain.ReadOptions(0, 0)),
        length_struct={"ids": 1024},
        num_packing_bins=128,
    )
    peer = placed({"Grain first-fit, 128 bins": lambda: theirs.batch(32)}, 32)
    yield race("Packed rows of 1024", {OURS: Contender(ours.batch(32).distribute, 32)} | peer, 10)
    for name, ids in [
        (OURS, (row["ids"].segment_ids for row in ours)),
        ("Grain", (row["ids_segment_ids"] for row in theirs)),
    ]:
        fill = 100 * np.mean([row > 0 for row in itertools.islice(ids, 128 * 100)])
        yield Figure(
            f"Packed rows of 1024: fill of {name}", fill, "%", "Grain's" if name == OURS else ""
        )


def bucketing() -> Iterator[Result]:
    import tensorflow as tf

    rows, boundaries = workloads.tokens(), [64, 128, 256, 512]
    ours = jr.from_arrays(rows).shuffle().repeat().bucket_by_length(len, boundaries, 128)
    ragged = tf.RaggedTensor.from_row_splits(rows.values, rows.offsets)
    theirs = (
        tf.data.Dataset.from_tensor_slices(ragged)
        .map(workloads.same)
        .cache()
        .shuffle(10_000)
        .repeat()
    )
    theirs = theirs.bucket_by_sequence_length(
        tf.size, [b + 1 for b in boundaries], [128] * 5, pad_to_bucket_boundary=True
    )
    sum(1 for _ in itertools.islice(theirs.as_numpy_iterator(), 1700))  # Fills the cache.
    peer = placed({"tf.data": theirs.prefetch(tf.data.AUTOTUNE).as_numpy_iterator}, 128)
    yield race("bucket_by_length", {OURS: Contender(ours.distribute, 128)} | peer, 2)


def embedding_step() -> Iterator[Result | Figure]:
    source = jr.from_arrays(workloads.tokens()).shuffle()
    table = jax.random.normal(jax.random.key(0), (32_000, 64))
    small = jr.from_arrays(
        (tokens := workloads.tokens()).with_values(tokens.values % 999 + 1)
    ).shuffle()

    def ragged_mean(table: jax.Array, rows: jr.DeviceRagged) -> jax.Array:
        return rows.with_values(table[rows.values]).mean()

    def padded_mean(table: jax.Array, ids: jax.Array) -> jax.Array:
        real = (ids > 0)[..., None]
        return jnp.where(real, table[ids], 0).sum(axis=1) / jnp.maximum(real.sum(axis=1), 1)

    def training(
        mean: Any, dataset: jr.Dataset, table: jax.Array, *, loads: bool = True
    ) -> Contender:
        @jax.jit
        def step(table: jax.Array, data: Any, mask: jax.Array) -> jax.Array:
            return table - jax.grad(lambda t: jr.masked_mean(mean(t, data) ** 2, mask))(table)

        loader = dataset.distribute()
        table = jax.device_put(
            table, jax.NamedSharding(loader.element_spec.mask.sharding.mesh, jax.P())
        )
        # By then the capacity has grown to what the loader's own steps have.
        batches = loader if loads else itertools.repeat(next(itertools.islice(loader, 1000, None)))
        return Contender(lambda: (step(table, *batch) for batch in batches), 256)

    # With many ids, the step is mostly the all-reduce of the table's gradient, which is the same.
    for name, rows, ids in [("1,000", small, 1000), ("32,000", source, 32_000)]:
        contenders = {
            OURS: training(ragged_mean, rows.repeat().batch(256), table[:ids]),
            f"{LIMIT}: the step alone": training(
                ragged_mean, rows.repeat().batch(256), table[:ids], loads=False
            ),
            "the same step on padded rows": training(
                padded_mean, rows.repeat().padded_batch(256, 512), table[:ids]
            ),
        }
        yield race(f"Embedding-mean training step, {name} ids", contenders, 2)
    capacities = [rows.capacity for rows, _ in source.batch(256).distribute()]
    yield Figure("Token rows: compilations in an epoch", len(set(capacities)), "", "at most 3")
    moved = 100 * np.mean(capacities) * jax.device_count() / (256 * 512)
    yield Figure("Token rows: bytes moved", moved, "% of rows padded to 512", "at most 50")


def run() -> Iterator[Result | Figure]:
    for part in (packing, bucketing, embedding_step):
        yield from part()
