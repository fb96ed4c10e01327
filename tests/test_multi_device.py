import jax
import numpy as np
import pytest
from helpers import as_stream, eventually, listed, plain, restored, state_after, through_json
from orbax.checkpoint import v1

import jaxrebatch as jr

devices = [*jax.devices(), *jax.devices("cpu")][:3]  # CPUs make up for too few accelerators.
both = pytest.mark.parametrize("form", [lambda ds: ds, as_stream], ids=["indexed", "stream"])


@both
def test_elements_go_to_the_devices_in_turn(form):
    iterator = jr.MultiDeviceIterator(form(jr.range(7)), devices)
    tuples = list(iterator)
    assert listed(tuples) == [(0, 1, 2), (3, 4, 5), (6, None, None)]
    assert [x.device for x in tuples[1]] == devices
    iterator.reset()
    iterator.skip(1)
    assert (plain(next(iterator)), iterator.step) == ((3, 4, 5), 6)


def test_empty_ragged_and_text_pieces():
    dataset = jr.from_arrays({"r": [[1, 2], []], "s": ["a", "b"]}).batch(2).rebatch(num_replicas=3)
    (pieces,) = jr.MultiDeviceIterator(dataset, devices)
    assert listed(pieces) == listed(dataset)
    assert [piece["r"].sum().tolist() for piece in pieces] == [[3], [0], []]
    assert [piece["r"].to_dense(2).shape for piece in pieces] == [(1, 2), (1, 2), (0, 2)]


@both
def test_get_next_raises_rather_than_overrun_a_buffer(form):
    iterator = jr.MultiDeviceIterator(form(jr.range(12)), devices[:2], 1, 1)
    assert [int(iterator.get_next(devices[1])) for _ in range(2)] == [1, 3]
    with pytest.raises(RuntimeError, match=r"buffers are full.*max_buffer_size"):
        iterator.get_next(devices[1])
    assert listed(iterator) == [(0, 5), (2, 7), (4, 9), (6, 11), (8, None), (10, None)]
    with pytest.raises(StopIteration):
        iterator.get_next(devices[0])


@both
@pytest.mark.parametrize("count", [2, 3])
def test_state_holds_what_each_device_was_given(form, count, tmp_path):
    first = jr.MultiDeviceIterator(form(jr.range(9)), devices, max_buffer_size=3)
    seen = [int(first.get_next(devices[n])) for n in (2, 0, 2)]
    v1.save_checkpointables(tmp_path / "saved", {"data": first})
    second = jr.MultiDeviceIterator(form(jr.range(9)), devices[:count])
    v1.load_checkpointables(tmp_path / "saved", {"data": second})
    assert (second.get_state(), second.step) == (through_json(first.get_state()), 3)
    with pytest.raises(ValueError, match=r"MultiDeviceIterator"):
        restored(form(jr.range(9)), first.get_state())
    assert sorted(seen + [int(x) for step in second for x in step if x is not None]) == list(
        range(9)
    )


def test_prefetch_to_device_is_bounded_and_resumes():
    host = jr.from_arrays(np.arange(7000.0).reshape(1000, 7)).shuffle()
    dataset = host.prefetch_to_device(devices[2], buffer_size=3)

    def on_device():
        return sum(array.shape == (7,) for array in jax.live_arrays(devices[2].platform))

    with iter(dataset) as iterator:
        for _ in range(50):
            assert next(iterator).device == devices[2]
            assert on_device() <= 4
        eventually(lambda: on_device() >= 3)
    assert plain(next(restored(dataset, state_after(host, 5)))) == plain(host[5])
    with pytest.raises(OverflowError, match=r"prefetch_to_device:.*does not fit"):
        list(jr.from_elements([2**40]).prefetch_to_device(devices[0]))
