"""The rows of Parquet files."""

import bisect
import contextlib
import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.blocks import Columns
from jaxrebatch.elements.ragged import Column, Ragged
from jaxrebatch.elements.spec import spec_of, without_rows
from jaxrebatch.elements.tree import Tree, by_path
from jaxrebatch.extras import require
from jaxrebatch.io.arrow import Converter, pyarrow
from jaxrebatch.io.paths import File
from jaxrebatch.io.reader import Place, Reader, Records
from jaxrebatch.io.spans import Span
from jaxrebatch.stages import checks
from jaxrebatch.stages.flow import Opening
from jaxrebatch.stages.stage import MAX_LENGTH, Probe

FIRST_ROWS = 16
LEAST_ROWS = 1024
_BLOCK_BYTES = 1 << 22
# Each column is read through a buffer, so that memory does not grow with a row group.
_BUFFER_BYTES = 1 << 20
# Lanes are balanced by rows up to this many files. Past it, the footers would take long to read.
COUNTED_FILES = 256


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReadParquet(Reader):
    """The offset of a row is its number in its file."""

    columns: tuple[str, ...] | None
    converter: Converter

    name = "read_parquet"

    def format_arguments(self) -> dict[str, Any]:
        fills = {
            p: x.item() if isinstance(x, np.generic) else x for p, x in self.converter.fills.items()
        }
        given = {"columns": self.columns and list(self.columns), "fill_null": fills}
        return {name: value for name, value in given.items() if value}

    def spec(self, probe: Probe) -> Tree:
        return self._first_specs

    @cached_property
    def _first_specs(self) -> Tree:
        with checks.naming(self.name), _opened(self.files[0]) as source:
            return self._specs(self.files[0], source)

    @cached_property
    def weights(self) -> tuple[int, ...]:
        def count(file: File) -> int:
            with checks.naming(self.name), _opened(file) as source:
                return int(source.metadata.num_rows)

        return tuple(count(f) if len(self.files) <= COUNTED_FILES else f.size for f in self.files)

    def _specs(self, file: File, source: Any) -> Tree:
        pa, schema = pyarrow(), source.schema_arrow
        if missing := set(self.columns or ()) - set(schema.names):
            raise ValueError(
                f'{file.url} has no column "{min(missing)}". Use some of {schema.names}.'
            )
        fields = [field for field in schema if self.columns is None or field.name in self.columns]
        empty = pa.record_batch([pa.nulls(0, field.type) for field in fields], pa.schema(fields))
        with checks.naming(file.url):
            columns = self.converter.table(empty)
            self.converter.check_names(columns)
        return jax.tree.map(without_rows, spec_of(columns))

    def _check_specs(self, file: File, source: Any) -> None:
        specs = by_path(self._specs(file, source))
        first = specs if file is self.files[0] else by_path(self._first_specs)
        for path in sorted(specs.keys() | first.keys()):
            if specs.get(path) != first.get(path):
                raise ValueError(
                    f'column "{path}" is {specs.get(path, "missing")} in {file.url}, but '
                    f"{first.get(path, 'missing')} in {self.files[0].url}. Leave it out with "
                    "columns=, or read the files apart, map them to one form and concatenate them."
                )

    def records(self, file: File, span: Span, place: Place, at: Opening) -> Records:
        with _opened(file) as source:
            self._check_specs(file, source)
            footer = source.metadata
            sizes = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
            firsts = arrays.offsets_of(sizes).tolist()
            if firsts[-1] != footer.num_rows or min(sizes, default=0) < 0:
                raise pyarrow().ArrowInvalid("the row counts in its footer do not add up")
            start, stop = span.within(firsts[-1])
            row = start if place.offset is None else place.offset
            for batch in self._batches(source, firsts, range(row, stop), at):
                block, error = self._converted(batch)
                yield block, np.arange(row + 1, row + 1 + len(block))
                row += len(block)
                if error is not None:
                    with checks.naming(f"{file.url}, row {row}"):
                        raise error

    def _batches(
        self, source: Any, firsts: list[int], rows: range, at: Opening, most: int = MAX_LENGTH
    ) -> Iterator[Any]:
        """The `rows` of a file whose row groups start at `firsts`, at `most` so many at a time."""
        columns, affordable = self.columns and list(self.columns), FIRST_ROWS

        def size_at(row: int) -> int:
            wanted = min(max(at.wanted, LEAST_ROWS), most, rows.stop - row)
            return max(1, min(rows.start - row if row < rows.start else wanted, affordable))

        groups = bisect.bisect(firsts, rows.start) - 1, bisect.bisect_left(firsts, rows.stop)
        for group in range(*groups) if rows else ():
            row = firsts[group]  # A row group can be decoded only from its first row on.
            size = size_at(row)
            try:
                for batch in source.iter_batches(size, [group], columns, use_threads=False):
                    own = batch.slice(0, rows.stop - row).slice(max(rows.start - row, 0))
                    if len(own):  # pyarrow takes "a.b" for the field b of a column a as well.
                        yield own.select(columns) if columns else own
                    if (row := row + len(batch)) >= rows.stop:
                        return
                    affordable = len(batch) * _BLOCK_BYTES // (sum(map(_size, batch.columns)) + 1)
                    source.reader.set_batch_size(size := size_at(row))
            except pyarrow().ArrowException, OSError:
                if size == 1 or row < rows.start:
                    raise
                # Smaller steps get the rows before the damaged page.
                yield from self._batches(source, firsts, range(row, rows.stop), at, size // 8 + 1)
                return
            if row != firsts[group + 1]:  # No checksum covers the counts, and pyarrow trusts them.
                raise pyarrow().ArrowInvalid(f"row group {group} lacks rows that the footer counts")

    def _converted(self, batch: Any) -> tuple[Columns, Exception | None]:
        """The rows of `batch` up to the first that has no form as columns, and its error."""

        def attempt(count: int) -> Columns | ValueError:
            try:
                return Columns.of(self.converter.table(batch.slice(0, count)), count)
            except ValueError as error:
                return error

        block, error = attempt(len(batch)), None
        if isinstance(block, ValueError):
            bad = bisect.bisect(
                range(len(batch)), False, key=lambda n: isinstance(attempt(n), ValueError)
            )
            block, error = attempt(bad - 1), attempt(bad)
        assert isinstance(block, Columns) and not isinstance(error, Columns)
        return block.map(lambda column, _: _own(column)), error


def _size(array: Any) -> int:
    """About how many bytes `array` takes as a column. Its dictionary may be that of many more rows."""
    if isinstance(array, pyarrow().DictionaryArray):
        return len(array) * (8 + _size(array.dictionary) // max(len(array.dictionary), 1))
    return int(array.get_total_buffer_size())


def _own(column: Column) -> Column:
    """`column` in memory that can be written to, and that JAX can adopt."""
    if isinstance(column, Ragged):
        return Ragged(_own(column.values), column.offsets)
    return column if column.flags.writeable else arrays.join([column])


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    pa, parquet = pyarrow(), require("pyarrow.parquet", "parquet")
    # Reading ahead would fetch what lies between the columns, again and again.
    with file.open(read_ahead=False) as handle:
        try:
            yield parquet.ParquetFile(
                handle, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None) is not None:
                raise  # The machine or the storage failed, not the file.
            raise ValueError(
                f"{file.url} cannot be read as Parquet: {str(error).strip().rstrip('.')}. Replace it "
                "if it is cut or damaged, or use a pattern that leaves it out."
            ) from error
