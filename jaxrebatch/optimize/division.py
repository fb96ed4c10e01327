"""How hosts divide a plan of global batches: by rows, into lanes, or not at all."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrebatch.elements.arrays import Index
from jaxrebatch.optimize.rules import rebatch_fusion
from jaxrebatch.stages.batch import Batch
from jaxrebatch.stages.batching import ENDLESS
from jaxrebatch.stages.combine import Merge, Zip
from jaxrebatch.stages.dealing import BatchSizes, Deal, OwnRows
from jaxrebatch.stages.mix import Mix
from jaxrebatch.stages.nested import Interleave
from jaxrebatch.stages.rebatch import Unbatch, regrouped
from jaxrebatch.stages.selection import Repeat, Select
from jaxrebatch.stages.shuffle import Shuffle
from jaxrebatch.stages.stage import Share, Stage, Transform

# Up to this many lanes, reading everything on each costs less than lanes of uneven lengths.
_FEW_LANES = 4
_BALANCED = 1.1


class IndivisibleError(ValueError):
    """A stage rules out a policy. The message says which and why."""

    def __init__(self, stage: Stage, reason: str) -> None:
        super().__init__(f"{stage.label()} {reason}")


def _moves_batches(stage: Stage) -> bool:
    """Whether `stage` only chooses and orders its input's batches."""
    return isinstance(stage, Select | Repeat | Shuffle | Merge)


def _batch_stages(plan: Stage) -> list[Stage]:
    """The stages that make the plan's batches."""
    if plan.makes_batches or not plan.batching:
        return [plan] if plan.makes_batches else []
    return [stage for source in plan.inputs for stage in _batch_stages(source)]


def pad_values(plan: Stage) -> Callable[[str], Any] | None:
    """What hosts extend a leaf with, when they agree on a padded length."""
    return next((stage.pad_values for stage in _batch_stages(plan) if stage.pad_values), None)


def check_shapes_can_agree(plan: Stage, seen_by: Stage | None = None) -> None:
    """Raises if hosts that batch apart could get shapes that they cannot bring into line."""
    if plan.makes_batches:
        if isinstance(plan, Batch) and not plan.assembler.row_wise and not plan.pad_values:
            raise IndivisibleError(plan, "may give each batch another shape")
        if plan.pad_values and seen_by:
            raise IndivisibleError(seen_by, f"sees padded lengths that vary, from {plan.name}")
    elif plan.batching:
        passes_on = plan.runtime_only or _moves_batches(plan)
        for source in plan.inputs:
            check_shapes_can_agree(source, seen_by or (None if passes_on else plan))


class RowDivision(NamedTuple):
    own: Stage  # This host's rows of each batch.
    sizes: Stage  # The size of each global batch.


def by_rows(plan: Stage, own: Index) -> RowDivision:
    """Pushes a choice of rows down to the batch stage of an indexed plan."""
    if not plan.indexed:
        raise IndivisibleError(next(s for s in plan.walk() if not s.indexed), "makes a stream")
    check_shapes_can_agree(plan)
    return _by_rows(plan.rewrite(rebatch_fusion), own)


def _by_rows(stage: Stage, own: Index) -> RowDivision:
    if isinstance(stage, Batch):
        return RowDivision(OwnRows(stage.inputs, stage, own), BatchSizes((), stage))
    keeps_rows = stage.row_wise or (isinstance(stage, Zip) and _cut_alike(stage))
    if not stage.batching or not stage.inputs or not (keeps_rows or _moves_batches(stage)):
        raise IndivisibleError(stage, "works on whole batches")
    parts = [_by_rows(source, own) for source in stage.inputs]
    sizes = [part.sizes for part in parts]
    mine = stage.with_inputs([part.own for part in parts])
    if keeps_rows:  # A zip may end before its first input does.
        stop = None if stage.length == ENDLESS else int(stage.length or 0)
        return RowDivision(mine, Select((sizes[0],), "slice", stop=stop))
    return RowDivision(mine, stage.with_inputs(sizes))


def _cut_alike(stage: Stage) -> bool:
    return stage.batching is not None and (stage.batching.full or stage.batching.rows is not None)


def lane_plan(plan: Stage, share: Share, size: int) -> Stage:
    """The plan of one lane, which gives `size` rows to each global batch."""
    if plan.makes_batches:
        return plan.resized(size).with_inputs([_dealt(plan.input, share)])
    if plan.inputs and (plan.row_wise or _moves_batches(plan)) and _acts_per_lane(plan):
        return plan.with_inputs([lane_plan(source, share, size) for source in plan.inputs])
    if (selection := _hoisted_selection(plan)) is not None:
        return lane_plan(selection, share, size)
    # A function that sees whole batches gets them at their written size.
    return regrouped(_dealt(plan, share), size, drop_remainder=False)


def _acts_per_lane(stage: Stage) -> bool:
    return not isinstance(stage, Shuffle) or stage.buffer_size is not None


def _hoisted_selection(plan: Stage) -> Stage | None:
    """`take(...).map(...)` as `map(...).take(...)`, so that the count is one of global steps."""
    if not isinstance(plan, Transform) or plan.counts_elements or not plan.batching:
        return None
    below = plan.input if isinstance(plan.input, Select) else _hoisted_selection(plan.input)
    return below and below.with_inputs([plan.with_inputs(below.inputs)])


def _dealt(stage: Stage, share: Share) -> Stage:
    """`stage` over one lane's share of the records."""
    if (reader := stage.divided(share, whole_files=False)) is not None:
        return reader
    if not stage.inputs or (stage.indexed and not _deals_better_below(stage)):
        periodic = any(isinstance(source, Repeat | Mix) for source in stage.walk())
        return Deal((stage,), share, scattered=periodic)
    if stage.counts_elements:
        raise IndivisibleError(stage, "counts the elements of a stream")
    if isinstance(stage, Interleave) and _too_few(stage.input, share.count):
        return Deal((stage,), share)
    return stage.with_inputs([_dealt(source, share) for source in stage.inputs])


def _deals_better_below(stage: Stage) -> bool:
    """Repetitions are dealt one by one, and records rather than whole batches."""
    if isinstance(stage, Repeat | Unbatch) or (
        isinstance(stage, Batch) and not stage.drop_remainder
    ):
        return True
    is_plain = isinstance(stage, Transform) and not stage.counts_elements
    return is_plain and _deals_better_below(stage.input)


def _too_few(stage: Stage, lanes: int) -> bool:
    """Whether `stage` has too few elements, such as files, to keep all lanes busy."""
    if stage.length is None or stage.length == ENDLESS:
        return False
    longest = -(-stage.length // lanes)
    return stage.length < lanes or (
        lanes <= _FEW_LANES and longest * lanes > _BALANCED * stage.length
    )
