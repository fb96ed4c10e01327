import collections
import dataclasses
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import (
    as_stream,
    block_sizes,
    listed,
    mesh_of,
    notes,
    restored,
    run_python,
    state_after,
    until_error,
)

import jaxrebatch as jr

Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Sample:
    features: np.ndarray
    label: int


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return np.ones((2, 3), np.uint8)


def batch_of(*elements, **arguments):
    (batch,) = jr.from_elements(elements).batch(len(elements), **arguments)
    return batch


@pytest.mark.parametrize("through", [lambda ds: ds, lambda ds: ds.map(lambda x: x), as_stream])
def test_structure_and_types_are_kept(through):
    columns = {
        "s": Sample(np.ones((4, 2), np.float16), np.arange(4)),
        "p": Pair(np.arange(4), None),
    }
    batch = next(iter(through(jr.from_arrays(columns)).batch(3)))
    assert (type(batch["s"]), type(batch["p"])) == (Sample, Pair)
    assert batch["p"].right is None
    assert (batch["s"].features.shape, batch["s"].features.dtype) == ((3, 2), np.float16)


def test_lists_of_numbers_are_leaves_and_other_lists_are_structure():
    element = {"ids": [1, 2, 3], "grid": [[1], [2]], "words": ["a"], "mixed": [1, "a", {"b": 2.0}]}
    batch = batch_of(element, element)
    assert batch["ids"].tolist() == [[1, 2, 3]] * 2
    assert batch["grid"].shape == (2, 2, 1)
    assert batch["words"].dtype == object
    assert listed(batch["mixed"]) == [[1, 1], ["a", "a"], {"b": [2.0, 2.0]}]


def test_any_mapping_is_a_dict_and_anything_with_array_is_an_array():
    batch = batch_of(*[collections.UserDict(image=ArrayLike(), x=jnp.ones(2))] * 2)
    assert type(batch) is dict
    assert (batch["image"].shape, batch["image"].dtype) == ((2, 2, 3), np.uint8)
    assert type(batch["x"]) is np.ndarray


def test_any_object_passes_between_per_element_stages():
    chats = [[{"role": "user"}], [{"role": "user"}, {"role": "bot"}]]
    assert listed(jr.from_elements(chats).shuffle(reshuffle=False).map(len).batch(2)) in (
        [[1, 2]],
        [[2, 1]],
    )


def test_text_keeps_its_trailing_nuls():
    assert batch_of(b"a\0", b"\0").tolist() == [b"a\0", b"\0"]
    assert batch_of("a", None).tolist() == ["a", None]
    assert jr.from_arrays([b"a\0"]).batch(1)[0].tolist() == [b"a\0"]
    assert jr.from_arrays(np.array(["a", "bc"])).batch(2)[0].dtype == object


def test_mixed_dtypes_promote():
    assert batch_of(1, 2.5).tolist() == [1.0, 2.5]
    assert batch_of(np.ones(2, np.int8), np.ones(2, np.int32)).dtype == np.int32


@pytest.mark.parametrize(
    "values",
    [
        (2**53 + 1, 0.5),
        ([2**53 + 1], [0.5]),
        (np.array([2**53 + 1]), np.array([0.5])),
        (np.uint64(2**63 + 1), np.int64(-1)),
        (2**70, 1),
        (1, "a"),
        (np.array([1]), np.array(["a"])),
        (1.0, None),
    ],
)
def test_a_promotion_that_would_change_a_value_raises(values):
    with pytest.raises((ValueError, TypeError), match=r'batch: cannot batch leaf "id"'):
        batch_of(*({"id": value} for value in values))


def test_promotion_stays_within_a_batch_whatever_the_block():
    with block_sizes(100):
        dataset = jr.from_elements([1, 2, 0.5, 3])
        assert [batch.dtype for batch in dataset.map(lambda x: x).batch(2)] == [
            np.int64,
            np.float64,
        ]
        assert [x.dtype for x in dataset.map(lambda x: x, batched=True)][:2] == [np.int64] * 2


@pytest.mark.parametrize("rows", [[[], [], [0.5], []], [[0.5], [], [], []]])
def test_an_empty_list_takes_its_columns_dtype(rows):
    dataset = jr.from_elements(rows)
    assert [batch.dtype for batch in dataset.batch(2, ragged=True)] == [np.float64] * 2
    assert [batch.dtype for batch in dataset.padded_batch(2, 3)] == [np.float64] * 2
    assert dataset.batch(2, ragged=True)[1].dtype == np.float64
    assert jr.from_arrays([[], np.ones(1, np.int8)]).element_spec.dtype == np.int8


def test_unstackable_shapes_name_the_leaf_and_a_remedy_that_works():
    dataset = jr.from_elements([{"a": {"tokens": np.zeros(n)}} for n in (12, 12, 12, 7)])
    delivered, error = until_error(dataset.batch(2))
    assert len(delivered) == 1
    assert 'leaf "a/tokens": element 2 has shape (12,), element 3 has shape (7,)' in str(error)
    assert 'ragged=["a/tokens"]' in str(error)
    assert "batch(size=2)" in notes(error)
    assert dataset.batch(4, ragged=["a/tokens"])[0]["a"]["tokens"].lengths.tolist() == [
        12,
        12,
        12,
        7,
    ]


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        (({"a": 1}, {"b": 1}), "structures differ"),
        (((1, 2), (1,)), "structures differ"),
        ((None, 1), "structures differ"),
        (({"x": object()}, {"x": object()}), 'leaf "x" is a object.*collate'),
        (({"x": [[1], [2, 3]]},) * 2, 'leaf "x" is a nested list.*Ragged.from_rows'),
    ],
)
def test_what_fits_no_column_says_why(elements, message):
    with pytest.raises((TypeError, ValueError), match=message):
        batch_of(*elements)


def test_raggedness_does_not_depend_on_the_batch():
    rows = [[1, 2], [3, 4], [5]]
    assert all(isinstance(batch, jr.Ragged) for batch in jr.from_arrays(rows).batch(2))
    assert isinstance(jr.from_arrays({"a": rows[:2]}, ragged=["a"]).batch(2)[0]["a"], jr.Ragged)
    assert isinstance(jr.from_arrays(np.ones((2, 2))).batch(2, ragged=True)[0], jr.Ragged)
    assert isinstance(jr.from_arrays(rows[:2]).batch(2)[0], np.ndarray)


@pytest.mark.parametrize(
    "through",
    [
        lambda ds: ds.map(lambda x: {"t": x["t"] + 1}),
        lambda ds: ds.map(lambda x: x, workers=2),
        lambda ds: ds.map(lambda x: x, batched=True).map(lambda x: x),
        lambda ds: ds.random_map(lambda x, _: x).shuffle().repeat(2),
        lambda ds: as_stream(ds.map(lambda x: x)).shuffle(buffer_size=3).skip(1).cache(),
        lambda ds: jr.zip(ds.map(lambda x: x), ds).map(lambda x: x).enumerate(),
        lambda ds: ds.batch(3).unbatch(),
        lambda ds: ds.batch(3).map(lambda x: x).unbatch(),
        lambda ds: jr.concatenate([jr.from_arrays({"t": np.ones((2, 2), int)}), ds]),
        lambda ds: jr.mix([ds, ds.map(lambda x: x)]),
        lambda ds: ds.window(2).flat_map(lambda w: w),
        lambda ds: ds.scan(0, lambda carry, x: (carry, x)),
    ],
)
def test_a_leaf_stays_ragged_through_every_stage(through):
    dataset = through(jr.from_arrays({"t": [[1, 2], [3, 4], [], [5]]})).batch(1)
    for batch in dataset:
        assert isinstance(jax.tree.leaves(batch)[-1], jr.Ragged)
    assert jax.tree.leaves(dataset.element_spec)[-1].ragged


def test_a_map_that_gives_rows_one_length_can_make_them_dense():
    cropped = jr.from_arrays([[1, 2, 3], [4, 5]]).map(lambda row: row[:2])
    declared = jr.from_arrays([[1, 2, 3], [4, 5]]).map(lambda row: row[:2], spec=jr.Spec((2,), int))
    for dataset in (cropped.batch(2, ragged=False), declared.batch(2)):
        assert dataset[0].shape == (2, 2)
        assert not dataset.element_spec.ragged


def test_from_arrays_does_not_copy_and_reads_any_layout(tmp_path):
    mapped = np.memmap(tmp_path / "rows", np.int32, "w+", shape=(6, 4))
    columns = {"m": mapped, "strided": np.arange(24).reshape(4, 6).T, "j": jnp.arange(6)}
    dataset = jr.from_arrays(columns).batch(6)
    mapped[:] = 7
    assert type(dataset[0]["m"]) is np.ndarray
    assert listed(dataset) == [
        {name: np.asarray(column).tolist() for name, column in columns.items()}
    ]


def test_sparse_rows_are_ragged_indices_and_values():
    dense = np.array([[0, 2, 0], [0, 0, 0], [3, 0, 4]], np.float32)
    for matrix in (scipy.sparse.csr_array(dense), scipy.sparse.coo_matrix(dense)):
        assert listed(jr.from_arrays({"x": matrix}).batch(3)) == [
            {"x": {"indices": [[1], [], [0, 2]], "values": [[2.0], [], [3.0, 4.0]]}}
        ]


def test_a_function_that_changes_its_input_corrupts_nothing():
    def spoil(x):
        x["a"] += 1
        return x

    array = np.zeros((4, 2))
    records = [{"a": row} for row in array]
    sources = [jr.from_arrays({"a": array}), jr.from_elements(records), jr.from_source(records)]
    for source in [*sources, sources[1].cache()]:
        for batched in (False, True):
            assert listed(source.map(spoil, batched=batched).repeat(2)) == [{"a": [1.0, 1.0]}] * 8
    assert not array.any()


def test_sources_and_functions_may_reuse_a_buffer():
    buffer, by_size = np.zeros(2), [np.zeros((size, 2)) for size in range(7)]

    def fill(number):
        buffer[:] = number
        return buffer

    class Source:
        __getitem__ = staticmethod(fill)

        def __len__(self):
            return 6

    datasets = [
        jr.from_generator(lambda: map(fill, range(6))),
        jr.from_source(Source()),
        jr.range(6).map(fill),
        jr.range(6).map(lambda x: np.add(x[:, None], 0, out=by_size[len(x)]), batched=True),
    ]
    for dataset in datasets:
        assert listed(list(dataset)) == [[i, i] for i in range(6)]
        assert listed(list(dataset.batch(6))) == [[[i, i] for i in range(6)]]


def test_from_source_reads_many_records_at_once():
    class Source(list):
        def __getitems__(self, indices):
            reads.append(indices)
            return [self[i] for i in indices]

    reads = []
    assert listed(jr.from_source(Source("abcd")).batch(4)) == [list("abcd")]
    assert reads == [[0, 1, 2, 3]]


def test_from_source_gathers_the_rows_of_an_array_whatever_the_workers():
    rows = np.arange(20).reshape(10, 2)
    state = state_after(jr.from_source(rows).batch(4), 1)
    assert listed(restored(jr.from_source(rows, workers=2).batch(4), state)) == listed(
        [rows[4:8], rows[8:]]
    )


def test_a_tokenizer_may_return_uneven_lists_for_a_block():
    def tokenize(texts):
        return {"ids": [[len(word) for word in text.split()] for text in texts]}

    dataset = jr.from_arrays(["a bb", "c dd", "eee", ""]).map(tokenize, batched=True)
    assert listed(dataset.batch(4, ragged=["ids"])) == [{"ids": [[1, 2], [1, 2], [3], []]}]


def test_building_a_plan_runs_nothing_and_the_spec_probes_one_element():
    calls = []

    def fn(x):
        calls.append(x)
        return {"x": np.ones((x + 1, 2), np.float32), "name": "a"}

    dataset = jr.range(100).map(fn).cache().shuffle().batch(4, drop_remainder=True).rebatch(2)
    assert "map(fn=fn)" in repr(dataset) + dataset.explain() + dataset.distribute().explain()
    assert not calls
    assert dataset.element_spec == {
        "x": jr.Spec((2, None, None), np.float32),
        "name": jr.Spec((2,), object),
    }
    assert len(calls) == 1


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    "spec", [jr.Spec((3,), np.float64), jr.Spec((2,), np.float32), {"a": jr.Spec((2,), float)}]
)
def test_a_declared_spec_is_checked(spec, batched):
    source = jr.from_arrays(np.ones((4, 2)))
    assert len(list(source.map(lambda x: x, spec=jr.Spec((None,), float), batched=batched))) == 4
    with pytest.raises(ValueError, match=r"map.*but spec= declares"):
        list(source.map(lambda x: x, spec=spec, batched=batched))


def test_an_unknown_dtype_is_not_float64():
    assert jr.Spec((), None) != jr.Spec((), np.float64)


def test_len_and_indexing_say_when_they_cannot_answer():
    for dataset in (jr.range(3).repeat(), as_stream(jr.range(3))):
        with pytest.raises(TypeError, match=r"no len"):
            len(dataset)
    with pytest.raises(TypeError, match=r"filter makes this dataset a stream"):
        as_stream(jr.range(3))[0]
    with pytest.raises(IndexError):
        jr.range(3)[3]
    assert jr.range(3).repeat()[10**12] == 1


def test_a_plan_can_be_pickled_after_it_ran():
    dataset = jr.from_generator(lambda: iter(range(9))).map(lambda x: x + 1, vectorize=True)
    dataset = (
        jr.zip(dataset.cache().shuffle(), dataset).with_options(jr.Options(threads=2)).batch(4)
    )
    expected = listed(dataset)
    assert listed(pickle.loads(cloudpickle.dumps(dataset))) == expected


def test_importing_starts_no_backend_and_loads_no_extra():
    script = """
        import sys
        from jax._src import xla_bridge
        list(jr.range(9).shuffle().map(int).batch(2).prefetch(1))
        loaded = {"orbax", "loky", "numba", "pyarrow", "fsspec"} & sys.modules.keys()
        print(xla_bridge.backends_are_initialized(), loaded)
    """
    assert run_python(script) == "False set()\n"


def test_memory_is_recycled_only_once_no_view_or_device_array_refers_to_it():
    dataset = jr.from_arrays(
        np.arange(40.0, dtype=np.float32).repeat(1 << 16).reshape(40, -1)
    ).batch(1)
    views = [batch[0, 5:9].T for batch in dataset]
    on_devices = [data for data, _ in dataset.distribute(mesh_of((1,)))]
    list(dataset.shuffle())
    assert (
        [view[0] for view in views]
        == [float(data[0, -1]) for data in on_devices]
        == list(range(40))
    )
