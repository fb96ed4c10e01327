"""Moving through the decompressed bytes of a file."""

import contextlib
import zipfile
import zlib
from collections.abc import Generator, Iterator
from typing import Any, final

from jaxrebatch.extras import require
from jaxrebatch.io.paths import File

MAX_RECORD_BYTES = 1 << 30
LEAST_READ = 1 << 15
_MOST_READ = 1 << 20  # The records of a larger read no longer fit in the processor's cache.
_PIECE = 1 << 16


@final
class Window:
    """Holds `data`, the bytes from `offset` on that have been read and not yet consumed."""

    def __init__(self, file: File, handle: Any, pieces: Iterator[bytes] | None) -> None:
        self.file = file
        self.data = b""
        self.offset = 0
        self._handle, self._pieces = handle, pieces
        self._record_bytes = 0
        self._failure: Exception | None = None

    def extend(self, records: int) -> bool:
        """Reads on, for about that many records. Returns False if nothing is left.

        A fault is raised only once the bytes before it have been offered.
        """
        # Doubling keeps the cost of a long record linear, whatever length it claims to have.
        size = max(min(records * self._record_bytes, _MOST_READ), LEAST_READ, len(self.data))
        more = self._read(size) if self._pieces is None else self._decompress(self._pieces, size)
        self.data += more
        return bool(more)

    def consume(self, size: int, records: int = 0) -> None:
        self.data, self.offset = self.data[size:], self.offset + size
        if records:
            self._record_bytes = size // records + 1

    def seek(self, offset: int) -> None:
        """Moves forward to `offset`, or to the end if that comes first."""
        if self._pieces is None and offset > self.offset + len(self.data):
            self.data, self.offset = b"", min(offset, self.file.size)
        while offset > self.offset + len(self.data):
            self.consume(len(self.data))
            if not self.extend(0):
                return
        self.consume(offset - self.offset)

    def _read(self, size: int) -> bytes:
        start = self.offset + len(self.data)
        if not (size := min(size, self.file.size - start)):
            return b""
        self._handle.seek(start)
        if not (data := self._handle.read(size)):
            raise self.file.changed()
        return bytes(data)

    def _decompress(self, pieces: Iterator[bytes], size: int) -> bytes:
        parts = []
        try:
            while size > 0 and (piece := next(pieces, b"")):
                parts.append(piece)
                size -= len(piece)
        except Exception as error:  # Each codec has its own types.
            self._failure = error
        if self._failure is None or parts:
            return b"".join(parts)
        if isinstance(self._failure, OSError) and self._failure.errno is not None:
            raise self._failure  # The storage failed, not the file.
        raise ValueError(
            f"{self.file.url} cannot be read as {self.file.compression} past offset "
            f"{self.offset + len(self.data)} of its contents: {self._failure}. Replace the file if "
            "it is cut or damaged, or else correct the suffix or argument that names its compression."
        ) from self._failure


@contextlib.contextmanager
def window_on(file: File) -> Iterator[Window]:
    with file.open() as handle:
        if file.compression is None:
            yield Window(file, handle, None)
            return
        with contextlib.closing(_decompressed(file, handle, _codec(file))) as pieces:
            yield Window(file, handle, pieces)


def _codec(file: File) -> Any:
    """What wraps a file object so as to decompress it."""
    try:
        if file.compression == "zstd":  # fsspec may use `zstandard`, which misses a cut.
            from compression.zstd import ZstdFile

            return ZstdFile
        codecs = require("fsspec.compression", "files").compr
        return None if file.compression == "zlib" else codecs[file.compression]
    except ImportError, KeyError:
        remedy = f"run: pip install {file.compression}"
        if file.compression == "zstd":
            remedy = "use a Python that was built with zstd."
        raise ImportError(f"{file.url} is compressed. To read it, {remedy}") from None


def _decompressed(file: File, handle: Any, codec: Any) -> Generator[bytes]:
    if not file.size:
        raise EOFError("the file has no bytes")
    if file.compression == "zlib":
        yield from _inflated(handle)
        return
    if file.compression == "zip" and len(names := zipfile.ZipFile(handle).namelist()) != 1:
        # fsspec would read the first member and pass over the others.
        raise ValueError(f"it has {len(names)} members, which 'zip://*::{file.url}' would read")
    with codec(handle, mode="r") as contents:
        # `read` would lose what it had decompressed before a fault.
        while piece := contents.read1(_PIECE):
            yield piece


def _inflated(handle: Any) -> Iterator[bytes]:
    """The contents of zlib streams, for which fsspec has no codec."""
    pending = handle.read(_PIECE)
    while pending:
        inflater = zlib.decompressobj()
        while not inflater.eof:
            piece = inflater.decompress(pending, _PIECE)
            pending = inflater.unused_data or inflater.unconsumed_tail or handle.read(_PIECE)
            if piece:
                yield piece
            elif not pending and not inflater.eof:
                raise EOFError("the file ends before its stream does")
