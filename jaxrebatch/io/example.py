"""Parsing `tf.train.Example` records into columns."""

import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, final

import jax.numpy as jnp
import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array, Index
from jaxrebatch.elements.encoding import digest
from jaxrebatch.elements.ragged import Column, Ragged, join_columns
from jaxrebatch.elements.spec import Spec, with_rows
from jaxrebatch.elements.tree import Tree
from jaxrebatch.io import wire
from jaxrebatch.io.values import byte_strings, objects
from jaxrebatch.stages import checks
from jaxrebatch.stages.calls import PerBlock
from jaxrebatch.stages.flow import Pending, Rows, Run
from jaxrebatch.stages.stage import Probe, Stage, Transform, Verbatim

_NAME = "parse_example"
_LISTS = {wire.BYTES: "bytes_list", wire.FLOATS: "float_list", wire.INTEGERS: "int64_list"}
_DTYPES = {wire.BYTES: "bytes", wire.FLOATS: "np.float32", wire.INTEGERS: "np.int64"}


@final
@dataclasses.dataclass(frozen=True, eq=False)
class _Feature:
    name: str
    shape: tuple[int, ...]  # Without the ragged dimension.
    ragged: bool
    dtype: np.dtype[Any]
    kind: int
    default: Array | None = None  # Its values, flat.

    @classmethod
    def checked(cls, name: Any, spec: Any) -> _Feature:
        if not isinstance(name, str) or not isinstance(spec, Spec):
            raise TypeError(
                f"features maps {name!r} to {spec!r}. Map names to jr.Spec(shape, dtype)."
            )
        ragged = spec.shape is not None and spec.shape[:1] == (None,)
        shape = tuple(size or 0 for size in (spec.shape or ())[ragged:])
        if spec.shape is None or 0 in shape or (spec.ragged and not ragged):
            raise ValueError(
                f'feature "{name}" has {spec}. Give sizes of 1 or more, or None as the first '
                "dimension of a ragged feature."
            )
        if spec.dtype is not None and spec.dtype.kind in "SUO":
            return cls(name, shape, ragged, spec.dtype, wire.BYTES)
        if spec.dtype is not None and spec.dtype.kind in "biu":
            return cls(name, shape, ragged, spec.dtype, wire.INTEGERS)
        if spec.dtype is not None and jnp.issubdtype(spec.dtype, np.floating):
            return cls(name, shape, ragged, spec.dtype, wire.FLOATS)
        raise TypeError(
            f'feature "{name}" has dtype {spec.dtype}. Give bytes, str, or a dtype of integers, '
            "bools or floats."
        )

    def with_default(self, value: Any) -> _Feature:
        if self.kind == wire.BYTES:
            texts, kind = np.array(value, object), str if self.dtype.kind == "U" else bytes
            default = texts if all(isinstance(text, kind) for text in texts.flat) else None
        else:
            default = arrays.exactly(value, self.dtype)
        if default is not None and not default.ndim and not self.ragged:
            default = np.broadcast_to(default, self.shape)
        if default is None or not self._fits(default.size) or (self.ragged and not default.ndim):
            raise ValueError(
                f'the default of feature "{self.name}" is {value!r}. Give a value that fits {self}.'
            )
        return dataclasses.replace(self, default=default.flatten())

    def __str__(self) -> str:
        return f"{self.dtype.type.__name__.rstrip('_')}{list(self.spec.shape or ())}"

    @property
    def spec(self) -> Spec:
        dtype = object if self.kind == wire.BYTES else self.dtype
        return Spec((None,) * self.ragged + self.shape, dtype, self.ragged)

    def _fits(self, counts: Any) -> Any:
        size = math.prod(self.shape)
        return counts % size == 0 if self.ragged else counts == size

    def column(self, data: bytes, tape: Index, kinds: Index, starts: Index, slots: Index) -> Column:
        counts = slots // 2 if self.kind == wire.BYTES else slots
        # A feature without a list is how some writers store an empty one.
        absent = kinds <= (wire.MISSING if self.ragged else wire.NO_KIND)
        self._check(kinds, counts, absent)
        taken = arrays.empty(
            (int(slots.sum()),), np.uint32 if self.kind == wire.FLOATS else np.int64
        )
        wire.gather(tape, starts, slots, taken)
        values = self._values(data, taken)
        if self.default is not None and absent.any():
            given = Ragged(values, arrays.offsets_of(counts))
            rows = join_columns([given, Ragged(self.default, np.array([0, len(self.default)]))])
            filled: Any = rows[np.where(absent, len(given), np.arange(len(given)))]
            values, counts = filled.values, filled.lengths
        values = values.reshape(-1, *self.shape)
        if not self.ragged:
            return values
        return Ragged(values, arrays.offsets_of(counts // math.prod(self.shape)))

    def _check(self, kinds: Index, counts: Index, absent: Array) -> None:
        feature = f'feature "{self.name}"'
        if self.default is None and absent.any():
            raise ValueError(
                f"the record lacks {feature}. Correct the name, or give it a value in defaults=."
            )
        if len(others := kinds[(kinds != self.kind) & (kinds > wire.NO_KIND)]):
            raise ValueError(
                f"{feature} is declared as {self}, but the record's list is of the kind "
                f"{_LISTS[others[0]]}. Declare dtype {_DTYPES[others[0]]}."
            )
        if len(sizes := counts[~(self._fits(counts) | absent)]):
            raise ValueError(
                f"{feature} is declared as {self}, but the record holds {sizes[0]} values. Correct "
                "the shape, or declare shape (None,) if their number varies."
            )

    def _values(self, data: bytes, slots: Array) -> Array:
        if self.kind == wire.BYTES:
            texts = byte_strings(data, slots[::2], slots[1::2])
            try:
                return objects([x.decode() for x in texts]) if self.dtype.kind == "U" else texts
            except UnicodeDecodeError as error:
                raise ValueError(
                    f'feature "{self.name}" is not UTF-8: {error.reason}. Declare dtype bytes.'
                ) from None
        values = slots if self.kind == wire.INTEGERS else slots.view(np.float32)
        if values.dtype == self.dtype:
            return values
        with np.errstate(over="ignore", invalid="ignore"):
            converted = values.astype(self.dtype)
        if self.kind == wire.FLOATS:
            changed = np.isfinite(values) & ~np.isfinite(converted)
        elif self.dtype == np.uint64:  # The usual way to store one is as the same bits.
            return converted
        else:
            changed = converted != values
        if changed.any():
            raise OverflowError(
                f'feature "{self.name}" holds {values[changed][0]}, which does not fit in '
                f"{self.dtype}. Declare dtype {_DTYPES[self.kind]}."
            )
        return converted


@final
@dataclasses.dataclass(frozen=True, eq=False)
class _Parser:
    """Turns a column of serialized records into a column for each feature."""

    features: tuple[_Feature, ...]  # In the order that `wire.decode` needs.

    @cached_property
    def _names(self) -> tuple[Array, Index]:
        names = [feature.name.encode() for feature in self.features]
        return np.frombuffer(b"".join(names), np.uint8), arrays.offsets_of(list(map(len, names)))

    def __call__(self, column: Any) -> dict[str, Column]:
        is_flat = isinstance(column, np.ndarray) and column.ndim == 1
        records = column.tolist() if is_flat else list(column)
        if others := [kind for kind in set(map(type, records)) if not issubclass(kind, bytes)]:
            raise TypeError(
                f"{_NAME}: got {others[0].__name__} where a serialized record is needed. "
                "Give elements that are bytes, or batches of them."
            )
        data = b"".join(records)
        offsets = arrays.offsets_of(np.fromiter(map(len, records), np.int64, len(records)))
        tape = np.empty(len(data), np.int64)  # Only the pages that get values take memory.
        found = np.zeros((len(self.features), 3, len(records)), np.int64)
        found[:, 0] = wire.MISSING
        with checks.naming(_NAME):
            if not wire.decode(np.frombuffer(data, np.uint8), offsets, *self._names, tape, found):
                raise ValueError(
                    "the record is not a well-formed tf.train.Example. Parse records of another "
                    "message type in a map."
                )
            pairs = zip(self.features, found, strict=True)
            return {feature.name: feature.column(data, tape, *rows) for feature, rows in pairs}


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ParseExample(Transform):
    parser: _Parser

    name = _NAME

    @classmethod
    def checked(cls, source: Stage, features: Any, defaults: Any) -> ParseExample:
        defaults = {} if defaults is None else defaults
        with checks.naming(_NAME):
            if (
                not features
                or not isinstance(features, Mapping)
                or not isinstance(defaults, Mapping)
            ):
                raise TypeError(
                    "give features as a dict that maps one or more names to jr.Spec(shape, dtype), "
                    "and defaults as one that maps some of those names to values."
                )
            named = {name: _Feature.checked(name, spec) for name, spec in features.items()}
            for name, value in defaults.items():
                if name not in named:
                    raise ValueError(f"defaults names {name!r}. Use one of {sorted(named)}.")
                named[name] = named[name].with_default(value)
        names = sorted(named, key=lambda name: (len(name.encode()), name.encode()))
        return cls((source,), _Parser(tuple(named[name] for name in names)))

    def arguments(self) -> dict[str, Any]:
        features = sorted(self.parser.features, key=lambda feature: feature.name)
        defaults = {f.name: repr(f.default.tolist()) for f in features if f.default is not None}
        shown = {"features": {feature.name: Verbatim(feature) for feature in features}}
        return shown | ({"defaults": Verbatim(f"<{digest(defaults)}>")} if defaults else {})

    @property
    def row_wise(self) -> bool:
        return self.input.batching is not None

    def spec(self, probe: Probe) -> Tree:
        specs = {feature.name: feature.spec for feature in self.parser.features}
        if (batching := self.input.batching) is None:
            return specs
        return {name: with_rows(spec, batching.static_size) for name, spec in specs.items()}

    def transform(self, run: Run, source: Pending, rows: Rows) -> Pending:
        call = PerBlock(fn=self.parser, label=_NAME, on_batches=self.row_wise, pure=True)
        return source.then(lambda block: call(block, rows[: len(block)]))
