import itertools
import json
import textwrap

import jax
import numpy as np
import pytest
from helpers import as_stream, listed, restored, run_python, state_after

import jaxrebatch as jr

both = pytest.mark.parametrize("form", [lambda ds: ds, as_stream], ids=["indexed", "stream"])

PIPELINE = """
    class Source:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            return index

    dataset = jr.from_source(Source()).map(lambda x: x * 2).shuffle(seed=3).repeat(3).batch(4)
"""


def test_states_restore_in_a_new_process():
    scope = {"jr": jr}
    exec(textwrap.dedent(PIPELINE), scope)
    dataset = scope["dataset"]
    expected, steps = listed(dataset), [0, 4, 7, 8]
    states = [state_after(dataset, step) for step in steps]
    states.append(restored(dataset, states[1]).get_state())
    script = (
        PIPELINE
        + """
    import json, sys
    for state in json.loads(sys.argv[1]):
        iterator = iter(dataset)
        iterator.set_state(state)
        print([batch.tolist() for batch in iterator])
    """
    )
    lines = run_python(script, json.dumps(states)).splitlines()
    assert lines == [str(expected[step:]) for step in [*steps, 4]]


def test_an_indexed_state_is_small_and_restores_without_reading():
    read = []
    dataset = jr.range(10**10).shuffle().map(lambda x: read.append(x) or x).repeat().batch(4)
    iterator = iter(dataset)
    iterator.skip(10**12)
    state = iterator.get_state()
    assert len(json.dumps(state)) < 2000
    assert listed([next(restored(dataset, state))]) == listed([dataset[10**12]])
    assert len(read) == 8


@both
def test_skip_stops_at_the_end(form):
    iterator = iter(form(jr.range(9)))
    iterator.skip(4)
    assert (next(iterator), iterator.step) == (4, 5)
    iterator.skip(99)
    assert (list(iterator), iterator.step) == ([], 9)


def base(size=20, seed=0, batch=4):
    return jr.range(size).shuffle(seed=seed).repeat(2).batch(batch)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (base(seed=1), r"shuffle\(seed=0\) where this one has shuffle\(seed=1\)"),
        (base(size=21), "stop=20.*stop=21"),
        (base(batch=5), r"batch\(size=4\) where this one has batch\(size=5\)"),
        (base().map(np.copy), r"no further stage where this one has map\(\)"),
    ],
)
def test_another_pipelines_state_is_refused(other, message):
    iterator = iter(other)
    next(iterator)
    with pytest.raises(ValueError, match=f"set_state:.*another pipeline.*{message}"):
        iterator.set_state(state_after(base(), 2))
    assert listed(iterator) == listed(other)[1:]


def test_a_count_that_decides_the_order_is_in_the_fingerprint():
    state = state_after(jr.range(9).repeat(2).shuffle(), 2)
    with pytest.raises(ValueError, match=r"repeat\(count=2\)"):
        restored(jr.range(9).repeat(3).shuffle(), state)


def test_how_a_plan_runs_is_not_in_the_fingerprint():
    state = state_after(jr.range(20).map(lambda x: x).batch(4), 2)
    other = (
        jr.range(20).prefetch(2).map(int, workers=2).batch(4).with_options(jr.Options(threads=1))
    )
    assert listed(restored(other, state)) == listed(other)[2:]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state | {"version": 2}, "newer.*Upgrade"),
        (lambda state: state | {"lanes": {"0": {"count": 3}}}, "damaged"),
        (lambda state: state | {"step": object()}, "damaged"),
        (lambda state: {k: v for k, v in state.items() if k != "lanes"}, "damaged"),
        (lambda state: {}, "not an iterator's state"),
        (lambda state: [], "not an iterator's state"),
        (json.dumps, "not an iterator's state"),
        (lambda state: [state, state_after(base(), 3)], 'differ in "step"'),
    ],
)
def test_a_damaged_or_newer_state_is_refused(spoil, message):
    with pytest.raises(ValueError, match=f"set_state:.*{message}"):
        iter(base()).set_state(spoil(state_after(base(), 2)))


def test_a_generator_that_has_become_shorter_is_an_error():
    state = state_after(jr.from_generator(lambda: range(9)), 5)
    with pytest.raises(ValueError, match=r"ended before"):
        next(restored(jr.from_generator(lambda: range(3)), state))


EXTENDABLE = {
    "batch": lambda ds: ds.batch(4),
    "dropping": lambda ds: ds.batch(4, drop_remainder=True),
    "map": lambda ds: ds.prefetch(1).batch(4).prefetch(1).map(np.copy),
    "window": lambda ds: ds.shuffle(buffer_size=7).batch(4),
    "rebatch": lambda ds: ds.batch(4).rebatch(3),
    "replicas": lambda ds: ds.batch(6).rebatch(num_replicas=2),
    "filtered batches": lambda ds: as_stream(ds.batch(4)),
    "buckets": lambda ds: ds.map(lambda x: [x]).bucket_by_length(lambda x: x[0] % 2 + 1, [1, 2], 4),
    "groups": lambda ds: ds.group_by_window(lambda x: x % 2, lambda _, w: w.batch(2), 4),
    "pack": lambda ds: ds.map(lambda x: [x]).pack(4, window=7).map(lambda row: row.values),
}


def records(batches):
    return [x for batch in listed(batches) for x in np.ravel(batch).tolist() if x]


@both
@pytest.mark.parametrize("name", EXTENDABLE)
def test_a_longer_run_neither_loses_nor_repeats_a_record(form, name):
    def build(count):
        return EXTENDABLE[name](form(jr.range(1, 11).shuffle()).repeat(count))

    short, refused = listed(build(1)), {}
    for step in range(len(short) + 1):
        try:
            rest = listed(restored(build(4), state_after(build(1), step)))
        except ValueError as error:
            refused[step] = str(error)
            continue
        assert sorted(records(short[:step] + rest)) == sorted(list(range(1, 11)) * 4)
        if step < 2:
            assert rest == listed(build(4))[step:]
    assert 0 not in refused
    assert all("repeated and lost" in message for message in refused.values())
    assert len(short) not in refused or name == "groups"


@pytest.mark.parametrize("loader", [False, True])
def test_a_finished_run_can_be_extended_again_and_again(loader):
    seen, state = [], None
    for count in (1, 2, 3, None):
        dataset = jr.range(1, 11).shuffle().repeat(count).shuffle(buffer_size=4).batch(3)
        iterator = iter(dataset.distribute() if loader else dataset)
        if state:
            iterator.set_state(state)
        for batch in itertools.islice(iterator, 4):
            seen += (batch.to_host(batch.data) if loader else batch).tolist()
        state = iterator.get_state()
    assert sorted(seen[:30]) == sorted(list(range(1, 11)) * 3)


@both
def test_a_final_take_may_change(form):
    def build(steps):
        return form(jr.range(10).shuffle()).repeat().batch(4).take(steps)

    assert listed(restored(build(9), state_after(build(5), 5))) == listed(build(9))[5:]
    with pytest.raises(ValueError, match=r"past the end"):
        restored(build(3), state_after(build(5), 5))


@pytest.mark.parametrize(
    "initial",
    [
        {"n": 2**70, "f": float("inf"), "s": ("a", b"\xff", None, {3}), 7: [np.float16(1)]},
        jax.random.key(3),
        jr.Packed(
            jax.numpy.ones(2, "bfloat16"), np.array(["a"], object), jr.Ragged.from_rows([[1]])
        ),
    ],
)
def test_a_scan_carry_survives_json(initial):
    dataset = jr.range(300).scan(
        (0, initial), lambda carry, x: ((carry[0] + x, carry[1]), repr(carry))
    )
    assert listed(restored(dataset, state_after(dataset, 280))) == listed(dataset)[280:]


def test_a_carry_that_is_changed_in_place_is_saved_as_it_was():
    def count(carry, x):
        carry += x
        return carry, carry

    jr.testing.assert_resumable(jr.range(300).scan(np.zeros(2), count).skip(250))


def test_assert_resumable_finds_hidden_state():
    counter = itertools.count()
    with pytest.raises(AssertionError, match=r'differs in leaf "n".*deterministic'):
        jr.testing.assert_resumable(jr.range(5).map(lambda x: {"x": x, "n": next(counter)}))
    with pytest.raises(AssertionError, match=r"elements follow"):
        jr.testing.assert_resumable(jr.from_generator(lambda: range(1 + next(counter) % 2)))
    jr.testing.assert_resumable(
        jr.from_arrays({"r": [[np.nan], []], "s": ["a", "b"]}).repeat().batch(3), steps=5
    )
