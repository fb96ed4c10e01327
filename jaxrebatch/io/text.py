"""Lines of text. They are found among the bytes, so that a position is an offset to seek to."""

import codecs
import dataclasses
import re
from typing import Any, final

import numpy as np

from jaxrebatch.elements.arrays import Index
from jaxrebatch.elements.blocks import Columns
from jaxrebatch.elements.spec import Spec
from jaxrebatch.elements.tree import Tree
from jaxrebatch.io.paths import File
from jaxrebatch.io.reader import Place, Reader, Records
from jaxrebatch.io.spans import Span
from jaxrebatch.io.values import objects
from jaxrebatch.io.window import MAX_RECORD_BYTES, Window, window_on
from jaxrebatch.stages.flow import Opening
from jaxrebatch.stages.stage import MAX_LENGTH, Probe

_BYTE_ORDER_MARK = "\ufeff"
# Such text can decode without an error, to lines full of NULs.
_WIDE_START = re.compile(rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|([^\0]\0){2}|(\0[^\0]){2}")
# In these, what a byte means depends on the bytes before it, so no line can be read on its own.
_STATEFUL = ("iso2022", "hz", "utf-7", "unicode-escape", "raw-unicode-escape", "idna", "punycode")


def checked_encoding(encoding: Any) -> str:
    try:
        "\n".encode(encoding)
    except LookupError, TypeError:
        raise ValueError(
            f'read_text: encoding is {encoding!r}. Give the name of one, such as "utf-8" or "cp1252".'
        ) from None
    if (name := codecs.lookup(encoding).name).startswith(_STATEFUL):
        raise ValueError(
            f"read_text: encoding={encoding!r} cannot be decoded from the middle of a file, which "
            "resuming needs. Convert the files to UTF-8."
        )
    return name.removesuffix("-sig")  # The mark is dropped in every encoding.


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReadText(Reader):
    skip_lines: int
    encoding: str

    name = "read_text"

    def format_arguments(self) -> dict[str, Any]:
        skipping = {"skip_lines": self.skip_lines} if self.skip_lines else {}
        return skipping | {"encoding": self.encoding}

    def spec(self, probe: Probe) -> Tree:
        return Spec((), object)

    def records(self, file: File, span: Span, place: Place, at: Opening) -> Records:
        with window_on(file) as window:
            lines = _Lines(window, self.encoding)
            if place.offset is None or not span.is_whole:
                lines.skip(self.skip_lines)
            start, stop = (window.offset, MAX_LENGTH) if span.is_whole else lines.bounds(span)
            if place.offset is not None:
                window.seek(place.offset)
            elif start > window.offset:  # The line that is under way belongs to the span before.
                window.seek(start - lines.width)
                lines.skip(1)
            number = self.skip_lines + place.record + 1
            while window.offset < stop and len(ends := lines.next_ends(at.wanted)):
                ends = ends[: ends.searchsorted(stop - window.offset) + 1]
                texts, error = lines.decode(ends)
                offsets = ends[: len(texts)] + window.offset
                number += len(texts)
                yield Columns.of(objects(texts), len(texts)), offsets
                if error is not None:
                    line = "" if span.start else f"line {number}, "
                    raise ValueError(
                        f"{file.url} is not {self.encoding} at {line}offset "
                        f"{window.offset + error.start}: {error.object[error.start : error.end]!r}, "
                        f'{error.reason}. Pass the encoding= that it was saved in, such as "cp1252" '
                        'or "utf-16". A compressed file needs its suffix, such as .gz.'
                    )
                window.consume(int(ends[-1]), len(ends))


@final
class _Lines:
    """The lines in a window that stands at the start of a file. They end in LF, CRLF or CR."""

    def __init__(self, window: Window, encoding: str) -> None:
        self._window = window
        while len(window.data) < 4 and window.extend(1):
            pass
        self._codec = self._with_byte_order(encoding)
        self.width = len("\n".encode(self._codec))
        if self.width == 1 and _WIDE_START.match(window.data):
            raise ValueError(
                f"{window.file.url} starts as UTF-16 or UTF-32 does, not as {encoding}. Pass the "
                'encoding= that it was saved in: "utf-16" for what Windows calls Unicode text.'
            )
        if window.data.startswith(mark := _BYTE_ORDER_MARK.encode(self._codec, "ignore")):
            window.consume(len(mark))
        self._lf, self._cr = np.frombuffer("\n\r".encode(self._codec), f"u{self.width}")

    def _with_byte_order(self, encoding: str) -> str:
        if encoding not in ("utf-16", "utf-32"):
            return encoding
        orders, data = [f"{encoding}-le", f"{encoding}-be"], self._window.data
        for codec in orders:
            if not data or data.startswith(_BYTE_ORDER_MARK.encode(codec)):
                return codec
        raise ValueError(
            f"{self._window.file.url} lacks the byte-order mark that {encoding} starts with. Pass "
            f"the encoding= that it was saved in, such as one of {orders}."
        )

    def bounds(self, span: Span) -> tuple[int, int]:
        """The offsets of `span` in what is left of the file."""
        body = self._window.offset
        start, stop = span.within(-(-(self._window.file.size - body) // self.width))
        return body + start * self.width, body + stop * self.width

    def skip(self, count: int) -> None:
        while count and len(ends := self.next_ends(count)[:count]):
            self._window.consume(int(ends[-1]), len(ends))
            count -= len(ends)

    def next_ends(self, wanted: int) -> Index:
        """Where the next lines end in the window's data. There is none only at the file's end."""
        window = self._window
        while not len(ends := self._ends()):
            if len(window.data) > MAX_RECORD_BYTES:
                raise ValueError(
                    f"the line at offset {window.offset} of {window.file.url} is past the limit of "
                    f"{MAX_RECORD_BYTES} bytes. Check that the file holds lines of text."
                )
            if not window.extend(wanted):
                return np.array([len(window.data)] if window.data else [], np.int64)
        return ends

    def _ends(self) -> Index:
        data = self._window.data
        units = np.frombuffer(data, self._lf.dtype, len(data) // self.width)
        is_end = units == self._lf
        if b"\r" in data:  # A CR at the very end waits, since an LF may follow.
            is_end[:-1] |= (units[:-1] == self._cr) & ~is_end[1:]
        return (np.flatnonzero(is_end) + 1) * self.width

    def decode(self, ends: Index) -> tuple[list[str], UnicodeDecodeError | None]:
        """The lines that have these `ends`, up to the first that cannot be decoded."""
        try:
            text = self._window.data[: ends[-1] if len(ends) else 0].decode(self._codec)
        except UnicodeDecodeError as error:
            return self.decode(ends[ends <= error.start])[0], error
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        lines = text.split("\n")
        del lines[len(ends) :]
        return lines, None
