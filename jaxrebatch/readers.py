"""The functions that start a dataset from files."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jaxrebatch.dataset import Dataset
from jaxrebatch.io.arrow import Converter, pyarrow
from jaxrebatch.io.fixed_length import ReadFixedLength
from jaxrebatch.io.parquet import ReadParquet
from jaxrebatch.io.paths import File, Paths, describe, find_files
from jaxrebatch.io.reader import ListFiles
from jaxrebatch.io.text import ReadText, checked_encoding
from jaxrebatch.io.values import objects
from jaxrebatch.io.window import MAX_RECORD_BYTES
from jaxrebatch.stages import checks


def list_files(pattern: Paths) -> Dataset:
    """The paths of the files that a path, a glob or a list of them names, as an indexed dataset.

    Any URL that fsspec knows will do. A path that exists is taken literally. The matches of a glob
    are sorted, and as in a shell they leave out hidden files. All readers take paths in this way.

    >>> import fsspec
    >>> fsspec.filesystem("memory").pipe({"/logs/b.txt": b"3", "/logs/a.txt": b"1\\n2"})
    >>> files = jr.list_files("memory://logs/*.txt")
    >>> list(files)
    ['memory://logs/a.txt', 'memory://logs/b.txt']
    >>> list(files.interleave(jr.read_text, 2))
    ['1', '3', '2']
    """
    files = _files("list_files", pattern)
    return Dataset(ListFiles((), objects([file.url for file in files]), describe(files)))


def read_text(paths: Paths, *, skip_lines: int = 0, encoding: str = "utf-8-sig") -> Dataset:
    """A `str` for each line, without its LF, CRLF or CR, and without a byte-order mark.

    `skip_lines` are left out at the start of each file. A suffix such as `.gz` names a compression.

    >>> import fsspec
    >>> fsspec.filesystem("memory").pipe("/pets.csv", b"name,legs\\r\\ncat,4\\r\\nhen,2")
    >>> list(jr.read_text("memory://pets.csv", skip_lines=1))
    ['cat,4', 'hen,2']
    """
    skipped = checks.integer("read_text", "skip_lines", skip_lines, least=0)
    codec = checked_encoding(encoding)
    return Dataset(ReadText((), _files("read_text", paths), skipped, codec))


def read_fixed_length(
    paths: Paths, record_bytes: int, *, header_bytes: int = 0, footer_bytes: int = 0
) -> Dataset:
    """A uint8 array for each `record_bytes` between a file's header and footer.

    The dataset is indexed, so it has a length and a full shuffle, unless a file is compressed.

    >>> import fsspec
    >>> fsspec.filesystem("memory").pipe("/pairs.bin", bytes([9, 1, 2, 3, 4]))
    >>> jr.read_fixed_length("memory://pairs.bin", 2, header_bytes=1)[1]
    array([3, 4], dtype=uint8)
    """
    name = "read_fixed_length"
    if (size := checks.integer(name, "record_bytes", record_bytes, least=1)) > MAX_RECORD_BYTES:
        raise ValueError(f"{name}: record_bytes is {size}. Give {MAX_RECORD_BYTES} or less.")
    header = checks.integer(name, "header_bytes", header_bytes, least=0)
    footer = checks.integer(name, "footer_bytes", footer_bytes, least=0)
    return Dataset(ReadFixedLength((), _files(name, paths), size, header, footer))


def read_tfrecord(
    paths: Paths, *, compression: Literal["infer", "none", "gzip", "zlib"] | None = "infer"
) -> Dataset:
    """The `bytes` of each record of TFRecord files. `Dataset.parse_example` decodes them.

    Both checksums of every record are verified. `"infer"` takes the compression from the suffix.

    >>> import fsspec
    >>> record = bytes.fromhex("020000000000000078270b34") + b"hi" + bytes.fromhex("13d60856")
    >>> fsspec.filesystem("memory").pipe("/one.tfrecord", record)
    >>> list(jr.read_tfrecord("memory://one.tfrecord"))
    [b'hi']
    """
    from jaxrebatch.io.tfrecord import ReadTFRecord, with_compression  # It imports Numba.

    name = "read_tfrecord"
    if compression is not None:
        checks.choice(name, "compression", compression, ["infer", "none", "gzip", "zlib"])
    files = tuple(with_compression(file, compression) for file in _files(name, paths))
    return Dataset(ReadTFRecord((), files))


def read_parquet(
    paths: Paths,
    *,
    columns: str | Sequence[str] | None = None,
    fill_null: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dict for each row of Parquet files, with all their columns or those named in `columns`.

    Lists are ragged, fixed-size lists are dense, and structs are dicts. A null string is `None`.
    Any other null is an error, unless `fill_null` maps the column's path to a value.

    >>> import fsspec, pyarrow, pyarrow.parquet
    >>> with fsspec.open("memory://rows.parquet", "wb") as file:
    ...     pyarrow.parquet.write_table(pyarrow.table({"ids": [[1, 2], [3]], "n": [7, None]}), file)
    >>> list(jr.read_parquet("memory://rows.parquet", fill_null={"n": -1}).batch(2))
    [{'ids': Ragged([[1, 2], [3]], dtype=int64), 'n': array([ 7, -1])}]
    """
    name = "read_parquet"
    pyarrow()
    if isinstance(chosen := checks.paths(name, "columns", columns), bool) or chosen == ():
        raise ValueError(
            f"{name}: columns is {columns!r}. Give one or more names, or None for all."
        )
    with checks.naming(name):
        converter = Converter.checked(fill_null)
    # Parquet compresses its own pages, whatever the file is called.
    files = tuple(dataclasses.replace(file, compression=None) for file in _files(name, paths))
    return Dataset(ReadParquet((), files, chosen and tuple(dict.fromkeys(chosen)), converter))


def _files(stage: str, paths: Paths) -> tuple[File, ...]:
    if isinstance(paths, Dataset):  # It may be endless, or have a new order in each epoch.
        raise TypeError(
            f"{stage}: got a Dataset as the paths. Give the reader to its flat_map or interleave."
        )
    return find_files(stage, paths)
