"""Restoring a state under another count of the last `repeat` or the final `take`.

A run that ended with a short batch or window goes on from the row after it. An indexed plan counts
its position in batches, so it gets a seam there: a stage that starts cutting anew.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrebatch.runtime.state import Position, counts, open_ends
from jaxrebatch.stages.batching import ENDLESS
from jaxrebatch.stages.rebatch import Unbatch
from jaxrebatch.stages.selection import Repeat, Select
from jaxrebatch.stages.shuffle import Shuffle
from jaxrebatch.stages.stage import Stage

# By a stage's depth below the top of the plan: its position at the seam, and its input's.
type Seams = Mapping[int, tuple[int, int]]


def with_seams(plan: Stage, seams: Seams, depth: int = 0) -> Stage:
    if not any(seam >= depth for seam in seams):
        return plan
    if plan.runtime_only:
        return plan.with_inputs([with_seams(plan.input, seams, depth)])
    plan = plan.with_inputs([with_seams(plan.input, seams, depth + 1)])
    if depth not in seams:
        return plan
    return Select((_after(plan, seams[depth][1]),), "slice", start=-seams[depth][0])


def _after(stage: Stage, consumed: int) -> Stage:
    return (
        stage.with_inputs([Select((stage.input,), "slice", start=consumed)]) if consumed else stage
    )


def extended(plan: Stage, position: Position, saved_counts: Sequence[int | None]) -> Position:
    """`position`, which was saved under `saved_counts`, as a position in `plan`."""
    if list(saved_counts) == counts(plan):
        return position
    ends = open_ends(plan)
    pairs = zip(counts(plan), saved_counts, strict=True)
    is_shorter = any(_endless(now) < _endless(before) for now, before in pairs)
    is_position = plan.indexed and position.lanes == 1
    seams = dict(position.seams)
    stages = [stage for stage in plan.walk() if not stage.runtime_only][::-1]
    try:
        if any(map(_is_cut_short, position.states.values())) or (is_shorter and not is_position):
            raise _RefusedError
        if position.lanes == 1:
            old = _recounted(plan, dict(zip(ends, saved_counts, strict=True)))
            _add_seams(old, plan, stages.index(ends[-1]), position, seams)
    except _RefusedError:
        raise ValueError(
            f"set_state: the state was saved with a count of {list(saved_counts)} for "
            f"{' and '.join(stage.name for stage in ends)}, and this pipeline has {counts(plan)}. "
            "It lies past the end, or inside a window or batch that the end cuts short, so records "
            "would be repeated and lost. Restore it with the saved count, or use an earlier state."
        ) from None
    return dataclasses.replace(position, seams=seams)


class _RefusedError(Exception):
    pass


def _endless(count: int | None) -> float:
    return ENDLESS if count is None else count


def _is_cut_short(state: Any) -> bool:
    if isinstance(state, dict):
        return "cut_short" in state or any(map(_is_cut_short, state.values()))
    return isinstance(state, list) and any(map(_is_cut_short, state))


def _recounted(plan: Stage, changes: dict[Stage, int | None]) -> Stage:
    if not changes:
        return plan
    source = _recounted(plan.input, {end: n for end, n in changes.items() if end is not plan})
    if plan not in changes:
        return plan.with_inputs([source])
    field: dict[str, Any] = {"count" if isinstance(plan, Repeat) else "stop": changes[plan]}
    return dataclasses.replace(plan, inputs=(source,), **field)


def _add_seams(
    old: Stage, new: Stage, last: int, position: Position, seams: dict[int, tuple[int, int]]
) -> None:
    """Follows the position down both plans, as far as the stage at depth `last`."""
    state, earlier = position.states[0], position.seams
    count, finished, counts_rows = None, False, False
    for depth in range(last + 1):
        while old.runtime_only:
            old, new = old.input, new.input
        if not new.indexed:  # A stream counts its input's elements, so it needs no seam.
            state = state if new.transparent else state.get("input", {})
            old, new = old.input, new.input
            continue
        if count is None:
            count = state.get("count", 0)
            finished = count == with_seams(old, earlier, depth).length
            if count > (with_seams(new, earlier, depth).length or 0):
                raise _RefusedError
        start, consumed = earlier.get(depth, (0, 0))
        before, now = (
            _after(stage.with_inputs([with_seams(stage.input, earlier, depth + 1)]), consumed)
            for stage in (old, new)
        )
        count -= start
        is_identity = isinstance(old, Shuffle) and old.after_selection and not position.epoch
        used = count if is_identity else before.consumed(count)
        if (
            not is_identity
            and now.consumed(count) != used
            and not (counts_rows and old.makes_batches)
        ):
            can_restart = finished and count == before.length and now.consumed(count) > used
            if not can_restart or (isinstance(old, Shuffle) and old.after_selection):
                raise _RefusedError
            seams[depth] = (start + count, consumed + used)
        counts_rows = isinstance(old, Unbatch) or (counts_rows and not old.makes_batches)
        count, old, new = consumed + used, old.input, new.input
