"""Arrow data as columns, with no Python for each row."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array
from jaxrebatch.elements.blocks import Columns, join_blocks
from jaxrebatch.elements.ragged import Column, Ragged
from jaxrebatch.elements.tree import (
    Tree,
    by_path,
    check_paths,
    covers,
    join_path,
    path_name,
    setting_for,
)
from jaxrebatch.extras import require

# The tests of `pyarrow.types` for each group of types.
_NUMBERS = ("integer", "floating", "boolean", "timestamp", "date", "duration")
_STRINGS = ("string", "large_string", "string_view")
_BYTES = ("binary", "large_binary", "binary_view", "fixed_size_binary")
_OBJECTS = (*_STRINGS, *_BYTES, "null", "decimal", "time")
_LISTS = ("list", "large_list", "list_view", "large_list_view", "fixed_size_list")


def pyarrow() -> Any:
    return require("pyarrow", "parquet")


def _is(kind: Any, *groups: str) -> bool:
    types = pyarrow().types
    return any(getattr(types, f"is_{group}")(kind) for group in groups)


@final
@dataclasses.dataclass(frozen=True)
class Converter:
    """`fills` maps the paths of columns to what stands in for their nulls."""

    fills: Mapping[str, Any]

    @classmethod
    def checked(cls, fill_null: Any) -> Converter:
        if fill_null is not None and not isinstance(fill_null, Mapping):
            raise TypeError(
                f'fill_null is {fill_null!r}. Map columns to values, as in {{"age": 0}}.'
            )

        def flat(fills: Mapping[Any, Any], root: str) -> dict[str, Any]:
            paths: dict[str, Any] = {}
            for name, value in fills.items():
                path = join_path(root, name)
                plain = value.tolist() if isinstance(value, np.ndarray) else value
                paths |= flat(value, path) if isinstance(value, Mapping) else {path: plain}
            return paths

        return cls(dict(sorted(flat(fill_null or {}, "").items())))

    def check_names(self, columns: Tree) -> None:
        check_paths(self.fills, list(by_path(columns)), "fill_null=")

    def table(self, batch: Any, root: str = "") -> dict[str, Tree]:
        """The columns of a record batch. They may be read-only views of its buffers."""
        return self._fields(batch.schema.names, batch.columns, root)

    def _fields(self, names: list[str], columns: list[Any], root: str) -> dict[str, Tree]:
        if len(set(names)) < len(names):
            raise ValueError(f"some of the columns {names} have one name. Rename them.")
        pairs = zip(names, columns, strict=True)
        return {name: self.column(array, join_path(root, name)) for name, array in pairs}

    def column(self, array: Any, path: str) -> Tree:
        pa, kind = pyarrow(), array.type
        if _is(kind, *_NUMBERS):
            return self._numbers(array, path)
        if _is(kind, *_OBJECTS):
            return self._objects(array, path)
        if _is(kind, *_LISTS):
            return self._lists(array, path)
        if _is(kind, "struct"):
            if array.null_count and not any(covers(a, path) or covers(path, a) for a in self.fills):
                raise _null(path, "struct", "{...}")
            return self._fields([field.name for field in kind], array.flatten(), path)
        if _is(kind, "map"):
            return self._lists(
                array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))), path
            )
        if _is(kind, "dictionary"):
            return self.column(array.dictionary_decode(), path)
        if isinstance(kind, pa.FixedShapeTensorType):
            rows = self.column(array.storage, path).reshape(len(array), *kind.shape)
            return rows.transpose(0, *(1 + a for a in kind.permutation or range(len(kind.shape))))
        if isinstance(kind, pa.BaseExtensionType):
            return self.column(array.storage, path)
        raise TypeError(
            f'column "{path}" has the type {kind}, which fits no array. Leave it out of the '
            "columns, or cast it with pyarrow."
        )

    def _numbers(self, array: Any, path: str) -> Array:
        if not array.null_count:
            return np.asarray(array.to_numpy(zero_copy_only=False))
        # pyarrow would turn integers into floats, to make room for NaN.
        values = array.drop_null().to_numpy(zero_copy_only=False)
        fill = setting_for(path, self.fills, None)
        if fill is None or isinstance(fill, list | tuple):
            raise _null(path, str(array.type), '"NaT"' if values.dtype.kind in "mM" else "0")
        if (exact := arrays.exactly(fill, values.dtype)) is None:
            raise _misfit(path, fill, values.dtype)
        column = arrays.full((len(array),), exact[()], values.dtype)
        column[array.is_valid().to_numpy(zero_copy_only=False)] = values
        return column

    def _objects(self, array: Any, path: str) -> Array:
        try:
            column: Array = array.to_numpy(zero_copy_only=False, writable=True)
        except (pyarrow().ArrowException, UnicodeDecodeError) as error:
            raise ValueError(
                f'column "{path}" holds a value that is no valid {array.type}: {error}. Leave it '
                "out of the columns, or store it as binary."
            ) from None
        fill = setting_for(path, self.fills, None)
        if array.null_count and fill is not None and not isinstance(fill, list | tuple):
            for group, text in ((_STRINGS, str), (_BYTES, bytes)):
                if _is(array.type, *group) and not isinstance(fill, text):
                    raise _misfit(path, fill, text.__name__)
            column[array.is_null().to_numpy(zero_copy_only=False)] = fill
        return column

    def _lists(self, array: Any, path: str) -> Tree:
        size = array.type.list_size if _is(array.type, "fixed_size_list") else None
        if array.null_count:
            array = self._without_null_lists(array, size, path)
        values = self.column(array.flatten(), path)
        if size is None:
            offsets = arrays.offsets_of(array.value_lengths().to_numpy())
            return jax.tree.map(lambda leaf: Ragged(leaf, offsets), values)

        def rows(leaf: Column) -> Column:
            if isinstance(leaf, Ragged):
                return Ragged(leaf, np.arange(len(array) + 1) * size)
            return leaf.reshape(len(array), size, *leaf.shape[1:])

        return jax.tree.map(rows, values)

    def _without_null_lists(self, array: Any, size: int | None, path: str) -> Any:
        pa = pyarrow()
        if (fill := setting_for(path, self.fills, None)) is None:
            raise _null(path, "list", "[]" if size is None else "0")
        # A single value is for the items, of which a null list has none, or only nulls.
        row = list(fill) if isinstance(fill, list | tuple) else [None] * (size or 0)
        try:
            filler = pa.array([row], array.type)
        except pa.ArrowException, OverflowError:
            raise _misfit(path, fill, array.type) from None
        if _is(array.type.value_type, "integer") and filler.to_pylist() != [row]:
            raise _misfit(path, fill, array.type)
        is_null = array.is_null().to_numpy(zero_copy_only=False)
        return pa.concat_arrays([array, filler]).take(
            np.where(is_null, len(array), np.arange(len(array)))
        )


def _null(path: str, kind: str, example: str) -> ValueError:
    return ValueError(
        f'column "{path}" has a null {kind}. Give a value for it, as in '
        f'fill_null={{"{path}": {example}}}, or leave the column out.'
    )


def _misfit(path: str, fill: Any, kind: object) -> ValueError:
    return ValueError(
        f'fill_null has {fill!r} for column "{path}". Give a value of the type {kind}.'
    )


def without_arrow(tree: Tree, fill_null: Any) -> Tree:
    """`tree` with columns in place of Arrow tables and arrays. Only several chunks are copied."""
    converter = Converter.checked(fill_null)
    converted: dict[str, Tree] = {}
    # Whoever holds Arrow data has imported pyarrow, so there is no need to import it here.
    pa: Any = sys.modules.get("pyarrow")

    def convert(keys: Any, value: Any) -> Tree:
        path = path_name(keys)
        if isinstance(value, pa.Table | pa.RecordBatch):
            table = pa.table(value)
            chunks = table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]
            parts = [(converter.table(chunk, path), len(chunk)) for chunk in chunks]
        elif isinstance(value, pa.Array | pa.ChunkedArray):
            chunks = (
                [value]
                if isinstance(value, pa.Array)
                else value.chunks or [pa.nulls(0, value.type)]
            )
            parts = [(converter.column(chunk, path), len(chunk)) for chunk in chunks]
        else:
            return value
        joined = join_blocks([Columns.of(*part) for part in parts])
        converted[path] = joined.tree if isinstance(joined, Columns) else parts[0][0]
        return converted[path]

    if pa is not None:
        tree = jax.tree.map_with_path(convert, tree, is_leaf=lambda value: isinstance(value, list))
    if converter.fills and not converted:
        raise TypeError("fill_null= is for Arrow data, of which there is none. Leave it out.")
    if converter.fills:
        converter.check_names(converted.get("", converted))
    return tree
