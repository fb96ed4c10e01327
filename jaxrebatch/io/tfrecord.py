"""The records of TFRecord files."""

import dataclasses
from typing import Any, final

import numpy as np

from jaxrebatch.elements.blocks import Columns
from jaxrebatch.elements.spec import Spec
from jaxrebatch.elements.tree import Tree
from jaxrebatch.io import frames
from jaxrebatch.io.frames import FOOTER_BYTES, HEADER_BYTES
from jaxrebatch.io.paths import File
from jaxrebatch.io.reader import Place, Reader, Records
from jaxrebatch.io.spans import Span
from jaxrebatch.io.values import byte_strings
from jaxrebatch.io.window import MAX_RECORD_BYTES, Window, window_on
from jaxrebatch.stages.flow import Opening
from jaxrebatch.stages.stage import MAX_LENGTH, Probe

_FRAMING_BYTES = HEADER_BYTES + FOOTER_BYTES
_FAULTS = {
    frames.BAD_LENGTH: "has a length that does not match its checksum",
    frames.BAD_DATA: "has data that does not match its checksum",
}
_CUT = "is cut short by the end of the file"


def with_compression(file: File, compression: str | None) -> File:
    if compression == "infer":
        return file
    return dataclasses.replace(file, compression=None if compression == "none" else compression)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReadTFRecord(Reader):
    name = "read_tfrecord"

    def format_arguments(self) -> dict[str, Any]:
        return {}  # A file can be read with only one compression.

    def spec(self, probe: Probe) -> Tree:
        return Spec((), object)

    def records(self, file: File, span: Span, place: Place, at: Opening) -> Records:
        start, stop = (0, MAX_LENGTH) if span.is_whole else span.within(file.size)
        with window_on(file) as window:
            # Nothing marks the start of a frame, so a span is reached from frame to frame.
            window.seek(place.offset or 0)
            while window.offset < stop:
                data, offset = window.data, window.offset
                bounds = np.empty(len(data) // _FRAMING_BYTES + 1, np.int64)
                count, fault = frames.scan(
                    np.frombuffer(data, np.uint8), start - offset, stop - offset, bounds[1:]
                )
                bounds[0], bounds = 0, bounds[: count + 1]
                if count:
                    own = bounds[bounds[:-1].searchsorted(start - offset) :]
                    column = byte_strings(data, own[:-1] + HEADER_BYTES, own[1:] - FOOTER_BYTES)
                    yield Columns.of(column, len(column)), own[1:] + offset
                    window.consume(int(bounds[-1]), count)
                if fault != frames.INCOMPLETE:
                    raise _damaged(window, _FAULTS[fault])
                if window.offset < stop and not _read_on(window, start, at.wanted):
                    return


def _read_on(window: Window, start: int, wanted: int) -> bool:
    """Reads more of the incomplete frame that is next, or hops over it if it is before `start`."""
    if len(window.data) >= HEADER_BYTES:
        length = int.from_bytes(window.data[:8], "little")
        end = window.offset + length + _FRAMING_BYTES
        if window.file.compression is None and end > window.file.size:
            raise _damaged(window, f"of {length} bytes {_CUT}")
        if length > MAX_RECORD_BYTES:
            raise ValueError(
                f"the record at offset {window.offset} of {window.file.url} has {length} bytes, "
                f"past the limit of {MAX_RECORD_BYTES}. Write smaller records."
            )
        if window.offset < start:
            window.seek(end)
            wanted = wanted if length < 1 << 15 else 0  # Of a long record, the header will do.
    if window.extend(wanted):
        return True
    if window.data:
        raise _damaged(window, _CUT)
    return False


def _damaged(window: Window, problem: str) -> ValueError:
    remedy = "The file is damaged: replace it."
    if not window.offset:
        remedy = (
            'If the file is compressed, pass compression="gzip" or "zlib". Otherwise it is damaged '
            "or not a TFRecord file: replace it."
        )
    return ValueError(
        f"the record at offset {window.offset} of {window.file.url} {problem}. {remedy}"
    )
