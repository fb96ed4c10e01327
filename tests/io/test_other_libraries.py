"""Other people's sources and files, on the real libraries."""

import dataclasses
import tracemalloc
import warnings
from unittest import mock

import numpy as np
import pytest
from helpers import listed

import jaxrebatch as jr


def library(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # What they warn of on import is not ours to mend.
        return pytest.importorskip(name)


def assert_reads(source, rows):
    """Checks that `source` gives `rows`, in any order and from any step."""

    def pipeline(dataset):
        return dataset.shuffle(seed=3).repeat(2).batch(8)

    assert listed(jr.from_source(source)) == rows
    assert listed(pipeline(jr.from_source(source))) == listed(pipeline(jr.from_elements(rows)))
    assert listed(pipeline(jr.from_source(source, workers=2))) == listed(
        pipeline(jr.from_elements(rows))
    )
    jr.testing.assert_resumable(pipeline(jr.from_source(source)))


def assert_reads_in_batches(source, owner=None):
    owner = owner or type(source)
    with mock.patch.object(
        owner, "__getitems__", autospec=True, side_effect=owner.__getitems__
    ) as spy:
        next(iter(jr.from_source(source).batch(16)))
    assert len(spy.call_args_list[0].args[1]) >= 16


@pytest.mark.peers
@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_a_hugging_face_dataset(form):
    rows = [{"n": n, "text": f"row {n}", "pair": [n, -n]} for n in range(20)]
    if form == "torch":
        library("torch")
    source = library("datasets").Dataset.from_list(rows).with_format(form)
    if form != "torch":
        assert_reads(source, rows)
    assert listed(jr.from_source(source).batch(8).unbatch()) == rows
    assert_reads_in_batches(source)


@pytest.mark.peers
def test_parquet_as_hugging_face_writes_it(tmp_path):
    datasets = library("datasets")
    features = datasets.Features(
        {"label": datasets.ClassLabel(names=["a", "b"]), "grid": datasets.Array2D((1, 2), "int32")}
    )
    rows = [{"label": n % 2, "grid": [[n, -n]]} for n in range(5)]
    source = datasets.Dataset.from_list(rows, features)
    source.to_parquet(tmp_path / "a.parquet")
    assert listed(jr.read_parquet(tmp_path / "a.parquet")) == rows
    assert listed(jr.from_arrays(source.data.table)) == rows


@pytest.mark.peers
def test_a_pytorch_dataset_and_a_subset():
    torch = library("torch")

    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, n):
            return {"n": n, "square": n * n}

        def __getitems__(self, numbers):
            return [self[n] for n in numbers]

    subset = torch.utils.data.Subset(Squares(), range(39, 0, -2))
    assert_reads(subset, [{"n": n, "square": n * n} for n in range(39, 0, -2)])
    assert_reads_in_batches(subset, Squares)
    tensors = torch.utils.data.TensorDataset(torch.eye(3), torch.arange(3))
    x, y = next(iter(jr.from_source(torch.utils.data.Subset(tensors, [2, 0])).batch(2)))
    assert (x.dtype, x.tolist(), y.tolist()) == (np.float32, [[0, 0, 1], [1, 0, 0]], [2, 0])


@pytest.mark.peers
def test_an_array_record_source(tmp_path):
    writers = library("array_record.python.array_record_module")
    sources = library("array_record.python.array_record_data_source")
    rows = [b"%d\0" % n for n in range(20)]
    for name, records in (("a", rows[:7]), ("b", rows[7:])):
        writer = writers.ArrayRecordWriter(str(tmp_path / name), "group_size:1")
        for record in records:
            writer.write(record)
        writer.close()
    with sources.ArrayRecordDataSource([str(tmp_path / name) for name in "ab"]) as source:
        assert_reads(source, rows)
        assert_reads_in_batches(source)


@pytest.mark.peers
def test_a_grain_map_dataset():
    source = library("grain").MapDataset.range(20).shuffle(seed=1).map(lambda n: {"n": n})
    assert_reads(source, [source[n] for n in range(20)])


@pytest.mark.peers
@pytest.mark.parametrize("compression", ["none", "gzip", "zlib"])
def test_examples_as_tensorflow_writes_and_parses_them(tmp_path, compression):
    tf, path = library("tensorflow"), str(tmp_path / "a")
    codec = compression.upper().replace("NONE", "")
    with tf.io.TFRecordWriter(path, codec) as writer:
        for n in range(50):
            record = tf.train.Example()
            record.features.feature["x"].float_list.value.extend([n / 3, -n])
            record.features.feature["ids"].int64_list.value.extend(range(-n, 0, 7))
            record.features.feature["name"].bytes_list.value.append(bytes(n))
            writer.write(record.SerializeToString())
    ours = {"x": jr.Spec((2,), "f4"), "ids": jr.Spec((None,), "i8"), "name": jr.Spec((), bytes)}
    theirs = {
        "x": tf.io.FixedLenFeature((2,), tf.float32),
        "ids": tf.io.RaggedFeature(tf.int64),
        "name": tf.io.FixedLenFeature((), tf.string),
    }
    expected = tf.io.parse_example(
        next(iter(tf.data.TFRecordDataset(path, codec).batch(50))), theirs
    )
    (batch,) = listed(jr.read_tfrecord(path, compression=compression).parse_example(ours).batch(50))
    assert batch == {
        name: column.numpy().tolist() for name, column in expected.items() if name != "ids"
    } | {"ids": expected["ids"].to_list()}


@pytest.mark.parametrize("make", [jr.from_source, jr.from_arrays])
def test_a_memmap_larger_than_any_buffer(tmp_path, make):
    rows = np.memmap(tmp_path / "sparse", np.int32, "w+", shape=(2**28, 16))  # 16 GiB of holes.
    rows[-1] = 7
    tracemalloc.start()
    try:
        dataset = make(rows)
        assert next(iter(dataset.shuffle().batch(32))).shape == (32, 16)
        last = next(iter(dataset.skip(2**28 - 2).batch(2)))
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    assert last.tolist() == [[0] * 16, [7] * 16] and not np.shares_memory(last, rows)


@dataclasses.dataclass
class Holder:
    parts: dict


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: Holder({"x": x})], ids=["bare", "held"])
def test_a_row_of_a_tensor_is_copied_without_the_rest_of_it(wrap):
    whole = library("torch").zeros(1000, 4)
    record = jr.from_source([wrap(row) for row in whole])[3]
    row = record.parts["x"] if isinstance(record, Holder) else record
    assert row.untyped_storage().nbytes() == 16
    row += 1
    assert not whole.any()


def test_a_function_may_reuse_its_tensor():
    buffer = library("torch").zeros(2)
    dataset = jr.range(4).map(lambda n: buffer.fill_(int(n)))
    expected = [[n, n] for n in range(4)]
    assert [row.tolist() for row in list(dataset)] == expected
    assert listed(dataset.batch(4)) == [expected]


def test_a_slice_of_an_arrow_array_is_not_copied_with_the_rest_of_it():
    whole = library("pyarrow").array(np.arange(1000))
    part = jr.from_source([whole[3:5]])[0]
    assert part.to_pylist() == [3, 4] and part.buffers()[1].address == whole.buffers()[1].address
