import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from file_helpers import bytes_read, parquet_bytes, small_reads, write
from helpers import block_sizes, listed, restored, state_after, until_error

import jaxrebatch as jr

INTS = pa.list_(pa.int32())


@pytest.fixture(params=["file", "table"])
def read(request, tmp_path):
    """Reads columns from a file, or from a table of several chunks that do not start at 0."""

    def from_file(columns, **arguments):
        return jr.read_parquet(write(tmp_path / "a.parquet", parquet_bytes(columns)), **arguments)

    def from_table(columns, **arguments):
        table = pa.table(columns)
        return jr.from_arrays(pa.concat_tables([table.slice(0, 1), table.slice(1)]), **arguments)

    return from_file if request.param == "file" else from_table


@pytest.mark.parametrize(
    ("values", "kind", "spec"),
    [
        ([1, -2, 3], pa.int8(), jr.Spec((), np.int8)),
        ([2**64 - 1, 0, 1], pa.uint64(), jr.Spec((), np.uint64)),
        ([0.5, 1.0, 2.0], pa.float32(), jr.Spec((), np.float32)),
        ([True, False, True], pa.bool_(), jr.Spec((), bool)),
        (["é", None, ""], pa.string(), jr.Spec((), object)),
        (["é", None, ""], pa.large_string(), jr.Spec((), object)),
        ([b"a\0", None, b""], pa.binary(), jr.Spec((), object)),
        ([b"a\0", b"bc", None], pa.binary(2), jr.Spec((), object)),
        (["a", None, "a"], pa.dictionary(pa.int8(), pa.string()), jr.Spec((), object)),
        ([None] * 3, pa.null(), jr.Spec((), object)),
        ([decimal.Decimal("1.10")] * 3, pa.decimal128(5, 2), jr.Spec((), object)),
        ([datetime.time(1, 2)] * 3, pa.time64("us"), jr.Spec((), object)),
        ([datetime.date(2020, 1, 2)] * 3, pa.date32(), jr.Spec((), "M8[D]")),
        ([datetime.datetime(2020, 1, 2, 3)] * 3, pa.timestamp("ms"), jr.Spec((), "M8[ms]")),
        ([[1], [], [2, 3]], INTS, jr.Spec((None,), np.int32, ragged=True)),
        ([[1], [2], [3]], pa.large_list(pa.int8()), jr.Spec((None,), np.int8, ragged=True)),
        ([["a", None], [], []], pa.list_(pa.string()), jr.Spec((None,), object, ragged=True)),
        ([[[1], []], [], [[2, 3]]], pa.list_(INTS), jr.Spec((None, None), np.int32, ragged=True)),
        ([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int16(), 2), jr.Spec((2,), np.int16)),
        ([[[1], []]] * 3, pa.list_(INTS, 2), jr.Spec((None, None), np.int32, ragged=True)),
        (
            [[[1, 2]], [], [[3, 4], [5, 6]]],
            pa.list_(pa.list_(pa.int8(), 2)),
            jr.Spec((None, 2), np.int8, ragged=True),
        ),
        (
            [{"a": n, "b": {"c": [n] * n}} for n in range(3)],
            pa.struct({"a": pa.int8(), "b": pa.struct({"c": INTS})}),
            {"a": jr.Spec((), np.int8), "b": {"c": jr.Spec((None,), np.int32, ragged=True)}},
        ),
    ],
)
def test_each_type_keeps_its_values(read, values, kind, spec):
    dataset = read({"x": pa.array(values, kind)})
    assert listed(dataset) == [{"x": value} for value in values]
    assert dataset.element_spec == {"x": spec}
    empty = read({"x": pa.array([], kind)})
    assert (list(empty), empty.element_spec) == ([], {"x": spec})


def test_lists_of_structs_and_maps_are_dicts_of_ragged_leaves(read):
    chats = [[{"role": "user", "n": 1}, {"role": "bot", "n": 2}], []]
    tags = pa.array([[], [("a", 1), ("b", 2)]], pa.map_(pa.string(), pa.int8()))
    assert listed(read({"chat": chats, "tags": tags})) == [
        {"chat": {"role": ["user", "bot"], "n": [1, 2]}, "tags": {"key": [], "value": []}},
        {"chat": {"role": [], "n": []}, "tags": {"key": ["a", "b"], "value": [1, 2]}},
    ]


@pytest.mark.parametrize("axes", [[0, 1, 2], [2, 0, 1]])
def test_tensors_have_their_logical_shape(read, axes):
    stored = np.arange(72).reshape(3, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=axes)
    rows = pa.FixedSizeListArray.from_arrays(stored.reshape(-1), 24)
    dataset = read({"x": pa.ExtensionArray.from_storage(kind, rows)})
    assert listed(dataset) == [{"x": tensor.transpose(axes).tolist()} for tensor in stored]


@pytest.mark.parametrize(
    ("values", "kind", "path", "fill", "expected"),
    [
        ([2**62 + 1, None], pa.int64(), "x", -1, [2**62 + 1, -1]),
        ([1.5, None], pa.float32(), "x", 0, [1.5, 0.0]),
        ([True, None], pa.bool_(), "x", False, [True, False]),
        ([[1], None], INTS, "x", [], [[1], []]),
        ([[1], None], INTS, "x", [7, 8], [[1], [7, 8]]),
        ([[1], [None, 2], None], INTS, "x", 0, [[1], [0, 2], []]),
        ([[[1]], [None]], pa.list_(INTS), "x", [], [[[1]], [[]]]),
        ([[[1]], [None], None], pa.list_(INTS), "x", [[5]], None),
        ([["a"], None], pa.list_(pa.string()), "x", [], [["a"], []]),
        ([[1, 2], [3, None]], pa.list_(pa.int8(), 2), "x", 9, [[1, 2], [3, 9]]),
        ([{"a": 1}, {"a": None}], None, "x/a", 5, [{"a": 1}, {"a": 5}]),
        (
            [{"a": 1, "s": "t"}, None],
            None,
            "x",
            {"a": 5},
            [{"a": 1, "s": "t"}, {"a": 5, "s": None}],
        ),
    ],
)
def test_a_null_is_an_error_until_it_is_filled(read, values, kind, path, fill, expected):
    columns = {"x": pa.array(values, kind)}
    with pytest.raises(ValueError, match=f'column "{path}" has a null .* fill_null={{"{path}": '):
        list(read(columns))
    if expected is None:  # It fits the outer lists only.
        with pytest.raises(ValueError, match=r'fill_null has .* for column "x"'):
            list(read(columns, fill_null={path: fill}))
        return
    dataset = read(columns, fill_null={path: fill})
    assert listed(dataset) == [{"x": value} for value in expected]
    assert dataset.element_spec == read({"x": columns["x"][:1]}).element_spec


def test_strings_times_and_whole_fixed_size_lists_can_be_filled():
    table = pa.table(
        {
            "s": pa.array([None], pa.string()),
            "t": pa.array([None], pa.timestamp("s")),
            "v": pa.array([None], pa.list_(pa.int8(), 2)),
        }
    )
    dataset = jr.from_arrays(table, fill_null={"s": "?", "t": "NaT", "v": 3})
    assert listed(dataset) == [{"s": "?", "t": None, "v": [3, 3]}]


@pytest.mark.parametrize(
    ("kind", "fill"),
    [(pa.int8(), x) for x in (0.5, np.nan, 300, "1")]
    + [(pa.uint8(), -1), (pa.bool_(), 2), (pa.float32(), 1e300), (pa.string(), 0)]
    + [(INTS, [0.5]), (INTS, ["a"])],
)
def test_a_fill_that_does_not_fit_is_refused(read, kind, fill):
    with pytest.raises(ValueError, match=r'fill_null has .* for column "x"'):
        list(read({"x": pa.array([None, None], kind)}, fill_null={"x": fill}))


def test_fill_null_must_map_columns(read):
    with pytest.raises(ValueError, match=r"fill_null= names \"y\".*\['x'\]"):
        list(read({"x": [1]}, fill_null={"y": 0}))
    with pytest.raises(TypeError, match=r"fill_null is 0"):
        read({"x": [1]}, fill_null=0)


def test_the_rows_before_a_null_come_first(tmp_path):
    columns = {"a": [*range(90), None], "b": [*range(57), None, *range(33)]}
    path = write(tmp_path / "a", parquet_bytes(columns, row_group_size=40))
    rows, error = until_error(jr.read_parquet(path))
    assert rows == [{"a": n, "b": n} for n in range(57)]
    assert str(error).startswith(f'read_parquet: {path}, row 57: column "b" has a null int64.')


def test_columns_are_chosen_by_their_whole_names(tmp_path):
    path = write(tmp_path / "a", parquet_bytes({"a": [{"b": 1}], "a.b": [2], "bad": [[None, 1]]}))
    assert listed(jr.read_parquet(path, columns="a.b")) == [{"a.b": 2}]
    assert listed(jr.read_parquet(path, columns=["a", "a"])) == [{"a": {"b": 1}}]
    with pytest.raises(ValueError, match=r"has no column \"b\".*'bad'"):
        list(jr.read_parquet(path, columns=["a", "b"]))
    with pytest.raises(ValueError, match=r"columns is"):
        jr.read_parquet(path, columns=[])


def test_two_columns_of_one_name_are_refused(read):
    with pytest.raises(ValueError, match=r"\['a', 'a'\] have one name"):
        list(read(pa.table([[1], [2]], ["a", "a"])))


def test_a_string_that_is_not_utf8_names_its_column(read):
    with pytest.raises(ValueError, match=r'column "x" holds a value that is no valid string'):
        list(read({"x": pa.array([b"a", b"\xff"]).view(pa.string())}))


@pytest.mark.parametrize("other", [{"k": [2], "x": [0.5]}, {"k": [2]}, {"k": [2], "x": [[1]]}])
def test_files_must_agree_on_their_columns(tmp_path, other):
    write(tmp_path / "a", parquet_bytes({"x": [1], "k": [1]}))
    write(tmp_path / "b", parquet_bytes(other))
    rows, error = until_error(jr.read_parquet(tmp_path / "*"))
    assert rows == [{"k": 1, "x": 1}]
    assert 'column "x" is' in str(error) and f"in {tmp_path}/b, but" in str(error)
    assert listed(jr.read_parquet(tmp_path / "*", columns=["k"])) == [{"k": 1}, {"k": 2}]


@pytest.mark.parametrize("size", [1, 1000])
def test_a_damaged_page_raises_after_the_pages_before_it(tmp_path, size):
    options = {"compression": None, "use_dictionary": False, "write_statistics": False}
    pages = {"write_page_checksum": True, "data_page_size": 1, "write_batch_size": 100}
    data = parquet_bytes({"x": np.arange(1000) + 10**9}, **options, **pages)
    damaged = data.replace(np.int64(10**9 + 750).tobytes(), bytes(8))
    with block_sizes(size):
        rows, error = until_error(jr.read_parquet(write(tmp_path / "a", damaged)))
    assert rows == [{"x": 10**9 + n} for n in range(700)]
    assert f"{tmp_path}/a cannot be read as Parquet" in str(error) and "CRC" in str(error)


def test_damage_that_no_checksum_covers_never_loses_rows_silently():
    data = parquet_bytes({"x": np.arange(30)}, row_group_size=15, store_schema=False)
    refused = 0
    for offset in range(len(data)):
        damaged = data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :]
        try:
            assert len(list(jr.read_parquet(write("memory://damaged", damaged)))) == 30
        except ValueError as error:
            assert "memory://damaged" in str(error)  # noqa: PT017
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("data", [b"", b"a,b\n1,2\n", parquet_bytes({"x": [1]})[:-1]])
def test_what_is_no_parquet_file_is_named(tmp_path, data):
    with pytest.raises(ValueError, match=r"read_parquet: .*_SUCCESS cannot be read as Parquet"):
        list(jr.read_parquet(write(tmp_path / "_SUCCESS", data)))


def test_the_suffix_names_no_outer_compression(tmp_path):
    path = write(tmp_path / "a.parquet.gz", parquet_bytes({"x": [1]}, compression="gzip"))
    assert listed(jr.read_parquet(path)) == [{"x": 1}]


def test_restoring_reads_only_the_row_group_that_it_needs(tmp_path):
    data = parquet_bytes({"x": np.arange(200_000)}, row_group_size=10_000)
    dataset = jr.read_parquet(write(tmp_path / "a", data)).batch(1000)
    state = state_after(dataset, 195)
    with bytes_read() as counts:
        assert next(restored(dataset, state))["x"][0] == 195_000
    assert counts["a"] < len(data) / 5


def test_a_large_row_group_is_not_held_in_memory(tmp_path):
    values = np.random.default_rng(0).integers(2**62, size=4_000_000)
    pq.write_table(pa.table({"x": values}), tmp_path / "a", row_group_size=len(values))
    before, most = pa.total_allocated_bytes(), 0
    for _ in jr.read_parquet(tmp_path / "a").batch(10_000):
        most = max(most, pa.total_allocated_bytes() - before)
    assert 0 < most < values.nbytes / 3


def test_blocks_follow_the_demand_and_stay_small_in_bytes(tmp_path):
    def block_lengths(column):
        plan = jr.read_parquet(write(tmp_path / "a", parquet_bytes({"x": column}))).plan
        at = type("At", (), {"wanted": 3000, "state": {}, "epoch": None})
        return [len(block) for block, _ in plan.stream(at)]

    with small_reads():
        assert block_lengths(np.arange(7000)) == [2, 3000, 3000, 998]
        assert max(block_lengths(["x" * 100_000] * 200)) < 50
        categories = pa.array([f"{n:01000}" for n in range(7000)]).dictionary_encode()
        assert block_lengths(categories) == [2, 3000, 3000, 998]


def test_a_table_of_one_chunk_is_not_copied_and_its_rows_are():
    values = np.arange(5)
    dataset = jr.from_arrays(pa.table({"x": values, "ids": [[1]] * 5}))
    assert np.shares_memory(dataset.plan.block.tree["x"], values)
    assert next(iter(dataset.shuffle().batch(5)))["ids"].values.flags.writeable


def test_arrow_arrays_in_a_pytree_never_turn_to_floats():
    tree = {"x": pa.chunked_array([[1], [None]], pa.int8()), "t": pa.record_batch({"y": [3, 4]})}
    with pytest.raises(ValueError, match=r'from_arrays: column "x" has a null'):
        jr.from_arrays(tree)
    dataset = jr.from_arrays(tree, fill_null={"x": 0})
    assert listed(dataset) == [{"x": 1, "t": {"y": 3}}, {"x": 0, "t": {"y": 4}}]
    with pytest.raises(TypeError, match=r"fill_null= is for Arrow data"):
        jr.from_arrays({"x": [1]}, fill_null={"x": 0})


def test_a_type_without_an_array_form_names_its_column():
    union = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])
    with pytest.raises(TypeError, match=r'column "u" has the type sparse_union'):
        jr.from_arrays(pa.table({"u": union}))
