"""Transfers that are still under way when a loader moves on, as they are on an accelerator."""

import queue
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import as_on_a_gpu, as_stream, listed, real_rows, restored, state_after

import jaxrebatch as jr
from jaxrebatch.devices.overlap import held_back


@pytest.fixture(autouse=True)
def gpu():
    with as_on_a_gpu():
        yield


@pytest.mark.parametrize("pause", [0, 0.002], ids=["hurried", "calm"])
@pytest.mark.parametrize("width", [16, 1 << 12, 1 << 17])
@pytest.mark.parametrize(
    "place",
    [lambda ds: ds.distribute(), lambda ds: ds.prefetch_to_device(jax.devices()[0])],
    ids=["distribute", "prefetch_to_device"],
)
def test_a_loop_that_never_waits_gets_no_reused_memory(place, width, pause):
    rows = np.arange(64, dtype=np.int32)[:, None].repeat(width, axis=1)
    dataset = jr.from_arrays(rows).shuffle().repeat(12).batch(8)
    ends = jax.jit(lambda x: jnp.stack([x.min(axis=1), x.max(axis=1)]))
    found = []
    for step in place(dataset):
        found.append(ends(jax.tree.leaves(step)[0]))
        time.sleep(pause)
    np.testing.assert_array_equal(found, [[batch[:, 0]] * 2 for batch in dataset])


@pytest.mark.parametrize(
    ("steps", "lead", "most_bytes", "expected"),
    [
        (1, 0, 99, [1, 2, 3, 4, 5]),
        (1, 2, 99, [1, 4, 5, 5, 5]),
        (2, 2, 99, [1, 3, 4, 5, 5]),
        (1, 2, 10, [1, 3, 4, 5, 5]),
        (1, 2, 9, [1, 2, 3, 4, 5]),
    ],
)
def test_steps_are_held_until_later_ones_are_placed(steps, lead, most_bytes, expected):
    placed = []

    def place():
        for number in range(5):
            placed.append(number)
            yield number, steps, 10

    found = [(item, len(placed)) for item, _, _ in held_back(place(), lambda: lead, most_bytes)]
    assert found == list(enumerate(expected))


@pytest.mark.parametrize("form", [lambda ds: ds, as_stream], ids=["indexed", "stream"])
def test_held_steps_come_before_an_error_and_are_not_in_the_state(form):
    def checked(number):
        if number == 48:
            raise KeyError(number)
        return number

    loader = form(jr.range(64)).map(checked).batch(8).distribute()
    found = []
    with pytest.raises(KeyError):
        found.extend(real_rows([batch])[0] for batch in restored(loader, state_after(loader, 3)))
    assert found == listed(jr.range(24, 48).batch(8))


def test_no_step_waits_for_a_source_that_the_loop_feeds():
    items = queue.SimpleQueue()
    loader = jr.from_generator(lambda: iter(items.get, None)).batch(1).distribute()
    items.put(0)
    for number, batch in enumerate(loader):
        assert real_rows([batch]) == [[number]]
        items.put(number + 1 if number < 5 else None)
    assert number == 5
