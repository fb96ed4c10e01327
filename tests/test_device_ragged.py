import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import listed, mesh_of, real_rows, restored, until_error
from jax.sharding import PartitionSpec as P

import jaxrebatch as jr

axis_types = pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
LENGTHS = [3, 0, 5, 1, 0, 0, 0, 0, 2, 7, 4]
COLLECTIVE = re.compile("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")


def rows_of(trailing=()):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(n, *trailing)).astype(np.float32) - 1 for n in LENGTHS]


def place(rows, mesh, **arguments):
    dataset = jr.from_arrays(jr.Ragged.from_rows(rows)).batch(16)
    return next(iter(dataset.distribute(mesh, axis="data", **arguments)))


def everything(ragged):
    per_value = {
        "ids": ragged.row_ids(),
        "positions": ragged.positions(),
        "real": ragged.value_mask(),
    }
    return per_value | {
        "sum": ragged.sum(),
        "mean": ragged.mean(),
        "max": ragged.max(),
        "dense": ragged.to_dense(6, pad_value=9),
        "mask": ragged.mask(6),
        "offsets": ragged.offsets(),
        "doubled": ragged.with_values(ragged.values * 2).sum(),
    }


def expected_of(rows, shard_rows, capacity):
    zero = np.zeros(rows[0].shape[1:], np.float32)
    rows = rows + [rows[0][:0]] * (16 - len(rows))
    shards = np.reshape(list(map(len, rows)), (-1, shard_rows))

    def per_value(make, padding):
        lines = [[v for i, n in enumerate(shard) for v in make(i, n)] for shard in shards]
        return [line + [padding] * (capacity - len(line)) for line in lines]

    return {
        "ids": per_value(lambda i, n: [i] * n, shard_rows),
        "positions": per_value(lambda _, n: range(n), 0),
        "real": per_value(lambda _, n: [True] * n, False),
        "sum": [row.sum(0) for row in rows],
        "mean": [row.mean(0) if len(row) else zero for row in rows],
        "max": [row.max(0) if len(row) else zero for row in rows],
        "dense": [[*row[:6], *[zero + 9] * (6 - len(row))] for row in rows],
        "mask": [np.arange(6) < len(row) for row in rows],
        "offsets": (shards.cumsum(1) - shards).ravel(),
        "doubled": [row.sum(0) * 2 for row in rows],
    }


@axis_types
@pytest.mark.parametrize(("trailing", "microbatches"), [((), None), ((3,), None), ((2,), 2)])
@pytest.mark.parametrize("how", ["eager", "jit", "shard_map"])
def test_every_method_equals_numpy_without_a_collective(explicit, trailing, microbatches, how):
    rows, mesh = rows_of(trailing), mesh_of((4, 2), ("data", "model"), explicit)
    ragged, mask = place(rows, mesh, microbatches=microbatches)
    run, spec = everything, mask.sharding.spec
    if how == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec)
    if how != "eager":
        run = jax.jit(run).lower(ragged).compile()
        assert not COLLECTIVE.search(run.as_text())
    found = run(ragged)
    shard_rows = 16 // mesh.shape["data"] // (microbatches or 1)
    for name, expected in expected_of(rows, shard_rows, ragged.capacity).items():
        np.testing.assert_allclose(
            np.reshape(np.asarray(found[name]), np.shape(expected)), expected, 1e-5, 1e-6
        )
        assert found[name].sharding.is_equivalent_to(mask.sharding, found[name].ndim)
    assert ragged.to_host()[: len(rows)].to_list() == listed(rows)


@axis_types
@pytest.mark.parametrize("method", ["sum", "mean", "max", "to_dense"])
def test_padding_reaches_no_result_and_no_gradient(explicit, method):
    ragged, _ = place(rows_of((2,)), mesh_of((4,), explicit=explicit))
    real = ragged.value_mask()[..., None]

    def total(values):
        result = getattr(ragged.with_values(values), method)(*[8] * (method == "to_dense"))
        return (result**2).sum()

    with jax.set_mesh(ragged.values.sharding.mesh):
        step = jax.jit(jax.value_and_grad(total))
        (clean, gradient), poisoned = (
            step(ragged.values),
            step(jnp.where(real, ragged.values, jnp.nan)),
        )
    # A GPU adds a row's values in any order.
    np.testing.assert_allclose(clean, poisoned[0], 1e-5, equal_nan=False)
    np.testing.assert_allclose(gradient, poisoned[1], 1e-5, 1e-6, equal_nan=False)
    assert np.asarray(gradient).any() and not np.where(real, 0, gradient).any()


@axis_types
def test_a_gradient_through_the_values_is_finite_and_local(explicit):
    mesh = mesh_of((4,), explicit=explicit)
    rows = [np.abs(row) for row in rows_of()]
    ragged, _ = place(rows, mesh)

    def total(weight, ragged):
        return ragged.with_values(jnp.log(weight * ragged.values)).sum().sum()

    with jax.set_mesh(mesh):
        np.testing.assert_allclose(jax.grad(total)(2.0, ragged), sum(LENGTHS) / 2, rtol=1e-5)
        pull = jax.jit(lambda r, out: jax.vjp(lambda v: r.with_values(v).mean(), r.values)[1](out))
        assert not COLLECTIVE.search(pull.lower(ragged, ragged.sum()).compile().as_text())


@axis_types
def test_scanning_over_microbatches(explicit):
    batch = place(rows_of(), mesh_of((4,), explicit=explicit), microbatches=2)
    _, sums = jax.jit(lambda r: jax.lax.scan(lambda _, part: (None, part.sum()), None, r))(
        batch.data
    )
    np.testing.assert_allclose(batch.to_host(sums), [row.sum() for row in rows_of()], rtol=1e-5)


def test_narrow_dtypes_do_not_overflow_in_a_sum():
    for dtype, expected in ((np.int8, np.int32), (bool, np.int32), (jnp.bfloat16, jnp.bfloat16)):
        ragged, _ = place([np.ones(512, dtype)], mesh_of((2,)))
        assert (ragged.sum()[0], ragged.sum().dtype, ragged.mean()[0], ragged.max()[0]) == (
            512,
            expected,
            1,
            1,
        )


def test_devices_without_rows_hold_well_formed_empty_shards():
    rows = [[1], [], [2, 3], [], [], [], [4], [5, 6], [7, 8, 9], []]
    first, last = jr.from_arrays({"t": rows}).map(dict).batch(8).distribute(mesh_of((4,)))
    assert real_rows([first, last]) == [{"t": rows[:8]}, {"t": rows[8:]}]
    assert last.data["t"].values.shape == first.data["t"].values.shape
    assert last.data["t"].lengths.tolist() == [3] + [0] * 7
    assert last.data["t"].sum().tolist() == [24] + [0] * 7


@axis_types
def test_each_graph_is_whole_on_one_device(explicit):
    rng = np.random.default_rng(1)
    graphs = [
        {"nodes": rng.normal(size=(n, 2)), "edges": rng.integers(n, size=(e, 2)), "label": e}
        for n, e in rng.integers((1, 0), 7, size=(13, 2))
    ]

    def pool_messages(data):
        nodes, edges = data["nodes"], data["edges"]
        senders = edges.values[0, :, 0] + nodes.offsets().at[edges.row_ids()[0]].get(mode="clip")
        return edges.with_values(nodes.values[:, senders]).sum(), data["label"]

    mesh = mesh_of((4,), explicit=explicit)
    (batch,) = jr.from_elements(graphs).batch(16, ragged=["nodes", "edges"]).distribute(mesh)
    step = jax.shard_map(pool_messages, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    pooled, labels = batch.to_host(jax.jit(step)(batch.data))
    np.testing.assert_allclose(
        pooled, [g["nodes"][g["edges"][:, 0]].sum(0) for g in graphs], atol=1e-5
    )
    assert labels.tolist() == [graph["label"] for graph in graphs]


def lognormal_rows(count, sigma, longest, seed=0):
    lengths = np.random.default_rng(seed).lognormal(4.6, sigma, count).astype(int).clip(1, longest)
    return jr.from_arrays(jr.Ragged.from_lengths(np.ones(lengths.sum(), np.int8), lengths))


@pytest.mark.parametrize(
    ("size", "sigma", "longest"), [(256, 0.8, 512), (8, 1, 10**5), (64, 1, 10**5)]
)
def test_capacity_grows_in_a_few_steps_and_never_shrinks(size, sigma, longest):
    loader = lognormal_rows(20_000, sigma, longest).shuffle().batch(size).distribute()
    capacities = [rows.capacity for rows, _ in loader]
    assert len(set(capacities)) <= 3 and capacities == sorted(capacities)
    assert next(iter(loader)).data.capacity == capacities[-1]
    assert size < 256 or jax.device_count() * capacities[-1] <= size * longest / 2


def test_a_restored_run_has_the_same_capacities():
    dataset = jr.from_arrays([[1] * n for n in (1, 99, 2, 3)]).batch(1)
    batches = iter(dataset.distribute())
    grown = [next(batches).data.capacity for _ in range(2)][-1]
    assert {rows.capacity for rows, _ in restored(dataset.distribute(), batches.get_state())} == {
        grown
    }


@pytest.mark.eight_devices
def test_a_fixed_capacity_holds_or_says_what_is_needed():
    dataset = jr.from_arrays({"a": [[1] * n for n in range(40)], "b": [[1]] * 39 + [[]]}).batch(8)
    delivered, error = until_error(
        x["a"].values.shape for x, _ in dataset.distribute(capacity={"a": 20})
    )
    assert delivered == [(8, 20)] * 2
    assert 'leaf "a" needs a capacity of 23' in str(error)
    assert {x["a"].capacity for x, _ in dataset.distribute(capacity=39)} == {39}


def test_what_devices_cannot_take_says_why():
    rows = jr.from_arrays({"t": [[1], [2, 3]] * 4})
    with pytest.raises(ValueError, match=r'leaf "t" has more than one ragged level'):
        list(rows.batch(2).batch(2).distribute())
    with pytest.raises(ValueError, match=r'leaf "t" is ragged, so only its rows'):
        list(rows.batch(8).distribute(specs={"t": P()}))
    ragged, _ = next(iter(rows.batch(8).distribute()))
    with pytest.raises(ValueError, match=r"with_values"):
        ragged["t"].with_values(jnp.ones(12))
