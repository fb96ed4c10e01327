import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    eventually,
    listed,
    mesh_of,
    notes,
    real_rows,
    restored,
    state_after,
    until_error,
)
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrebatch as jr

axis_types = pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])


@axis_types
def test_uneven_data_is_counted_exactly_with_one_trace(explicit):
    values = np.random.default_rng(0).normal(size=1003).astype(np.float32)
    traces = []

    @jax.jit
    def step(x, mask):
        traces.append(x.shape)
        return jr.masked_mean(x, mask), mask.sum()

    loader = jr.from_arrays(values).batch(64).distribute(mesh_of((8,), explicit=explicit))
    means, counts = np.array([step(*batch) for batch in loader]).T
    assert (counts.sum(), len(loader), traces) == (1003, 16, [(64,)])
    np.testing.assert_allclose(means[-1], values[960:].mean(), rtol=1e-5)
    np.testing.assert_allclose(means @ counts / 1003, values.mean(), rtol=1e-4)


def test_fewer_rows_than_devices_and_none():
    ((data, mask),) = jr.range(5, 7).batch(8).distribute()
    assert mask.tolist() == [True] * 2 + [False] * 6
    assert set(data.tolist()) == {5, 6}
    assert list(jr.range(0).batch(8).distribute()) == []


def test_padding_gives_no_nan_gradient():
    ((x, mask),) = jr.from_arrays(np.float32([1, 2, 3])).batch(8).distribute()
    assert np.isfinite(jax.grad(lambda w: jr.masked_mean(jnp.log(w * x), mask))(2.0))


def test_no_step_is_all_padding():
    loader = jr.range(5).batch(4).rebatch(num_replicas=3).distribute()
    assert real_rows(loader) == [[0, 1], [2, 3], [4]]
    with pytest.raises(TypeError):
        len(loader)
    jr.testing.assert_resumable(loader)


@axis_types
@pytest.mark.parametrize("axis", ["data", "model", ("model", "data")])
def test_rows_land_where_the_sharding_says(explicit, axis):
    mesh = mesh_of((4, 2), ("data", "model"), explicit)
    data, mask = next(iter(jr.range(16).batch(16).distribute(mesh, axis=axis)))
    assert data.sharding == mask.sharding == NamedSharding(mesh, P(axis))
    for shard in data.addressable_shards:
        assert shard.data.tolist() == list(range(16))[shard.index[0]]


@pytest.mark.eight_devices
def test_the_mesh_may_be_a_sharding_or_the_current_one():
    mesh = mesh_of((2, 4), ("a", "b"))
    table = jr.from_arrays((np.ones((8, 4)), np.ones(8))).batch(8)
    (wide, narrow), _ = next(iter(table.distribute(NamedSharding(mesh, P("a", "b")))))
    assert (wide.sharding.spec, narrow.sharding.spec) == (P("a", "b"), P("a"))
    with jax.set_mesh(mesh_of((1, 4), ("a", "b"), explicit=True)) as _:
        (wide, _), _ = next(iter(table.distribute()))
        assert wide.sharding == NamedSharding(jax.sharding.get_mesh(), P("b"))


@axis_types
@pytest.mark.eight_devices
def test_specs(explicit):
    def extend(x):
        return {
            "tokens": np.tile(x[:, None], 6),
            "all": x,
            "scale": 0.5,
            "table": np.ones(3),
            "id": x + 2**40,
        }

    specs = {"tokens": P("data", "seq"), "all": P(), "scale": P(), "table": P(), "id": jr.HOST}
    mesh = mesh_of((4, 2), ("data", "seq"), explicit)
    batches = list(jr.range(11).batch(8).map(extend).distribute(mesh, axis="data", specs=specs))
    for batch in batches:
        assert batch.data["tokens"].addressable_shards[0].data.shape == (2, 3)
        assert batch.data["all"].is_fully_replicated and batch.data["all"].shape == (8,)
        assert (float(batch.data["scale"]), batch.data["table"].shape, batch.data["id"]) == (
            0.5,
            (3,),
            None,
        )
    assert batches[1].host["id"].tolist() == [2**40 + n for n in (8, 9, 10)]


@pytest.mark.eight_devices
def test_a_spec_that_does_not_divide_names_the_leaf():
    dataset = jr.from_arrays({"x": np.ones((4, 3))}).batch(4)
    with pytest.raises(ValueError, match=r'leaf "x" has shape \(4, 3\).*Pad the leaf'):
        list(dataset.distribute(mesh_of((4, 2), ("a", "b")), axis="a", specs={"x": P("a", "b")}))


@axis_types
@pytest.mark.eight_devices
def test_microbatches(explicit):
    loader = jr.range(30).batch(20).distribute(mesh_of((4,), explicit=explicit), microbatches=3)
    batches = list(loader)
    for data, mask in batches:
        assert data.shape == mask.shape == (3, 8)
        assert data.sharding.spec == mask.sharding.spec == P(None, "data")
    assert real_rows(batches) == [list(range(20)), list(range(20, 30))]
    assert batches[1].to_host(np.asarray(batches[1].data).ravel()).tolist() == list(range(20, 30))
    assert float(jr.masked_mean(batches[1].data[2], batches[1].mask[2])) == 0


def test_results_come_back_beside_their_host_leaves():
    names = [f"row {n}" for n in range(21)]
    dataset = jr.from_arrays({"meta": {"name": names}, "x": np.arange(21)}).shuffle().batch(8)
    found = {}
    for batch in dataset.distribute():
        assert batch.data["meta"] == {"name": None}
        doubled = jax.jit(lambda data, mask: (data["x"] * 2, ~mask), donate_argnums=(0, 1))(*batch)
        assert batch.mask.is_deleted()
        found.update(zip(batch.host["meta/name"], batch.to_host(doubled)[0], strict=True))
    assert found == {name: 2 * n for n, name in enumerate(names)}
    with pytest.raises(ValueError, match=r"to_host:.*one result for each row"):
        batch.to_host(jnp.ones(()))


def test_masked_mean_of_rows_and_of_positions():
    values = np.arange(12.0).reshape(3, 4)
    for mask in (np.array([True, False, True]), values % 3 == 1):
        np.testing.assert_allclose(jr.masked_mean(values, mask), values[mask].mean(), rtol=1e-6)
    assert float(jr.masked_mean(jnp.ones(5000, jnp.bfloat16), np.ones(5000, bool))) == 1
    with pytest.raises(ValueError, match=r"one loss for each row"):
        jr.masked_mean(1.0, np.ones(3, bool))


@pytest.mark.parametrize("dtype", [np.int64, np.int32])
def test_a_refilled_buffer_never_changes_a_delivered_batch(dtype):
    def generate():
        buffer = np.zeros(4096, dtype)
        for number in range(5):
            buffer[:] = number
            yield buffer

    batches = list(jr.from_generator(generate).distribute(batch_size=4096))
    assert [set(data.tolist()) for data, _ in batches] == [{n} for n in range(5)]


@pytest.mark.parametrize("value", [2**32, -(2**31) - 1, 1e39])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: jr.Ragged.from_lengths(x, [1] * len(x))])
def test_a_value_that_would_not_survive_narrowing_raises_in_order(value, wrap):
    dataset = jr.from_arrays({"id": wrap(np.array([1] * 800 + [value]))}).batch(8)
    delivered, error = until_error(iter(dataset.distribute()))
    assert len(delivered) == 100
    assert 'distribute: leaf "id" holds' in str(error) and "jr.HOST" in str(error)
    assert "batch 100" in notes(error)
    with jax.enable_x64(True):
        assert np.ravel(real_rows(dataset.distribute())[-1]["id"]).tolist() == [value]


def test_dtypes():
    columns = {
        "b": np.ones(8, jnp.bfloat16),
        "e": np.arange(8, dtype=">i4"),
        "f": np.full(8, np.inf),
    }
    data, _ = next(iter(jr.from_arrays(columns).batch(8).distribute()))
    assert [leaf.dtype for leaf in data.values()] == [jnp.bfloat16, np.int32, np.float32]
    assert data["e"].tolist() == list(range(8))
    with pytest.raises(TypeError, match=r'leaf "t" has dtype datetime64.*jr.HOST'):
        list(jr.from_arrays({"t": np.zeros(8, "datetime64[s]")}).batch(8).distribute())


@pytest.mark.parametrize(
    ("fn", "message"),
    [(lambda x: (x, x[1:]), "disagree on their rows"), (lambda x: np.tile(x, 2), "batch_size=")],
)
def test_batches_that_do_not_fit_raise(fn, message):
    with pytest.raises(ValueError, match=f"distribute:.*{message}"):
        list(jr.range(8).batch(8).map(fn).distribute())


@pytest.mark.parametrize("prefetch", [0, 2])
def test_each_pass_is_the_next_repetition(prefetch):
    dataset = jr.range(20).shuffle().batch(8)
    loader, expected = dataset.distribute(prefetch=prefetch), listed(dataset.repeat(3))
    assert real_rows(loader.epoch(2)) == expected[6:]
    for epoch in range(3):
        batches = iter(loader)
        assert (batches.epoch, batches.step) == (epoch, 3 * epoch)
        assert real_rows(batches) == expected[3 * epoch : 3 * epoch + 3]


def test_a_restored_loader_goes_on_from_its_pass_on_other_devices():
    dataset = jr.range(20).shuffle().filter(lambda x: x != 3).batch(8)
    first, second = dataset.distribute(), dataset.distribute(mesh_of((3,)), microbatches=2)
    list(first)
    batches = restored(second, state_after(first, 1))
    assert (batches.epoch, batches.step) == (1, 4)
    assert real_rows(batches) + real_rows(second) == listed(dataset.repeat(3))[4:]
    assert iter(second).step == 9


@pytest.mark.parametrize("microbatches", [None, 2])
@pytest.mark.eight_devices
def test_the_element_spec_compiles_ahead(microbatches):
    dataset = jr.from_arrays(
        {"x": np.ones((20, 3)), "r": [[1] * n for n in range(20)], "s": ["a"] * 20}
    )
    loader = dataset.batch(16).distribute(microbatches=microbatches, capacity=40)
    step = jax.jit(lambda data, mask: jr.masked_mean(data["r"].sum(), mask))
    compiled = step.lower(*loader.element_spec).compile()
    assert [float(compiled(*batch)) for batch in loader] == [7.5, 17.5]


def test_steps_are_placed_ahead_but_only_a_few():
    made = []
    dataset = jr.from_generator(lambda: (made.append(n) or n for n in range(999))).batch(8)
    with iter(dataset.distribute(prefetch=3)) as batches:
        next(batches)
        eventually(lambda: len(made) == 40)  # Three steps are placed, and one more is staged.
    assert len(made) == 40
