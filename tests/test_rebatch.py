import numpy as np
import pytest
from helpers import as_stream, eventually, listed

import jaxrebatch as jr
from jaxrebatch.elements.spec import check_specs, spec_of

forms = pytest.mark.parametrize(
    "form",
    [
        lambda ds: ds,
        lambda ds: ds.with_options(jr.Options(rebatch_fusion=False)),
        lambda ds: ds.map(lambda x: x),
        as_stream,
    ],
    ids=["indexed", "unfused", "opaque", "stream"],
)


@forms
@pytest.mark.parametrize(
    ("count", "size", "call", "expected"),
    [
        (8, 4, {"num_replicas": 3}, [[0, 1], [2, 3], [], [4, 5], [6, 7], []]),
        (9, 4, {"num_replicas": 2}, [[0, 1], [2, 3], [4, 5], [6, 7], [8], []]),
        (34, 32, {"num_replicas": 4}, [*np.arange(32).reshape(4, 8).tolist(), [32], [33], [], []]),
        (10, 4, {"batch_size": 3}, [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]),
        (10, 4, {"batch_size": 3, "drop_remainder": True}, [[0, 1, 2], [3, 4, 5], [6, 7, 8]]),
        (6, 4, {"batch_size": [2, 0, 1]}, [[0, 1], [], [2], [3, 4], [], [5]]),
        (2, 2, {"batch_size": [2, 0]}, [[0, 1], []]),
    ],
)
def test_the_pieces(form, count, size, call, expected):
    assert listed(form(jr.range(count).batch(size)).rebatch(**call)) == expected


@forms
@pytest.mark.parametrize(("size", "expected"), [(16, [4, 4, 4, 4, 0]), (32, [7, 7, 7, 7, 4])])
def test_sizes_for_five_replicas(form, size, expected):
    assert list(map(len, form(jr.range(size).batch(size)).rebatch(num_replicas=5))) == expected


def test_each_leaf_is_cut_by_its_own_rows():
    pieces = jr.from_elements([(np.arange(10), np.arange(5))]).rebatch(num_replicas=4)
    assert [(len(a), len(b)) for a, b in pieces] == [(3, 2), (3, 2), (3, 1), (1, 0)]


@forms
def test_only_the_outer_axis_is_cut(form):
    pieces = form(jr.range(16).batch(2).batch(4)).rebatch(num_replicas=2)
    assert listed(pieces) == np.arange(16).reshape(4, 2, 2).tolist()


@forms
@pytest.mark.parametrize("call", [{"num_replicas": 3}, {"batch_size": [1, 1, 0]}])
def test_empty_pieces_keep_structure_dtype_and_trailing_shape(form, call):
    columns = {"a": (np.ones((2, 3), np.int8), None), "b": {"r": [[1.5], []], "s": ["x", "y"]}}
    first, _, empty = form(jr.from_arrays(columns).batch(2)).rebatch(**call)
    assert listed([first]) == [{"a": ([[1, 1, 1]], None), "b": {"r": [[1.5]], "s": ["x"]}}]
    assert (empty["a"][0].shape, empty["a"][0].dtype, empty["a"][1]) == ((0, 3), np.int8, None)
    assert (len(empty["b"]["r"]), empty["b"]["r"].dtype) == (0, np.float64)


def test_pieces_are_views_of_one_batch():
    first, second = jr.range(3).batch(3).map(np.copy).rebatch(num_replicas=2)
    assert first.base is second.base is not None


@pytest.mark.parametrize(
    ("dataset", "shape"),
    [
        (jr.range(33).batch(8, True).rebatch(num_replicas=4), (2,)),
        (jr.range(33).batch(8, True).rebatch(num_replicas=3), (None,)),
        (jr.range(33).batch(8).rebatch(num_replicas=4), (None,)),
        (jr.range(33).batch(8).rebatch(4, drop_remainder=True), (4,)),
        (jr.range(33).batch(8).rebatch([4, 4], drop_remainder=True), (4,)),
        (jr.range(33).batch(8).rebatch([4, 2], drop_remainder=True), (None,)),
        (jr.range(33).batch(8).rebatch(4), (None,)),
        (jr.range(8).batch(8).map(np.copy, spec=jr.Spec(None, int)).rebatch(num_replicas=2), None),
        (jr.range(8).batch(8).map(np.copy, spec=jr.Spec(None, int)).rebatch(2), None),
    ],
)
def test_the_spec(dataset, shape):
    assert dataset.element_spec == jr.Spec(shape, np.int64)
    for piece in dataset:
        check_specs(spec_of(piece), dataset.element_spec)


@pytest.mark.parametrize("between", [lambda ds: ds, lambda ds: ds.map(np.copy), as_stream])
def test_the_next_batch_is_made_while_this_one_is_being_taken(between):
    made = []
    source = (
        jr.range(64).map(lambda x: made.append(x) or x).with_options(jr.Options(autotune=False))
    )
    with iter(between(source.batch(8)).rebatch(num_replicas=4)) as pieces:
        next(pieces)
        eventually(lambda: len(made) > 8)


@pytest.mark.parametrize(
    "cut", [lambda ds: ds.rebatch(num_replicas=7), lambda ds: ds.rebatch(3), jr.Dataset.unbatch]
)
def test_a_batch_is_made_once_however_it_is_cut(cut):
    made = []
    source = jr.range(500).map(lambda x: made.append(x) or x).batch(50)
    list(cut(source.with_options(jr.Options(rebatch_fusion=False))))
    assert made == list(range(500))


def test_batches_that_inner_datasets_make():
    batches = jr.range(2).flat_map(lambda _: jr.range(8).batch(8))
    assert list(map(len, batches.rebatch(num_replicas=4))) == [2] * 8
    keyed = jr.range(20).group_by_window(lambda x: x % 2, lambda key, w: w.batch(5 + 5 * key), 10)
    assert list(map(len, keyed.rebatch(num_replicas=2))) == [3, 2, 3, 2, 5, 5]
