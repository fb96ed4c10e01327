"""What all readers share: going from file to file, the state, and division."""

import abc
import contextlib
import dataclasses
from collections.abc import Generator, Iterable
from functools import cached_property
from typing import Any, NamedTuple, Self, final

from jaxrebatch.elements.arrays import Array, Index
from jaxrebatch.elements.blocks import Columns
from jaxrebatch.elements.spec import Spec
from jaxrebatch.elements.tree import Tree
from jaxrebatch.io.paths import File, describe
from jaxrebatch.io.spans import Span, balanced_spans
from jaxrebatch.stages import checks
from jaxrebatch.stages.batching import Length
from jaxrebatch.stages.flow import Marks, Opening, Outcome, Pending, Rows, Run, Stream
from jaxrebatch.stages.randomness import Epoch
from jaxrebatch.stages.stage import Probe, Share, Stage, Verbatim

# Below this, compressed sizes say little of the records, and reading them all costs little.
SMALL_BYTES = 1 << 20

# Runs of records, with the offset that follows each record.
type Records = Generator[tuple[Columns, Index]]


class Place(NamedTuple):
    """Where reading goes on in a span."""

    offset: int | None = None  # None at its start.
    record: int = 0  # How many of its records come before.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Reader(Stage):
    """The records of one file after another. A format says how to read a span of one file."""

    files: tuple[File, ...]
    _: dataclasses.KW_ONLY
    shards: tuple[Share, ...] = ()  # The divisions that have left only `files`.
    share: Share | None = None  # The division that is made in each repetition.
    share_weights: tuple[int, ...] | None = None  # Without them, it deals whole files.

    @abc.abstractmethod
    def records(self, file: File, span: Span, place: Place, at: Opening) -> Records:
        """The records that start in `span`, which is whole if the file is compressed."""

    @abc.abstractmethod
    def format_arguments(self) -> dict[str, Any]: ...

    @cached_property
    def weights(self) -> tuple[int, ...]:
        """For each file, a number in proportion to its records."""
        return tuple(file.size for file in self.files)

    def arguments(self) -> dict[str, Any]:
        shares = [*self.shards, *filter(None, [self.share])]
        parts = Verbatim(" then ".join(f"{share.index} of {share.count}" for share in shares))
        return (
            {"files": self._described}
            | self.format_arguments()
            | ({"part": parts} if parts else {})
        )

    @cached_property
    def _described(self) -> Verbatim:
        return describe(self.files)

    @cached_property
    def length(self) -> Length:
        return None

    @cached_property
    def indexed(self) -> bool:
        return False

    @cached_property
    def varies(self) -> bool:
        return self.share is not None and self.share.rotates

    @cached_property
    def rotation(self) -> int:
        return 1 if self.share is None else self.share.count

    def divided(self, share: Share, *, whole_files: bool) -> Self | None:
        if share.count == 1:
            return self
        if self.share is not None or (whole_files and len(self.files) < share.count):
            return None
        if whole_files and not share.rotates:
            files = self.files[share.index :: share.count]
            return dataclasses.replace(self, files=files, shards=(*self.shards, share))
        if whole_files:
            return dataclasses.replace(self, share=share)
        is_small = len(self.files) == 1 or sum(file.size for file in self.files) < SMALL_BYTES
        if is_small and any(file.compression for file in self.files):
            return None
        return dataclasses.replace(self, share=share, share_weights=self.weights)

    def _spans(self, epoch: Epoch, first: int) -> Iterable[Span]:
        """What to read in this repetition, from file `first` on."""
        if self.share is None:
            return map(Span, range(first, len(self.files)))
        part, count = self.share.part(epoch), self.share.count
        if self.share_weights is None:
            spans = list(map(Span, range(part, len(self.files), count)))
        else:
            kinds = [file.compression for file in self.files]
            spans = balanced_spans(self.share_weights, kinds, part, count)
        return [span for span in spans if span.number >= first]

    def stream(self, at: Opening) -> Stream:
        saved = at.state.get("file")
        with checks.naming(self.name):
            for span in self._spans(at.epoch, saved or 0):
                resumes = span.number == saved
                place = Place(at.state["offset"], at.state["record"]) if resumes else Place()
                yield from self._stream_span(span, place, at)

    def _stream_span(self, span: Span, place: Place, at: Opening) -> Stream:
        file, record = self.files[span.number], place.record
        deals = file.compression is not None and not span.is_whole
        runs = self.records(file, Span(span.number) if deals else span, place, at)
        with contextlib.closing(runs):
            for block, offsets in runs:
                kept = span.dealt(record, len(block)) if deals else range(len(block))
                marks = _marks(span.number, offsets, record, kept)
                record += len(block)
                yield block if isinstance(kept, range) else block.take(kept), marks


def _marks(file: int, offsets: Index, first: int, kept: Index | range) -> Marks:
    def state(k: int) -> dict[str, Any]:
        last = int(kept[k - 1])
        return {"file": file, "offset": int(offsets[last]), "record": first + last + 1}

    return state


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ListFiles(Stage):
    urls: Array
    described: Verbatim

    name = "list_files"
    lists_files = True

    def arguments(self) -> dict[str, Any]:
        return {"files": self.described}

    @cached_property
    def length(self) -> Length:
        return len(self.urls)

    def spec(self, probe: Probe) -> Tree:
        return Spec((), object)

    def read(self, run: Run, rows: Rows) -> Pending:
        return Pending(lambda: Outcome(Columns.of(self.urls[rows.index], len(rows))))
