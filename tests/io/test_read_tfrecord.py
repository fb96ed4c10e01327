import gzip
import zlib

import numpy as np
import pytest
from file_helpers import bytes_read, framed, header, small_reads, write
from helpers import until_error

import jaxrebatch as jr
from jaxrebatch.stages.stage import Share

RECORDS = [b"first", b"", b"ends in NULs\0\0", bytes(range(20))]
STARTS = np.cumsum([0] + [len(record) + 16 for record in RECORDS])
CODECS = {"gzip": gzip.compress, "zlib": zlib.compress}


def test_records_of_every_length(tmp_path):
    records = [np.random.default_rng(n).bytes(n) for n in [*range(70), 5_000_000, 3]]
    records += [bytes([n % 256, 0] * (n % 3)) for n in range(100_000)]
    assert list(jr.read_tfrecord(write(tmp_path / "a", framed(records)))) == records


@pytest.mark.parametrize("read_size", [5, 1000])
def test_a_flipped_byte_anywhere_raises_after_the_records_before_it(tmp_path, read_size):
    for offset in range(STARTS[-1]):
        data = bytearray(framed(RECORDS))
        data[offset] ^= 1 << offset % 8
        with small_reads(read_size):
            records, error = until_error(jr.read_tfrecord(path := write(tmp_path / "a", data)))
        damaged = STARTS.searchsorted(offset, "right") - 1
        assert records == RECORDS[:damaged]
        assert f"read_tfrecord: the record at offset {STARTS[damaged]} of {path} " in str(error)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_cut_inside_a_record_raises_after_the_records_before_it(tmp_path, compression):
    for size in set(range(STARTS[-1])) - set(STARTS):
        path = write(tmp_path / "a", CODECS.get(compression, bytes)(framed(RECORDS)[:size]))
        records, error = until_error(jr.read_tfrecord(path, compression=compression))
        whole = STARTS.searchsorted(size) - 1
        assert records == RECORDS[:whole]
        assert f"offset {STARTS[whole]} of {path}" in str(error) and "cut short" in str(error)


@pytest.mark.parametrize("compression", CODECS)
def test_a_compressed_file_that_is_cut_or_flipped_gives_no_wrong_record(tmp_path, compression):
    data = CODECS[compression](framed(RECORDS))
    flipped = [data[:n] + bytes([data[n] ^ 16]) + data[n + 1 :] for n in range(10, len(data) - 9)]
    for damaged in flipped + [data[:size] for size in range(len(data))]:
        path = write(tmp_path / "a", damaged)
        records, error = until_error(jr.read_tfrecord(path, compression=compression))
        assert records == RECORDS[: len(records)]
        assert str(path) in str(error) and "offset" in str(error)
    assert records == RECORDS  # Only the last byte is missing.


@pytest.mark.parametrize("compression", CODECS)
@pytest.mark.parametrize("records", [RECORDS, []])
def test_a_compressed_file_read_as_plain_says_what_to_pass(tmp_path, compression, records):
    path = write(tmp_path / "a.tfrecord", CODECS[compression](framed(records)) * 2)
    with pytest.raises(ValueError, match=f'pass compression=.*"{compression}"'):
        list(jr.read_tfrecord(path))
    assert list(jr.read_tfrecord(path, compression=compression)) == records * 2


def test_the_argument_overrides_the_suffix(tmp_path):
    path = write(tmp_path / "a.gz", framed(RECORDS))
    with pytest.raises(ValueError, match=r"a\.gz cannot be read as gzip"):
        list(jr.read_tfrecord(path))
    for compression in (None, "none"):
        assert list(jr.read_tfrecord(path, compression=compression)) == RECORDS
    with pytest.raises(ValueError, match=r"compression is 'GZIP'"):
        jr.read_tfrecord(path, compression="GZIP")


@pytest.mark.parametrize("length", [2**29, 2**31, 2**32, 2**63, 2**64 - 16, 2**64 - 1])
def test_a_huge_length_is_refused_without_reading_on(tmp_path, length):
    data = framed([b"ok"]) + header(length) + bytes(1_000_000)
    with bytes_read() as counts:
        records, error = until_error(jr.read_tfrecord(write(tmp_path / "a", data)))
    assert records == [b"ok"] and f"of {length} bytes is cut short" in str(error)
    assert counts["a"] < 100_000
    records, error = until_error(jr.read_tfrecord(write(tmp_path / "a.gz", gzip.compress(data))))
    assert records == [b"ok"]
    assert ("past the limit" if length > 2**30 else "cut short") in str(error)


def test_a_lane_hops_over_long_records_and_is_not_misled_by_frames_inside_them(tmp_path):
    records = [framed([bytes([n]) * 1000] * 300) for n in range(8)]
    plan = jr.read_tfrecord(write(tmp_path / "a", framed(records))).plan
    with bytes_read() as counts:
        assert list(jr.Dataset(plan.divided(Share(2, 3), whole_files=False))) == records[6:]
    assert counts["a"] < 3 * len(records[0])
