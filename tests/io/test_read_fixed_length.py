import gzip

import numpy as np
import pytest
from file_helpers import write
from helpers import listed, until_error

import jaxrebatch as jr
from jaxrebatch.io import fixed_length


@pytest.mark.parametrize("protocol", ["", "memory:/"])
@pytest.mark.parametrize("size", [1, 7, 5000])
def test_any_rows_can_be_read(tmp_path, monkeypatch, protocol, size):
    monkeypatch.setattr(fixed_length, "_STRETCH_BYTES", 300_000)
    rows = np.random.default_rng(0).integers(256, size=(300, size), dtype=np.uint8)
    for name, piece in zip("abc", np.split(rows, [100, 100]), strict=True):
        write(f"{protocol}{tmp_path}/{name}", b"hd" + piece.tobytes() + b"f")
    dataset = jr.read_fixed_length(f"{protocol}{tmp_path}/*", size, header_bytes=2, footer_bytes=1)
    assert (len(dataset), dataset.element_spec) == (300, jr.Spec((size,), np.uint8))
    assert dataset[-1].tolist() == rows[-1].tolist()

    def pipelines(source):
        return [
            source.batch(64),
            source.shuffle().repeat(3).batch(700),
            source.shard(9, 2).batch(5),
        ]

    for ours, expected in zip(pipelines(dataset), pipelines(jr.from_arrays(rows)), strict=True):
        for batch, other in zip(ours, expected, strict=True):
            np.testing.assert_array_equal(batch, other, strict=True)


def test_a_huge_file_is_read_only_where_asked(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.seek(2**36 - 4)
        file.write(b"last")
    dataset = jr.read_fixed_length(tmp_path / "sparse", 4)
    assert (len(dataset), dataset[-1].tobytes()) == (2**34, b"last")
    assert next(iter(dataset.shuffle().batch(100))).shape == (100, 4)


@pytest.mark.parametrize(
    ("size", "header", "footer"), [(3, 0, 0), (2, 1, 0), (1, 6, 5), (5, 15, 0)]
)
def test_a_size_that_does_not_divide_is_an_error(tmp_path, size, header, footer):
    def read(name, data):
        path = write(tmp_path / name, data)
        return jr.read_fixed_length(path, size, header_bytes=header, footer_bytes=footer)

    with pytest.raises(ValueError, match=r"read_fixed_length: .*a holds 10 bytes"):
        read("a", bytes(10))
    rows, error = until_error(read("a.gz", gzip.compress(bytes(10))))
    assert len(rows) == max(0, 10 - header - footer) // size
    assert "a.gz holds 10 bytes" in str(error) and f"record_bytes={size}" in str(error)


def test_a_compressed_file_makes_a_stream(tmp_path):
    paths = [write(tmp_path / "a", b"\1\2"), write(tmp_path / "b.gz", gzip.compress(b"\3\4"))]
    dataset = jr.read_fixed_length(paths, 2)
    assert listed(dataset) == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match=r"read_fixed_length makes it a stream"):
        dataset.shuffle()


@pytest.mark.parametrize(
    "arguments",
    [{"record_bytes": 0}, {"record_bytes": 2**31}, {"header_bytes": -1}, {"footer_bytes": -1}],
)
def test_bad_sizes_are_refused(tmp_path, arguments):
    with pytest.raises(ValueError, match=f"read_fixed_length: {next(iter(arguments))} is"):
        jr.read_fixed_length(write(tmp_path / "a", b""), **{"record_bytes": 1} | arguments)
