"""JAX's guards and debugging switches are for the user's code, and break nothing of ours."""

import contextlib
import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import listed, plain, real_rows, run_python

import jaxrebatch as jr
from jaxrebatch.devices import groups
from jaxrebatch.devices.parcels import Parcels
from jaxrebatch.runtime.pacing import Hurry

SETTINGS = {
    "jax_transfer_guard": "disallow",
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
    "jax_disable_jit": True,
    "jax_debug_nans": True,
}
TABLE = {"x": np.arange(99), "rows": [[n] * (n % 3) for n in range(99)]}


@pytest.fixture(params=SETTINGS)
def setting(request):
    """A context in which the setting holds for all threads."""

    @contextlib.contextmanager
    def applied():
        before = jax.config.values[request.param]
        jax.config.update(request.param, SETTINGS[request.param])
        try:
            yield
        finally:
            jax.config.update(request.param, before)

    return applied


def test_a_loader_alone_and_in_parcels(setting, monkeypatch):
    monkeypatch.setattr(groups, "_COMPILE_AFTER_SECONDS", 1e-9)
    monkeypatch.setattr(Hurry, "__bool__", lambda _: True)
    monkeypatch.setattr(groups, "MOST_STEPS", 4)  # Quick to compile.
    groups._group.cache_clear()
    used, place = [], Parcels.place
    monkeypatch.setattr(Parcels, "place", lambda *a: used.append(True) or place(*a))
    key, found = jax.random.key(3), []
    with setting():
        dataset = jr.from_arrays(TABLE).shuffle(seed=key).repeat().batch(8)
        for batch in itertools.takewhile(lambda _: len(used) < 3, dataset.distribute()):
            found += real_rows([batch])
    assert found == listed(dataset.take(len(found)))


def test_single_devices(setting):
    dataset = jr.from_arrays(TABLE).batch(9)
    dense = dataset.map(lambda batch: batch["x"], batched=True)
    with setting():
        alone = list(dataset.prefetch_to_device(jax.devices()[-1]))
        dealt = list(itertools.chain(*jr.MultiDeviceIterator(dense, jax.devices())))
    assert listed(alone) == listed(dataset)
    assert listed(dealt[: len(dense)]) == listed(dense)


@pytest.mark.parametrize("width", [2, 1 << 14], ids=["small", "recycled"])
def test_vectorize(setting, width):
    source = jr.from_arrays(np.ones((64, width), np.float32))
    dataset = source.random_map(lambda x, key: (x, x * 2, jax.random.bits(key)), vectorize=True)
    with setting():
        found = dataset.batch(64)[0]
    jax.tree.map(np.testing.assert_array_equal, found, dataset.batch(64)[0])
    assert (found[0] == 1).all() and (found[1] == 2).all()


@pytest.mark.parametrize("setting", [*SETTINGS][:3], indirect=True)
@pytest.mark.parametrize("dtype", [np.int8, jnp.bfloat16])
def test_ragged_methods_and_the_mean(setting, dtype):
    def everything(rows, mask):
        means = jr.masked_mean(rows.max(), mask), jr.masked_mean(rows.max() > 1, mask)
        reduced = rows.sum(), rows.mean(), rows.max(), means
        return reduced, rows.to_dense(3, 1), rows.mask(3), rows.positions(), rows.offsets()

    values = np.arange(12).reshape(6, 2).astype(dtype)
    batch = next(
        iter(jr.from_arrays(jr.Ragged.from_lengths(values, [1, 0, 5])).batch(3).distribute())
    )
    with setting():
        found, on_host = jax.jit(everything)(*batch), batch.data.to_host()
    assert plain(found) == plain(jax.jit(everything)(*batch))
    assert on_host.values.tolist() == values.tolist()


def test_vectorize_without_a_cpu_backend_names_the_remedy():
    script = """
        from jax.extend import backend

        cpu = backend.get_backend()  # Under another name, it stands in for an accelerator.
        backend.register_backend_factory("other", lambda: cpu)
        backend.clear_backends()
        jax.config.update("jax_platforms", "other")
        try:
            list(jr.range(3).map(jax.numpy.negative, vectorize=True))
        except RuntimeError as error:
            print(error)
    """
    output = run_python(script)
    assert "map(fn=negative): vectorize=True" in output and "JAX_PLATFORMS=cuda,cpu" in output


def test_no_device_array_is_left_to_the_cycle_collector():
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        dataset = jr.from_arrays(TABLE).shuffle().batch(8)
        for source in (dataset.distribute(), dataset.prefetch_to_device(jax.devices()[0])):
            for _ in range(4):
                assert len(list(source)) == 13
            next(iter(source))
        del source
        gc.collect()
        assert not [x for x in gc.garbage if isinstance(x, jax.Array)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
