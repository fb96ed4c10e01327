"""Writing files of each format, without the code that reads them."""

import contextlib
import gzip
import struct
import zlib
from typing import NamedTuple
from unittest import mock

import fsspec
import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq
from helpers import plain

import jaxrebatch as jr
from jaxrebatch.io import parquet, reader, window
from jaxrebatch.io.paths import File

COMPRESS = {"": bytes, ".gz": gzip.compress, ".zlib": zlib.compress}


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + checksum(struct.pack("<Q", length))


def framed(records):
    return b"".join(header(len(record)) + record + checksum(record) for record in records)


def parquet_bytes(columns, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, **options)
    return sink.getvalue().to_pybytes()


def write(path, data):
    with fsspec.open(str(path), "wb") as file:
        file.write(data)
    return path


class Format(NamedTuple):
    """A way to store numbered records, and to get the numbers back."""

    suffix: str
    encode: object
    read: object
    number: object

    def write(self, folder, counts):
        """Files with these `counts` of records, numbered from 0. Returns their pattern."""
        first = 0
        for place, count in enumerate(counts):
            data = COMPRESS[self.suffix](self.encode(range(first, first + count)))
            write(f"{folder}/part{place:03}{self.suffix}", data)
            first += count
        return f"{folder}/part*"

    def numbers(self, elements):
        return [self.number(plain(element)) for element in elements]


def _text(suffix, encoding, newline):
    def encode(numbers):
        return newline.join(["title", *(f"{n:06} é" for n in numbers)]).encode(encoding)

    def read(paths):
        return jr.read_text(paths, skip_lines=1, encoding=encoding)

    return Format(suffix, encode, read, lambda line: int(line.removesuffix(" é")))


def _fixed(suffix):
    return Format(
        suffix,
        lambda numbers: b"head" + b"".join(n.to_bytes(5) for n in numbers) + b"footer",
        lambda paths: jr.read_fixed_length(paths, 5, header_bytes=4, footer_bytes=6),
        int.from_bytes,
    )


def _tfrecord(suffix):
    return Format(suffix, lambda ns: framed(b"%06d" % n for n in ns), jr.read_tfrecord, int)


def _rows(numbers):
    ids = pa.array([[n] * (n % 3) for n in numbers], pa.list_(pa.int32()))
    return parquet_bytes({"n": pa.array(numbers, pa.int64()), "ids": ids}, row_group_size=7)


FORMATS = {
    "text": _text("", "utf-8-sig", "\r\n"),
    "text in UTF-16": _text("", "utf-16", "\n"),
    "text, gzip": _text(".gz", "utf-8", "\n"),
    "fixed": _fixed(""),
    "fixed, gzip": _fixed(".gz"),
    "tfrecord": _tfrecord(""),
    "tfrecord, zlib": _tfrecord(".zlib"),
    "parquet": Format("", _rows, jr.read_parquet, lambda row: row["n"]),
}


@contextlib.contextmanager
def small_reads(size=7):
    """Has small files take the paths that large ones do."""
    with (
        mock.patch.multiple(window, LEAST_READ=size, _PIECE=size),
        mock.patch.multiple(parquet, FIRST_ROWS=2, LEAST_ROWS=1),
        mock.patch.object(reader, "SMALL_BYTES", 0),
    ):
        yield


@contextlib.contextmanager
def bytes_read():
    """Maps the name of each local file that is opened to the bytes that are read from it."""
    counts, real_open = {}, File.open

    def counted(name, read):
        def counting(*size):
            counts[name] += len(data := read(*size))
            return data

        return counting

    def open_counting(file, **options):
        handle, name = real_open(file, **options), file.path.rpartition("/")[2]
        counts.setdefault(name, 0)
        handle.read = counted(name, handle.read)
        return handle

    with mock.patch.object(File, "open", open_counting):
        yield counts
