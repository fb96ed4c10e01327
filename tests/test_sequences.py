"""padded_batch, bucket_by_length and pack, beyond the laws."""

import json

import jax
import numpy as np
import pytest
from helpers import block_sizes, listed, restored, state_after, until_error

import jaxrebatch as jr

PAIRS = [{"a": [1, 2, 3], "b": [0.5], "n": 1}, {"a": [4], "b": [], "n": 2}]
sources = pytest.mark.parametrize("source", [jr.from_elements, jr.from_arrays])


@sources
def test_lengths_and_pad_values_for_each_leaf(source):
    dataset = source(PAIRS).padded_batch(2, {"a": 4, "b": [2, 8]}, pad_value={"a": -1})
    assert listed(dataset) == [
        {"a": [[1, 2, 3, -1], [4, -1, -1, -1]], "b": [[0.5, 0], [0, 0]], "n": [1, 2]}
    ]
    assert dataset.element_spec["a"] == jr.Spec((2, 4), np.int64)


@sources
def test_nothing_is_cut_without_truncate(source):
    rows = source([[1], [2], [3], [4, 5, 6]])
    delivered, error = until_error(rows.padded_batch(2, 2))
    assert delivered == [[[1, 0], [2, 0]]]
    assert "padded_batch:" in str(error) and "length 3 in element 3" in str(error)
    assert listed(rows.padded_batch(2, [1, 2], truncate=True)) == [[[1], [2]], [[3, 0], [4, 5]]]


def test_any_rank():
    images = jr.from_elements([np.ones((1, 3, 2), np.uint8), np.ones((2, 1, 2), np.uint8)])
    for length, shape in [(None, (2, 2, 3, 2)), (4, (2, 4, 3, 2)), ((None, [4, 8]), (2, 2, 4, 2))]:
        batch = images.padded_batch(2, length)[0]
        assert (batch.shape, batch.dtype, batch.sum(axis=(1, 2, 3)).tolist()) == (
            shape,
            np.uint8,
            [6, 4],
        )
    nested = jr.from_elements([[[1], [2, 3]], [[4]], []]).padded_batch(3)
    assert listed(nested) == [[[[1, 0], [2, 3]], [[4, 0], [0, 0]], [[0, 0], [0, 0]]]]
    assert listed(jr.from_elements([["a"], []]).padded_batch(2)) == [[["a"], [""]]]


def test_one_length_spares_columns_of_a_fixed_size():
    table = jr.from_arrays({"ids": [[1], [2, 3]], "features": np.ones((2, 9))})
    for dataset in (
        table.padded_batch(2, 4),
        table.bucket_by_length(lambda x: len(x["ids"]), [4], 2),
    ):
        assert jax.tree.map(np.shape, next(iter(dataset))) == {"ids": (2, 4), "features": (2, 9)}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ds: ds.padded_batch(2, {"c": 3}), 'padded_batch: length= names "c"'),
        (lambda ds: ds.padded_batch(2, (4, 8)), "choice of lengths as a list"),
        (lambda ds: ds.padded_batch(2, 0), "padded_batch: length is 0"),
        (lambda ds: ds.padded_batch(2, pad_value=0.5), 'pad_value is 0.5 for leaf "a"'),
        (lambda ds: ds.bucket_by_length(len, [4, 2], 1), "boundaries.*rising"),
        (lambda ds: ds.bucket_by_length(len, [4], [1, 2, 3]), "3 batch sizes for 1"),
        (lambda ds: ds.bucket_by_length(len, [2], 1), "length 3, more than the last boundary"),
        (lambda ds: ds.bucket_by_length(lambda x: 1, [2], 1), 'leaf "a" has length 3'),
        (lambda ds: ds.bucket_by_length(lambda x: 1.5, [2], 1), "Return an int"),
        (lambda ds: ds.pack(8), 'pack: leaf "n" is a scalar.*drop it'),
        (lambda ds: ds.map(dict).pack(8), 'pack: leaf "n" is a scalar.*drop it'),
        (lambda ds: ds.map(sequences).pack({"a": 4}), 'no entry for leaf "b"'),
        (
            lambda ds: ds.map(sequences).pack(2),
            'pack: leaf "a" has length 3 in element 0.*overlong=',
        ),
        (lambda ds: ds.map(sequences).pack(2, overlong="split"), "cannot cut element 0"),
        (lambda ds: ds.map(sequences).pack(8, strategy="concat"), "cannot cut element 0"),
        (lambda ds: ds.pack(8, strategy="first"), "pack: strategy is 'first'"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(build(jr.from_elements(PAIRS)))


def sequences(element):
    return {"a": element["a"], "b": element["b"]}


def documents(count, longest, seed=0):
    lengths = np.random.default_rng(seed).integers(1, longest + 1, count)
    return jr.Ragged.from_lengths(np.arange(1, lengths.sum() + 1), lengths)


def test_each_bucket_keeps_its_batch_size_on_the_mesh():
    rows = documents(301, 30)
    loader = (
        jr.from_arrays(rows)
        .bucket_by_length(len, [4, 16, 32], [32, 16, 8])
        .map(np.copy)
        .distribute()
    )
    batches = list(loader)
    assert {batch.data.shape for batch in batches} == {(32, 4), (16, 16), (8, 32)}
    assert not batches[-1].mask.all()
    found = [row[row > 0].tolist() for batch in batches for row in batch.to_host(batch.data)]
    assert sorted(found) == rows.to_list()


def test_elements_past_the_last_boundary():
    rows = jr.from_elements([[1] * n for n in (1, 5, 9, 6)])
    assert [b.shape for b in rows.bucket_by_length(len, [4], [1, 2])] == [(1, 4), (2, 8), (1, 12)]
    assert [b.shape for b in rows.bucket_by_length(len, [4], 4, truncate=True)] == [(4, 4)]


def test_padded_names_the_leaves_that_follow_the_boundary():
    dataset = jr.from_elements(PAIRS).bucket_by_length(lambda x: len(x["b"]), [2], 2, padded="b")
    assert jax.tree.map(np.shape, next(iter(dataset))) == {"a": (2, 3), "b": (2, 2), "n": (2,)}


def segments(packed):
    return [
        packed.values[packed.segment_ids == n].tolist()
        for n in range(1, packed.segment_ids.max() + 1)
    ]


@pytest.mark.parametrize("how", [{"overlong": "split"}, {"strategy": "concat"}])
def test_unpacking_gives_back_the_exact_tokens(how):
    rows = jr.Ragged.from_lengths(np.arange(1, 44), [1, 8, 9, 25])
    pieces = [piece for row in jr.from_arrays(rows).pack(8, **how) for piece in segments(row)]
    for document in rows.to_list():
        assert [token for piece in pieces if piece[0] in document for token in piece] == document


@pytest.mark.parametrize("size", [1, 2, 20])
def test_a_row_that_is_cut_takes_the_dtype_of_its_own_elements(size):
    kinds = [(6, np.uint16), (1, np.uint16), (10, np.int32), (3, np.uint16), (0, float), (0, bool)]
    elements = [np.ones(length, dtype) for length, dtype in [*kinds, (5, np.int8), (0, float)]]
    dataset = jr.from_elements(elements).pack(4, strategy="concat")
    dtypes = ["uint16", "int32", "int32", "int32", "int32", "int8", "int8"]
    with block_sizes(size):
        for done in range(len(dtypes)):
            rest = restored(dataset, state_after(dataset, done))
            assert [row.values.dtype.name for row in rest] == dtypes[done:]


@pytest.mark.parametrize("bad", [{"a": [1], "b": [1, 2]}, {"a": ["x"], "b": [1]}, {"a": [1]}])
def test_all_rows_before_a_bad_element_are_given(bad):
    elements = [{"a": [n] * 3, "b": [n] * 3} for n in range(100)]
    rows = iter(jr.from_elements([*elements[:41], bad, *elements]).pack(4, strategy="concat"))
    assert [next(rows)["a"].values.tolist() for _ in range(30)][-1] == [38, 39, 39, 39]
    with pytest.raises((TypeError, ValueError), match="pack: cannot"):
        next(rows)


@pytest.mark.parametrize("how", [{"window": 16}, {"strategy": "concat"}])
def test_leaves_stay_aligned_and_state_holds_no_tokens(how):
    ids = documents(200, 40)
    columns = {
        "ids": ids,
        "loss": ids.with_values(ids.values % 3 == 0),
        "wide": ids.with_values(np.outer(ids.values, [1, -1])),
    }
    dataset = jr.from_arrays(columns).pack(64, pad_value={"ids": -1}, **how)
    for row in dataset:
        real = row["ids"].segment_ids > 0
        assert (row["ids"].values[~real] == -1).all()
        assert (row["loss"].values == real & (row["ids"].values % 3 == 0)).all()
        assert (row["wide"].values[real, 0] == row["ids"].values[real]).all()
        assert row["loss"].positions[real].tolist() == [
            i for s in segments(row["ids"]) for i in range(len(s))
        ]
    state = state_after(dataset, 7)
    assert len(json.dumps(state["lanes"])) < 100
    assert listed(restored(dataset, state)) == listed(dataset)[7:]


def test_leaves_of_different_lengths_share_a_row_and_an_id():
    inputs, targets = documents(300, 30, seed=1), documents(300, 9, seed=2)
    dataset = jr.from_arrays((inputs, targets)).pack({"0": 64, "1": 16}, window=100)
    pairs = [pair for a, b in dataset for pair in zip(segments(a), segments(b), strict=True)]
    assert sorted(pairs) == list(zip(inputs.to_list(), targets.to_list(), strict=True))


def test_best_fit_fills_its_rows():
    lengths = np.random.default_rng(0).lognormal(4.6, 0.8, 8192).astype(int).clip(1, 1024)
    rows = jr.from_arrays(jr.Ragged.from_lengths(np.ones(lengths.sum(), np.int8), lengths)).pack(
        1024
    )
    assert np.mean([row.values for row in rows]) > 0.99
