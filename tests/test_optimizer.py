import numpy as np
import pytest
from helpers import as_stream, listed, restored, state_after

import jaxrebatch as jr
from jaxrebatch.testing import assert_next

OFF = jr.Options(apply_default_optimizations=False)
numbers = jr.range(24)


def fired(dataset):
    assert listed(dataset) == listed(dataset.with_options(OFF))
    return dataset.explain().partition("Rules that fired:")[2].split()


def double(x):
    return x * 2


LEGAL = [
    ("noop_elimination", numbers.skip(0).take(99).shard(1, 0).repeat(1).prefetch(0), ["range"]),
    ("noop_elimination", as_stream(numbers).skip(0), ["range", "filter"]),
    ("map_and_batch_fusion", numbers.map(double).batch(5), ["map", "batch"]),
    (
        "map_and_batch_fusion",
        jr.from_source(range(9), workers=2).batch(5),
        ["from_source", "batch"],
    ),
    (
        "map_and_batch_fusion",
        jr.from_source(range(9)).shuffle().repeat(2).batch(5),
        ["from_source", "shuffle", "repeat", "batch"],
    ),
    ("map_and_batch_fusion", jr.from_generator(lambda: range(9)).batch(5), ["batch"]),
    ("map_and_batch_fusion", numbers.scan(0, lambda a, x: (a + x, a)).batch(5), ["scan", "batch"]),
    ("rebatch_fusion", numbers.batch(8).rebatch(num_replicas=4), ["range", "batch"]),
    ("rebatch_fusion", numbers.batch(10, True).rebatch(num_replicas=2), ["range", "batch"]),
    ("rebatch_fusion", numbers.batch(7).rebatch([3, 0, 2]), ["range", "batch"]),
    ("rebatch_fusion", numbers.batch(8).repeat(2).rebatch(4), ["batch", "repeat"]),
    (
        "rebatch_fusion",
        numbers.batch(7).map(double, batched=True).prefetch(1).rebatch(2),
        ["batch", "map", "prefetch"],
    ),
    (
        "rebatch_fusion",
        jr.zip(numbers.batch(4), jr.range(16).batch(4)).rebatch(3),
        ["batch", "zip"],
    ),
    (
        "rebatch_fusion",
        jr.concatenate([numbers.batch(4)] * 2).rebatch(num_replicas=2),
        ["batch", "concatenate"],
    ),
]


@pytest.mark.parametrize(("rule", "dataset", "running"), LEGAL)
def test_a_rule_fires_where_it_is_legal_and_can_be_switched(rule, dataset, running):
    assert fired(dataset) == [rule]
    assert_next(dataset, running)
    assert fired(dataset.with_options(OFF)) == ["none"]
    assert fired(dataset.with_options(jr.Options(**{rule: False}))) == ["none"]
    assert (
        rule in dataset.with_options(OFF).with_options(jr.Options(**{rule: True})).explain().split()
    )
    assert (
        listed(restored(dataset.with_options(OFF), state_after(dataset, 1))) == listed(dataset)[1:]
    )


@pytest.mark.parametrize(
    "dataset",
    [
        *(
            between(numbers.batch(8)).rebatch(**call)
            for call in ({"num_replicas": 2}, {"batch_size": 4})
            for between in (
                lambda ds: ds.skip(1),
                lambda ds: ds.take(2),
                lambda ds: ds.shuffle(),
                lambda ds: ds.filter(lambda x: x[0] != 8),
                lambda ds: ds.map(lambda x: x - x.min()),
            )
        ),
        jr.range(25).batch(8).rebatch(num_replicas=2),
        numbers.batch(8).rebatch(num_replicas=3),
        numbers.batch(8, collate=lambda rows: np.cumsum(rows)).rebatch(num_replicas=2),
        numbers.map(int).filter(lambda x: type(x) is int).batch(4),
        jr.concatenate([numbers.batch(4)] * 2).rebatch(5),
        numbers.map(double).batch(4, collate=repr),
        numbers.shuffle().repeat(1).repeat(2),
    ],
)
def test_no_rule_fires_where_it_would_change_the_output(dataset):
    assert fired(dataset) == ["none"]


@pytest.mark.parametrize(
    "dataset",
    [
        jr.from_elements([[1] * n for n in range(8)]).padded_batch(4).rebatch(num_replicas=2),
        jr.from_arrays([[1], []]).map(np.sort).padded_batch(4),
    ],
)
def test_padded_elements_are_only_written_into_their_batch(dataset):
    assert fired(dataset) == ["map_and_batch_fusion"]


def test_varying_padding_is_fused_with_its_gather_but_not_with_a_rebatch():
    dataset = jr.from_arrays([[1] * n for n in range(8)]).padded_batch(4).rebatch(num_replicas=2)
    assert fired(dataset) == ["gather_fusion"]


def test_assert_next_fails_with_the_plan_that_runs():
    with pytest.raises(AssertionError, match=r"\['range', 'batch'\]"):
        assert_next(numbers.batch(8).rebatch(4), ["batch", "rebatch"])


def test_map_vectorization_is_off_by_default_and_keeps_the_loop_where_tracing_fails():
    calls = []
    on = jr.Options(apply_default_optimizations=False, map_vectorization=True)
    counted = jr.range(500).map(lambda x: calls.append(x) or x + 1)
    assert "map_vectorization" not in counted.explain()
    assert listed(counted.with_options(on)) == list(range(1, 501))
    assert len(calls) < 10
    assert listed(numbers.map(lambda x: str(int(x))).with_options(on)) == list(map(str, range(24)))


@pytest.mark.parametrize(
    "nest", [jr.Dataset.flat_map, lambda ds, fn: ds.interleave(fn, 2, workers=2)]
)
def test_options_reach_inner_datasets(nest):
    def inner_stages(options):
        dataset = nest(jr.range(2), lambda _: numbers.batch(8).rebatch(num_replicas=2))
        iterator = iter(dataset.with_options(options))
        assert len(list(iterator)) == 12
        return [row.stage for row in iterator.stats().stages if row.stage.startswith("inner")]

    assert inner_stages(jr.Options()) == ["inner range()", "inner batch()"]
    assert inner_stages(OFF) == ["inner range()", "inner batch()", "inner rebatch()"]


def test_later_options_win_field_by_field():
    first = numbers.with_options(jr.Options(apply_default_optimizations=False, threads=1))
    merged = jr.zip(first.cache(), numbers).with_options(jr.Options(threads=3, autotune=False))
    assert merged.plan.options == jr.Options(
        apply_default_optimizations=False, threads=3, autotune=False
    )
    assert first.with_options(
        jr.Options(apply_default_optimizations=True)
    ).plan.options.apply_default_optimizations


def test_a_state_restores_under_other_rules_where_one_would_index_an_inner_stream():
    # Without the take, which takes all, the plan would show the rows of each batch.
    rows = jr.range(9).batch(2).take(7).unbatch()
    optimized = rows.filter(lambda x: x != 4)
    written = optimized.with_options(jr.Options(apply_default_optimizations=False))
    for saver, loader in ((optimized, written), (written, optimized)):
        assert listed(restored(loader, state_after(saver, 3))) == [3, 5, 6, 7, 8]
