import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import ROOT, listed, real_rows
from orbax.checkpoint import v1

import jaxrebatch as jr
from jaxrebatch.checkpoint import IteratorRestore, IteratorSave

dataset = jr.range(100).shuffle().batch(8)


def save_v1(folder, iterator):
    with v1.training.Checkpointer(folder) as checkpointer:
        items = {"params": {"w": np.ones(2)}, "data": iterator}
        checkpointer.save_checkpointables_async(0, items)
        iterator.skip(2)  # The state is that of the call, not of the write.


def load_v1(folder, iterator):
    with v1.training.Checkpointer(folder) as checkpointer:
        assert checkpointer.load_checkpointables(0, {"data": iterator})["data"] is iterator


def save_v0(folder, iterator):
    with ocp.CheckpointManager(folder) as manager:
        manager.save(0, args=ocp.args.Composite(data=IteratorSave(iterator)))
        iterator.skip(2)


def load_v0(folder, iterator):
    with ocp.CheckpointManager(folder) as manager:
        manager.restore(0, args=ocp.args.Composite(data=IteratorRestore(iterator)))


@pytest.mark.parametrize("save", [save_v0, save_v1])
@pytest.mark.parametrize("load", [load_v0, load_v1])
def test_either_api_restores_what_either_saved(save, load, tmp_path):
    saved, fresh = iter(dataset.distribute()), iter(dataset.distribute())
    next(saved)
    save(tmp_path, saved)
    load(tmp_path, fresh)
    assert real_rows(fresh) == listed(dataset)[1:]


@pytest.mark.parametrize(("save", "load"), [(save_v0, load_v0), (save_v1, load_v1)])
def test_errors_come_through_orbax_as_they_are(save, load, tmp_path):
    save(tmp_path, iter(dataset))
    with pytest.raises(ValueError, match=r"another pipeline"):
        load(tmp_path, iter(jr.range(100).batch(8)))
    (file,) = tmp_path.glob("0/data/iterator-*.json")
    file.write_text(file.read_text()[:40])
    with pytest.raises(ValueError, match=r"iterator-0\.json is damaged"):
        load(tmp_path, iter(dataset))


def released_pipelines():
    """Between them, these hold every form of state."""
    tokens = jr.range(60).shuffle(seed=1).map(lambda n: np.arange(n, n + n % 5 + 1))
    nested = (
        jr.range(9).interleave(lambda n: jr.range(n, 2 * n), 3, 2).scan(0, lambda c, x: (c + x, c))
    )
    grouped = (
        nested.group_by_window(lambda x: x % 2, lambda _, w: w, 3).window(2).flat_map(lambda w: w)
    )
    mixed = jr.mix([tokens.filter(len), tokens.repeat(2)], [1, 2], seed=2, stop="all")
    generated = (
        jr.from_generator(lambda: range(99)).shard(2, 1).repeat(2).batch(8).rebatch(num_replicas=3)
    )
    return {
        "indexed": jr.range(1000).shuffle(seed=7).repeat(2).batch(6).distribute(),
        "lanes": mixed.shuffle(buffer_size=8).pack(6, window=5).batch(6).distribute(lanes=3),
        "nested": jr.zip(grouped, jr.concatenate([generated.take(2), generated])),
        "sequences": jr.zip(
            tokens.bucket_by_length(len, [2, 5], 3), tokens.pack(4, strategy="concat")
        ),
    }


def next_three(iterator):
    batches = [next(iterator) for _ in range(3)]
    return repr(real_rows(batches) if isinstance(batches[0], jr.Batch) else listed(batches))


def test_a_checkpoint_of_format_1_restores(tmp_path):
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "fixture")
    iterators = {name: iter(pipeline) for name, pipeline in released_pipelines().items()}
    v1.load_checkpointables(fixture / "checkpoint", iterators)
    found = [f"{name} {it.step} {next_three(it)}" for name, it in iterators.items()]
    assert found == (fixture / "expected.txt").read_text().splitlines()
