"""Taking batches apart: into rows, or into a piece for each replica."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Index
from jaxrebatch.elements.blocks import (
    Batches,
    Block,
    Columns,
    Elements,
    join_blocks,
    scalar_has_no_rows,
)
from jaxrebatch.elements.columns import gather_rows
from jaxrebatch.elements.spec import Spec, with_other_rows, without_rows
from jaxrebatch.elements.stacking import as_columns
from jaxrebatch.elements.tree import Tree, by_path, leaf_name
from jaxrebatch.stages import checks
from jaxrebatch.stages.batch import STACK, Batch
from jaxrebatch.stages.batching import Batching, Length
from jaxrebatch.stages.flow import (
    Opening,
    Outcome,
    Pending,
    Rows,
    Run,
    Stream,
    in_turn,
    replaying,
)
from jaxrebatch.stages.stage import Probe, Stage, checked_length, known_spec

# Turns each batch of a block into parts. Also gives the offsets of each batch's parts.
type Divide = Callable[[Block], tuple[Outcome, Index]]


def leading_sizes(stage: Stage) -> dict[str, int | None]:
    """The rows of each leaf of the input's batches, as far as known. Raises for a scalar leaf."""
    sizes = {}
    for path, spec in by_path(known_spec(stage.input)).items():
        if spec.shape == ():
            raise ValueError(f"{stage.name}: {scalar_has_no_rows(path)}")
        sizes[path] = None if spec.shape is None else spec.shape[0]
    return sizes


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Unbatch(Stage):
    method: str = "unbatch"

    self_contained = True

    def __post_init__(self) -> None:
        known = {path: size for path, size in leading_sizes(self).items() if size is not None}
        if len(set(known.values())) > 1:
            raise ValueError(
                f"{self.name}: the leaves disagree on their rows: "
                f"{', '.join(f'{leaf_name(path)} has {size}' for path, size in known.items())}. "
                "Give all the same rows, or cut each by its own with rebatch(num_replicas=...)."
            )

    @property
    def name(self) -> str:
        return self.method

    @property
    def hidden(self) -> bool:
        return self.method != "unbatch"

    @cached_property
    def cuts(self) -> Batching | None:
        """Which batch holds which row, if the plan shows it."""
        batching, batches = self.input.batching, self.input.length
        if batching and batching.rows is not None:
            return batching
        size = batching and batching.static_size
        size = size or next(filter(None, leading_sizes(self).values()), None)
        if not size or batches is None:
            return None
        return Batching((size,), rows=checked_length(self, batches * size))

    @cached_property
    def length(self) -> Length:
        return self.cuts.rows if self.cuts else 0 if self.input.length == 0 else None

    @cached_property
    def indexed(self) -> bool:
        return self.input.indexed and self.cuts is not None

    @cached_property
    def batching(self) -> Batching | None:
        """The rows of a batch of batches are batches."""
        stage = self.input
        while stage.inputs and stage.batching and not stage.makes_batches:
            stage = stage.input
        inner = stage.input.batching if stage.inputs and stage.makes_batches else None
        return inner and inner.mapped()

    def consumed(self, count: int) -> int:
        assert self.cuts is not None
        return count and self.cuts.complete_batches(count - 1) + 1

    def spec(self, probe: Probe) -> Tree:
        return jax.tree.map(without_rows, self.input.spec(probe))

    def _divide(self, block: Block) -> tuple[Outcome, Index]:
        if isinstance(block, Batches):
            return Outcome(block.rows), block.offsets
        parts: list[Block] = []
        error = None
        try:
            with checks.naming(self.name):
                if isinstance(block, Columns) and (rows := _flatten_dense(block)) is not None:
                    return Outcome(rows), np.arange(len(block) + 1) * (rows.size // len(block))
                parts.extend(map(Columns.from_batch, block.elements()))
        except (ValueError, TypeError) as failure:
            error = failure
        return Outcome(join_blocks(parts), error), arrays.offsets_of(list(map(len, parts)))

    def read(self, run: Run, rows: Rows) -> Pending:
        assert self.cuts is not None
        batches = self.cuts.containing(rows.index)
        places = rows.index - self.cuts.starts(batches)
        return _read_parts(run, self, self._divide, rows.at(batches), places)

    def stream(self, at: Opening) -> Stream:
        return _stream_parts(at, self, self._divide)


def _flatten_dense(block: Columns) -> Columns | None:
    dense = [leaf for leaf in block.leaves if isinstance(leaf, np.ndarray) and leaf.ndim > 1]
    if len(dense) < len(block.leaves) or len({leaf.shape[1] for leaf in dense}) != 1:
        return None
    size = len(block) * dense[0].shape[1]
    return Columns(block.structure, [leaf.reshape(size, *leaf.shape[2:]) for leaf in dense], size)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Split(Stage):
    """Cuts each leaf of each batch into `pieces` views of `ceil(rows / pieces)` rows."""

    pieces: int

    name = "rebatch"

    def __post_init__(self) -> None:
        leading_sizes(self)

    def arguments(self) -> dict[str, Any]:
        return {"num_replicas": self.pieces}

    @cached_property
    def length(self) -> Length:
        return self.input.length and checked_length(self, self.input.length * self.pieces)

    @cached_property
    def batching(self) -> Batching | None:
        batching = self.input.batching
        if batching is None:
            sizes = set(leading_sizes(self).values())
            if len(sizes) != 1 or not (size := sizes.pop()):
                return None
            batching = Batching((size,), full=True)
        size = max(batching.sizes)
        full = batching.full and size % self.pieces == 0
        return Batching((-(-size // self.pieces),), full, nonempty=full)

    @cached_property
    def lookahead(self) -> int:
        """The next batch is made while the consumer takes the pieces of this one."""
        return max(self.pieces, self.input.lookahead * self.pieces if self.indexed else 0)

    def consumed(self, count: int) -> int:
        return -(-count // self.pieces)

    def spec(self, probe: Probe) -> Tree:
        def piece(spec: Spec) -> Spec:
            rows = spec.shape[0] if spec.shape else None
            divides = rows is not None and rows % self.pieces == 0
            return with_other_rows(spec, (rows or 0) // self.pieces if divides else None)

        return jax.tree.map(piece, self.input.spec(probe))

    def _divide(self, block: Block) -> tuple[Outcome, Index]:
        offsets = np.arange(len(block) + 1) * self.pieces
        if isinstance(block, Batches):
            sizes = block.sizes[:, None]
            stops = np.minimum(-(-sizes // self.pieces) * np.arange(1, self.pieces + 1), sizes)
            cuts = np.append(0, stops + block.offsets[:-1, None])
            return Outcome(Batches(block.rows, cuts)), offsets
        pieces: list[Tree] = []
        try:
            with checks.naming(self.name):
                for batch in block.elements():
                    pieces += self._cut(Columns.of(as_columns(batch), 0))
        except (ValueError, TypeError) as error:
            return Outcome(Elements(pieces), error), offsets[: len(pieces) // self.pieces + 1]
        return Outcome(Elements(pieces)), offsets

    def _cut(self, batch: Columns) -> list[Tree]:
        for path, leaf in zip(batch.paths, batch.leaves, strict=True):
            if not leaf.ndim:
                raise ValueError(scalar_has_no_rows(path))
        steps = [(leaf, -(-len(leaf) // self.pieces)) for leaf in batch.leaves]
        return [
            batch.structure.unflatten(leaf[i * step : (i + 1) * step] for leaf, step in steps)
            for i in range(self.pieces)
        ]

    def read(self, run: Run, rows: Rows) -> Pending:
        batches, places = np.divmod(rows.index, self.pieces)
        return _read_parts(run, self, self._divide, rows.at(batches), places)

    def stream(self, at: Opening) -> Stream:
        return _stream_parts(at, self, self._divide)


def _stream_parts(at: Opening, stage: Stage, divide: Divide) -> Stream:
    source = at.open(stage.input, at.state.get("input"))
    parts_per_batch = at.wanted
    while (chunk := source.read(-(-at.wanted // parts_per_batch))) is not None:
        (parts, error), offsets = divide(chunk.block)
        parts_per_batch = max(1, len(parts) // len(chunk.block))
        yield parts, replaying(chunk.marks, offsets)
        if error is not None:
            raise error


def _read_parts(run: Run, stage: Stage, divide: Divide, batches: Rows, places: Index) -> Pending:
    """Part `places[i]` of each of `batches`. A batch that two reads in a row share is made once."""
    order, noise = batches.epoch.order, batches.epoch.noise
    names = np.stack(np.broadcast_arrays(batches.index, order.view(np.int64), noise.view(np.int64)))
    is_first = np.append(True, (names[:, 1:] != names[:, :-1]).any(axis=0))
    firsts = np.flatnonzero(is_first)
    memo = run.memo(stage)
    last_name, last_place, earlier = memo.get("last", (None, 0, None))
    # Parts are handed out only once, since whoever gets one may change it.
    shared = int(firsts[1]) if len(firsts) > 1 else len(places)
    if names[:, 0].tolist() != last_name or places[:shared].min() <= last_place:
        shared = 0
    fresh = firsts[1:] if shared else firsts
    current = _Divided(run.read(stage.input, batches[fresh]), divide) if len(fresh) else earlier
    memo["last"] = (names[:, -1].tolist(), places[firsts[-1] :].max(), current)
    owners = is_first[shared:].cumsum() - 1
    reads = [earlier.parts(np.full(shared, -1), places[:shared])] if shared else []
    return in_turn([*reads, current.parts(owners, places[shared:])] if len(fresh) else reads)


@dataclasses.dataclass
class _Divided:
    """The parts of some batches of an indexed input."""

    source: Pending
    divide: Divide

    @cached_property
    def _result(self) -> tuple[Outcome, Index]:
        block, error = self.source.outcome()
        (parts, own_error), offsets = self.divide(block)
        return Outcome(parts, own_error or error), offsets

    def parts(self, batches: Index, places: Index) -> Pending:
        """Batch -1 is the last."""
        return Pending(lambda: self._parts(batches, places), self.source.load)

    def _parts(self, batches: Index, places: Index) -> Outcome:
        (parts, error), offsets = self._result
        if error is not None:
            usable = (batches >= 0) & (batches < len(offsets) - 1)
            batches, places = batches[usable], places[usable]
        index = offsets[:-1][batches] + places
        if len(index) and (np.diff(index) == 1).all():
            return Outcome(parts.slice(int(index[0]), int(index[-1]) + 1), error)
        return Outcome(gather_rows(parts, index), error)


def regrouped(source: Stage, batch_size: Any, drop_remainder: bool) -> Stage:
    """The rows of `source` in batches of one size, or of a cycle of sizes."""
    is_cycle = np.ndim(batch_size) > 0
    given = batch_size if is_cycle else [batch_size]
    sizes = tuple(
        checks.integer("rebatch", "batch_size", n, least=0 if is_cycle else 1) for n in given
    )
    if not any(sizes):
        raise ValueError(f"rebatch: batch_size is {list(sizes)}. Give at least one size above 0.")
    return Batch((Unbatch((source,), "rebatch"),), "rebatch", sizes, drop_remainder, STACK)
