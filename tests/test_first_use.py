"""The slips of someone who comes from another loader get a message that says what to do."""

import numpy as np
import pytest
from helpers import ROOT, listed, notes

import jaxrebatch as jr

pairs = jr.from_arrays((np.arange(3), np.arange(3)))


@pytest.mark.parametrize("stage", ["map", "filter", "flat_map"])
def test_a_function_that_unpacks_a_tuple_is_refused_when_building(stage):
    with pytest.raises(TypeError, match=rf"{stage}: .* fn\(element\), but takes \(x, y\).* unpack"):
        getattr(pairs, stage)(lambda x, y: x)


def test_a_random_function_must_take_its_generator():
    with pytest.raises(TypeError, match=r"fn\(element, rng\), but takes \(x\)"):
        pairs.random_map(lambda x: x)


@pytest.mark.parametrize("fn", [lambda x, y=0: x[y], lambda *x: x[0][0], lambda x, *, y=0: x[y]])
def test_optional_parameters_are_fine(fn):
    assert listed(pairs.map(fn)) == [0, 1, 2]


def test_a_list_of_columns_is_told_to_be_a_tuple():
    with pytest.raises(ValueError) as caught:
        jr.from_arrays([np.ones((9, 2)), np.ones(9)])
    assert "as a tuple" in notes(caught.value)


def test_a_dataset_starts_from_a_source():
    with pytest.raises(TypeError, match=r"jr\.from_elements"):
        jr.Dataset([1, 2])


def test_a_dense_form_is_padded_with_a_value_of_its_kind():
    assert jr.Ragged.from_rows([["a"], []]).to_dense().tolist() == [["a"], [""]]
    with pytest.raises(ValueError, match=r"int64 cannot hold"):
        jr.Ragged.from_rows([[1], []]).to_dense(pad_value=0.5)


def test_the_package_tells_its_version():
    assert f"## {jr.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
