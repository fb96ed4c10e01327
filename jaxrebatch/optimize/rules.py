"""The optimizer's rules. Each takes a stage, and returns it or one with the same output."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

from jaxrebatch.elements.blocks import Columns, Elements
from jaxrebatch.elements.lending import can_lend
from jaxrebatch.elements.stacking import SEQUENCES, RaggedChoice
from jaxrebatch.stages.batch import STACK, Assembler, Batch, Stack
from jaxrebatch.stages.batching import ENDLESS, Length
from jaxrebatch.stages.calls import Fetch, PerBlock, PerElement
from jaxrebatch.stages.combine import Concatenate, Enumerate, Merge, Zip
from jaxrebatch.stages.dealing import OwnRows
from jaxrebatch.stages.functions import Map, SkipErrors
from jaxrebatch.stages.packing import Pack
from jaxrebatch.stages.padding import Pad
from jaxrebatch.stages.rebatch import Split, Unbatch
from jaxrebatch.stages.running import Prefetch
from jaxrebatch.stages.scan import Scan
from jaxrebatch.stages.selection import Repeat, Select
from jaxrebatch.stages.sources import FromGenerator, InMemory
from jaxrebatch.stages.stage import Stage
from jaxrebatch.stages.vectorize import Vectorized, VectorizedIfTraceable

_FEWEST_WRITTEN = 64  # Smaller blocks are joined faster as lists than as columns.


def noop_elimination(stage: Stage) -> Stage:
    """Drops a stage that passes on all of its input unchanged, and adds nothing to the state."""
    return stage.input if stage.is_noop else stage


def rebatch_fusion(stage: Stage) -> Stage:
    """Has the batch stage before a `rebatch` make the smaller batches itself.

    Legal across stages that treat each row on its own, and for `num_replicas` only if all pieces
    have one size. Streams keep the cut, which makes views: their state depends on their stages.
    """
    if not stage.indexed or not stage.inputs:
        return stage
    fused = None
    if isinstance(stage, Split):
        size = stage.input.batching and stage.input.batching.static_size
        if size and size % stage.pieces == 0:
            fused = _recut(stage.input, _rows(stage.input), (size // stage.pieces,), False)
            fused = fused and Prefetch((fused,), stage.lookahead, internal=True)
    elif isinstance(stage, Batch) and isinstance(rows := stage.input, Unbatch):
        if stage.assembler == STACK:
            fused = _recut(rows.input, rows.length, stage.sizes, stage.drop_remainder)
    return fused or stage


def _rows(stage: Stage) -> Length:
    """The rows in all batches of `stage`, if the plan shows them."""
    if stage.batching is None or stage.length is None:
        return None
    size = stage.batching.static_size
    return stage.length * size if size else stage.batching.rows


def _recut(stage: Stage, rows: Length, sizes: tuple[int, ...], drop: bool) -> Stage | None:
    """A plan for the first `rows` rows of `stage` in batches of `sizes`, if there is a legal one."""
    if rows is None or _rows(stage) is None:
        return None
    if isinstance(stage, Batch):
        if isinstance(stage.assembler, Pad) and stage.assembler.is_guess:
            return None  # Other batches may be padded to other lengths.
        source = stage.input
        if rows != source.length:
            source = Select((source,), "slice", stop=int(rows))
        return Batch((source,), stage.method, sizes, drop, stage.assembler)
    if stage.row_wise or isinstance(stage, Zip):
        shares = [rows] * len(stage.inputs)
    elif isinstance(stage, Concatenate | Repeat) and rows == _rows(stage) and len(sizes) == 1:
        shares = [_rows(source) or 0 for source in stage.inputs]
        if any(share != ENDLESS and share % sizes[0] for share in shares):
            return None  # A new batch would straddle two inputs.
    else:
        return None
    pairs = zip(stage.inputs, shares, strict=True)
    inputs = [_recut(source, share, sizes, drop) for source, share in pairs]
    return None if None in inputs else stage.with_inputs(list(filter(None, inputs)))


def map_vectorization(stage: Stage) -> Stage:
    """Runs a plain map as `jit(vmap(fn))` where it can be traced.

    Never strictly legal: tracing freezes side effects and computes in JAX's dtypes.
    """
    if not (isinstance(stage, Map) and isinstance(loop := stage.call, PerElement)) or loop.seed:
        return stage
    vectorize = _shared_vectorized if isinstance(loop.fn, Hashable) else Vectorized
    fn = vectorize(loop.fn, loop.label)
    traced = PerBlock(fn=fn, label=loop.label, declared=loop.declared, on_batches=False, pure=True)
    call = VectorizedIfTraceable(fn=traced, label=loop.label, declared=loop.declared, loop=loop)
    return dataclasses.replace(stage, call=call, shown=stage.shown | {"vectorize": "if traceable"})


@functools.lru_cache(maxsize=32)
def _shared_vectorized(fn: Callable[..., Any], label: str) -> Vectorized:
    """Spares later epochs the compiling."""
    return Vectorized(fn, label)


def map_and_batch_fusion(stage: Stage) -> Stage:
    """Has elements that are made one at a time written straight into the columns of the batch.

    Legal where nothing looks at them before a stage that makes columns of them anyway.
    """
    match _assembler(stage) or stage:
        case Stack() as assembler:
            into = assembler.choice(frozenset())
        case Pad() | Pack():
            into = SEQUENCES
        case Map(call=PerBlock(on_batches=False)):
            into = RaggedChoice()
        case _:
            return stage
    return stage.with_inputs([_writing(stage.input, into)])


def _writing(stage: Stage, into: RaggedChoice) -> Stage:
    match stage:
        case Map(call=PerElement() | Fetch() as call):
            return dataclasses.replace(stage, call=dataclasses.replace(call, into=into))
        case FromGenerator() | Scan() | InMemory(block=Elements()):
            return dataclasses.replace(stage, into=into)
        case Enumerate() | Zip():  # Leaves have other paths before it.
            into = RaggedChoice(everything=into.everything)
        case Prefetch() if not stage.live or stage.count >= _FEWEST_WRITTEN:
            pass
        case _ if not (stage.only_chooses or isinstance(stage, Merge | SkipErrors)):
            return stage
    return stage.with_inputs([_writing(source, into) for source in stage.inputs])


def gather_fusion(stage: Stage) -> Stage:
    """Has ragged rows copied from their source straight into a padded batch.

    Legal where no stage in between looks at them.
    """
    if isinstance(_assembler(stage), Pad) and not stage.input.batching:
        return stage.with_inputs([lending(stage.input)])
    return stage


def lending(stage: Stage) -> Stage:
    """The plan with its ragged rows left in their source, for a reader who copies them at once."""
    if isinstance(stage, InMemory):
        has_rows = isinstance(stage.block, Columns) and any(map(can_lend, stage.block.leaves))
        return dataclasses.replace(stage, lends=True) if has_rows else stage
    only_cuts = isinstance(_assembler(stage), Stack) and not stage.input.batching
    if stage.indexed and (stage.only_chooses or only_cuts):
        return stage.with_inputs([lending(stage.input)])
    return stage


def _assembler(stage: Stage) -> Assembler | None:
    batch = stage.whole if isinstance(stage, OwnRows) else stage
    return batch.assembler if isinstance(batch, Batch) else None
