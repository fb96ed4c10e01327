import numpy as np
import pytest
from helpers import listed

import jaxrebatch as jr

ROWS = [[1, 2, 3], [], [4], [5, 6]]


@pytest.mark.parametrize(
    "rows",
    [
        slice(1, 3),
        slice(None, None, -2),
        slice(3, 1),
        [3, 0, 0, -1],
        [],
        [True, False, False, True],
    ],
)
def test_indexing_by_rows(rows):
    expected = np.array(ROWS, object)[rows].tolist()
    assert jr.Ragged.from_rows(ROWS)[rows].to_list() == expected


@pytest.mark.parametrize("trailing", [(), (3,)])
@pytest.mark.parametrize("longest", [3, 40, 700])
def test_large_gathers_equal_a_loop(longest, trailing):
    rng = np.random.default_rng(0)
    rows = [
        rng.integers(99, size=(n, *trailing), dtype=np.int16)
        for n in rng.integers(longest, size=900)
    ]
    ragged, order = jr.Ragged.from_rows(rows), rng.integers(900, size=2000)
    assert ragged[order].to_list() == [rows[i].tolist() for i in order]
    assert ragged.truncate(20).to_list() == [row[:20].tolist() for row in rows]
    for dense, row in zip(ragged.to_dense(pad_value=-1), rows, strict=True):
        assert (dense[: len(row)] == row).all() and (dense[len(row) :] == -1).all()


def test_a_batch_of_batches_is_nested():
    dataset = jr.from_arrays(ROWS * 2).batch(3).batch(2)
    first = dataset[0]
    assert isinstance(first.values, jr.Ragged)
    assert first.to_list() == [ROWS[:3], [ROWS[3], *ROWS[:2]]]
    assert first[[1]].to_list() == [[[5, 6], [1, 2, 3], []]]
    assert first.truncate(1).to_list() == [[[1, 2, 3]], [[5, 6]]]
    assert first.to_dense().shape == (2, 3, 3)
    assert first.with_values(first.values.truncate(1)).to_list() == [[[1], [], [4]], [[5], [1], []]]
    assert listed(dataset.unbatch().unbatch()) == ROWS * 2
    assert dataset.element_spec == jr.Spec((None, None, None), np.int64, ragged=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jr.Ragged.from_offsets([1, 2], [1, 2]), "starting at 0"),
        (lambda: jr.Ragged.from_offsets([1, 2], [0, 3]), "ending at len"),
        (lambda: jr.Ragged.from_offsets([1, 2], []), "one offset more"),
        (lambda: jr.Ragged.from_offsets([1, 2], [0, 3, 2]), "fall from 3 to 2 at row 1"),
        (lambda: jr.Ragged.from_offsets([1, 2], [0.0, 2.0]), "integers"),
        (lambda: jr.Ragged.from_lengths([1, 2], [3, -1]), "0 or more"),
        (lambda: jr.Ragged.from_lengths([1, 2], [1]), "add up"),
        (lambda: jr.Ragged.from_lengths(1, [1]), "scalar"),
        (
            lambda: jr.Ragged.from_rows([np.ones((1, 2)), np.ones((1, 3))]),
            "only the first dimension",
        ),
        (lambda: jr.Ragged.from_rows([1, 2]), "scalar"),
        (lambda: jr.Ragged.from_rows(ROWS).with_values([1]), "one value for each"),
        (lambda: jr.Ragged.from_rows(ROWS).to_dense(2), r"truncate\(2\)"),
    ],
)
def test_malformed_input_says_what_to_give(make, message):
    with pytest.raises(ValueError, match=message):
        make()
