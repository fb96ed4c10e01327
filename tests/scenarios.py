"""What the hosts of `test_many_hosts` run. Each scenario returns JSON."""

import hashlib
import itertools
import logging
import os
import signal
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
from helpers import as_on_a_gpu, as_stream, plain
from jax._src import distributed
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1

import jaxrebatch as jr
from jaxrebatch import checkpoint

count_rows = jax.jit(lambda mask: mask.sum())  # A collective, which hangs unless all take the step.


def steps(batches):
    """For each step, the number of real rows on all hosts, and this host's rows."""
    return [[int(count_rows(b.mask)), plain(b.to_host(b.data))] for b in batches]


def gathered(batches):
    """Each step's real rows, of all hosts."""
    found = []
    for batch in batches:
        data, mask = multihost_utils.process_allgather(tuple(batch), tiled=True)
        found.append(plain(jax.tree.map(lambda leaf, mask=mask: leaf[mask], data)))
    return found


def failure(batches):
    """How many steps were taken, and the error that ended them."""
    taken = []
    try:
        taken.extend(int(count_rows(batch.mask)) for batch in batches)
    except Exception as error:
        return [len(taken), type(error).__name__, str(error)]
    return [len(taken), None, ""]


def policy(loader):
    return loader.explain().splitlines()[-1].split('"')[1]


def files(folder, *sizes):
    """Text files that between them hold the numbers from 0 on."""
    folder = folder / f"{jax.process_index()}-{sizes}"
    folder.mkdir(exist_ok=True)
    numbers = itertools.count()
    for name, size in enumerate(sizes):
        (folder / f"{name}.txt").write_text("".join(f"{next(numbers):04}\n" for _ in range(size)))
    return sorted(folder.iterdir())


def readers(paths):
    return [jr.read_text(paths), jr.list_files(paths).flat_map(jr.read_text)]


def leading(host, folder):
    """Only one host reads ahead, so the other agrees on a step only after the one before."""
    datasets = [readers(files(folder, 150, 50))[0].map(int), jr.range(200)]
    with as_on_a_gpu():
        return [steps(ds.batch(4).distribute(prefetch=2 * host, timeout=30)) for ds in datasets]


def uneven_files(host, folder):
    datasets = [lines.map(int) for lines in readers(files(folder, 10, 3))]
    datasets += [datasets[1].filter(lambda n: n >= 10), datasets[1].filter(lambda n: n < 0)]
    return [steps(dataset.batch(4).distribute()) for dataset in datasets]


def few_files(host, folder):
    results = []
    for lines in (*readers(files(folder, 240)), *readers(files(folder, 80, 80, 80))):
        calls = []
        dataset = lines.map(lambda line, calls=calls: calls.append(1) or int(line))
        results.append([steps(dataset.batch(8).distribute()), len(calls)])
    return results


def repeated_files(host, folder):
    paths = files(folder, 10, 3)
    datasets = [lines.repeat() for lines in readers(paths)]
    datasets.append(jr.list_files(paths).repeat().flat_map(jr.read_text))
    return [steps(dataset.map(int).batch(26).take(20).distribute()) for dataset in datasets]


def own_rows(host, folder):
    calls = []
    dataset = jr.range(1003).shuffle().map(lambda x: calls.append(1) or x).batch(64)
    loader = dataset.map(np.negative, batched=True).distribute()
    short = steps(jr.range(15).batch(8).distribute())
    return {"policy": policy(loader), "steps": steps(loader), "calls": len(calls), "short": short}


def orderings():
    stages = [
        lambda ds: ds.skip(3),
        lambda ds: ds.take(21),
        lambda ds: ds.shuffle(buffer_size=8),
        lambda ds: jr.zip(ds, jr.range(0, 3000, 100)).map(sum),
    ]
    for order in list(itertools.permutations(stages))[::3]:
        for dataset in (jr.range(30), as_stream(jr.range(30))):
            for stage in order:
                dataset = stage(dataset)
            yield dataset.batch(5)


def any_order(host, folder):
    logging.getLogger("jaxrebatch").addHandler(
        handler := logging.FileHandler(folder / f"log-{host}")
    )
    loaders = [dataset.distribute() for dataset in orderings()]
    logging.getLogger("jaxrebatch").removeHandler(handler)
    return [[policy(loader), gathered(loader)] for loader in loaders]


def longest_rows(host, folder):
    rows = jr.from_arrays([[1] * n for n in (5, 5, 300, 2, 1, 1, 7)])
    results = []
    for source in (rows, as_stream(rows)):
        for dataset in (
            source.batch(4),
            source.padded_batch(4, pad_value=-1),
            source.bucket_by_length(len, [8, 512], 4),
        ):
            batches = list(loader := dataset.distribute())
            shapes = [jax.tree.leaves(batch.data)[0].shape for batch in batches]
            results.append([policy(loader), shapes, steps(batches)])
    return results


def mixing(host, folder):
    parts = [jr.from_arrays([n]).repeat() for n in (0, 1)]
    mixes = [jr.mix(parts), as_stream(jr.mix(parts)), jr.mix(map(as_stream, parts))]
    return [steps(mix.batch(16).take(4).distribute()) for mix in mixes]


def mismatches(host, folder):
    behind = iter(jr.range(32).batch(4).distribute())
    behind.skip(host)
    cases = {
        "seed": jr.range(9).shuffle(seed=host).batch(4).distribute(),
        "files": jr.read_text(files(folder, 4, 4 + host)).map(int).batch(4).distribute(),
        "position": behind,
        "dtype": jr.range(9).map(lambda x: {"x": x / 2 if host else x}).batch(4).distribute(),
        "shape": jr.range(9).map(lambda x: {"x": np.ones(1 + host)}).batch(4).distribute(),
        "structure": jr.range(9).map(lambda x: {f"key{host}": x}).batch(4).distribute(),
    }
    return {name: failure(batches) for name, batches in cases.items()}


def raising(host, folder):
    def check(x):
        assert x != 41, "record 41 is torn"
        return x

    drifting = jr.range(16).map(lambda x: np.ones(1 + x // 8)).batch(4).distribute()
    return [failure(as_stream(jr.range(99)).map(check).batch(4).distribute()), failure(drifting)]


def two_loaders(host, folder):
    training = iter(as_stream(jr.range(10**6)).batch(4).distribute(timeout=5))
    evaluation = as_stream(jr.range(7)).batch(4).distribute()
    results = []
    for pause in (0, 6, 0):
        results.append([steps(itertools.islice(training, 3)), steps(evaluation)])
        time.sleep(pause * host)  # Nobody waits for a batch meanwhile, so it is no silence.
        multihost_utils.sync_global_devices("paused")
    training.close()
    return results


def by_hand(host, folder):
    dataset = jr.range(11).auto_shard(jax.process_count(), host).take(5 * host).batch(2)
    whole, first = steps(dataset.distribute(policy="off")), iter(dataset.distribute(policy="off"))
    next(first)
    own = iter(dataset)
    own.skip(1)
    v1.save_checkpointables(folder / "off", {"data": first, "own": own})
    second, own = iter(dataset.distribute(policy="off")), iter(dataset)
    v1.load_checkpointables(folder / "off", {"data": second, "own": own})
    return {
        "whole": whole,
        "rest": steps(second),
        "own": list(map(plain, own)),
        "state": first.get_state(),
    }


def keys_left(host, folder):
    list(as_stream(jr.range(99)).batch(4).distribute())
    for _ in range(5):
        with iter(as_stream(jr.range(10**6)).batch(4).distribute()) as batches:
            next(batches)
    multihost_utils.sync_global_devices("closed")
    return distributed.global_state.client.key_value_dir_get("jaxrebatch/")


def replicas(host, folder):
    """A digest of each shard, by its index, and the rows that this host reports."""
    rows = jr.range(13).random_map(
        lambda n, rng: {"id": n, "x": rng.random(4), "r": [n] * (n % 3), "s": str(n)}
    )
    devices, results = np.array(jax.devices()), []
    meshes = [
        Mesh(devices.reshape(2, -1), ("data", "seq")),
        Mesh(devices.reshape(-1, 2), ("seq", "data")),
        Mesh(devices[[5, 0, 3, 6, 1, 4, 7, 2]].reshape(4, 2), ("data", "seq")),
        Mesh(devices[[0, 2, 1, 3, 4, 5]].reshape(3, 2), ("data", "seq")),  # Host 3 has no rows.
    ]
    for mesh, dataset, microbatches in itertools.product(
        meshes, (rows, as_stream(rows)), (None, 2)
    ):
        loader = dataset.batch(6, ragged=["r"]).distribute(
            mesh, axis="data", specs={"x": P("data", "seq")}, microbatches=microbatches
        )
        shards, reported = {}, []
        for step, batch in enumerate(loader):
            for number, leaf in enumerate(jax.tree.leaves(batch)):
                for shard in leaf.addressable_shards:
                    key = f"{step} {number} {leaf.shape} {shard.index}"
                    shards.setdefault(key, []).append(
                        hashlib.sha1(np.asarray(shard.data)).hexdigest()
                    )
            if batch.mask.addressable_shards:
                count_rows(batch.mask).block_until_ready()
            ids, ragged = plain(batch.to_host((batch.data["id"], batch.data["r"])))
            reported += zip(ids, batch.host["s"], ragged, strict=True)
        results.append({"shards": shards, "reported": reported, "steps": step + 1})
    return results


def elastic():
    documents = [jr.range(n, n + 150).map(lambda n: np.full(n % 7 + 1, n)) for n in (1, 1001)]
    mixed = jr.mix(documents, [2, 1]).shuffle(seed=1).filter(lambda row: row[0] % 5)
    return {
        "lanes": mixed.pack(8, window=6).map(lambda row: row.values).batch(12).distribute(),
        "rows": jr.range(100).shuffle().batch(12).distribute(),
    }


def save_elastic(host, folder):
    expected = {name: gathered(loader) for name, loader in elastic().items()}
    iterators = {name: iter(loader) for name, loader in elastic().items()}
    for iterator in iterators.values():
        gathered(itertools.islice(iterator, 3))
    if host == 2:  # A slow host must not be left out of a committed checkpoint.
        write = checkpoint._write
        checkpoint._write = lambda *arguments: time.sleep(1) or write(*arguments)
    v1.save_checkpointables(folder / "v1", iterators)
    written = len(list((folder / "v1/lanes").glob("iterator-*")))
    with ocp.CheckpointManager(folder / "v0") as manager:
        arguments = {name: checkpoint.IteratorSave(it) for name, it in iterators.items()}
        manager.save(3, args=ocp.args.Composite(**arguments))
    return {"expected": expected, "written": written, "state": iterators["lanes"].get_state()}


def restore_elastic(host, folder):
    first, second = ({name: iter(loader) for name, loader in elastic().items()} for _ in range(2))
    v1.load_checkpointables(folder / "v1", first)
    with ocp.CheckpointManager(folder / "v0") as manager:
        arguments = {name: checkpoint.IteratorRestore(it) for name, it in second.items()}
        manager.restore(3, args=ocp.args.Composite(**arguments))
    return [{name: gathered(it) for name, it in iterators.items()} for iterators in (first, second)]


def endless():
    return jr.from_generator(itertools.count).batch(6).distribute(timeout=5)


def one_host_dies(host, folder):
    batches = iter(endless())
    steps(itertools.islice(batches, 4))
    v1.save_checkpointables(folder / "before", {"data": batches})
    multihost_utils.sync_global_devices("saved")
    if host == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        for _ in batches:
            pass
    except jr.HostError as error:
        return str(error)


def after_the_death(host, folder):
    v1.load_checkpointables(folder / "before", {"data": (batches := iter(endless()))})
    return gathered(itertools.islice(batches, 2))
