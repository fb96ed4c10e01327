"""The six laws that every pipeline obeys. `build(lib)` makes one with `jaxrebatch` or the model."""

import itertools

import jax
import model
import numpy as np
from helpers import block_sizes, listed, plain, restored, shared_copies

import jaxrebatch as jr
from jaxrebatch.elements.spec import check_specs, spec_of

UNOPTIMIZED = jr.Options(apply_default_optimizations=False, autotune=False)


def equals_the_model(build):
    assert listed(build(jr)) == listed(build(model))
    assert listed(build(jr).repeat(3)) == listed(build(model).repeat(3))


def ignores_how_it_runs(build):
    def trace(dataset):
        with iter(dataset) as iterator:
            return [(plain(x), spec_of(x), iterator.get_state()) for x in iterator]

    expected = trace(build(jr))
    for sizes in ([1], [1000]):
        with block_sizes(*sizes):
            assert trace(build(jr)) == expected
    with block_sizes(2, 7, 3), shared_copies():
        assert trace(build(jr)) == expected
    assert trace(build(jr).with_options(UNOPTIMIZED).prefetch(2)) == expected


def resumes_at_any_step(build):
    with block_sizes(5), iter(build(jr)) as iterator:
        states, expected = [iterator.get_state()], []
        for element in iterator:
            expected.append(plain(element))
            states.append(iterator.get_state())
        assert iterator.get_state() == states[-1]
    dataset = build(jr).with_options(UNOPTIMIZED)
    for step, state in enumerate(states):
        with restored(dataset, state) as iterator:
            assert iterator.get_state() == state
            assert iterator.step == step
            rest = listed(itertools.islice(iterator, 2))
            assert iterator.get_state() == states[step + len(rest)]
            assert rest + listed(iterator) == expected[step:]


def keeps_its_spec_and_length(build):
    dataset = build(jr)
    elements = list(dataset)
    for element in elements:
        check_specs(spec_of(element), dataset.element_spec)
    if dataset.plan.length is not None:
        assert len(dataset) == len(elements)
    if dataset.plan.indexed:
        assert [plain(dataset[i]) for i in range(len(dataset))] == listed(elements)


def gives_a_loader_the_same_rows(build):
    dataset = build(jr)
    dataset = dataset if dataset.plan.batching else dataset.batch(5, ragged=True)
    loader = dataset.distribute()
    passes = [plain(batch.to_host(batch.data)) for _ in range(2) for batch in loader]
    assert passes == [batch for batch in listed(dataset.repeat(2)) if model.unstack(batch)]


def never_changes_what_it_delivered(build):
    dataset = build(jr)
    delivered = [(element, plain(element)) for element in dataset.repeat(2)]
    for element, snapshot in delivered:
        assert plain(element) == snapshot
        for leaf in jax.tree.leaves(element):  # Neither later elements nor the source share it.
            values = leaf.values if isinstance(leaf, jr.Ragged) else leaf
            if isinstance(values, np.ndarray):
                values[...] = 111
    assert listed(dataset.repeat(2)) == [snapshot for _, snapshot in delivered]


ALL = [
    equals_the_model,
    ignores_how_it_runs,
    resumes_at_any_step,
    keeps_its_spec_and_length,
    gives_a_loader_the_same_rows,
    never_changes_what_it_delivered,
]
