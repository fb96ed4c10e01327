"""Choosing how hosts divide the work."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxrebatch.devices.layout import natural_lanes
from jaxrebatch.devices.target import HOST, Target
from jaxrebatch.optimize import division
from jaxrebatch.optimize.division import IndivisibleError
from jaxrebatch.stages.batching import Batching
from jaxrebatch.stages.stage import Share, Stage

POLICIES = ("auto", "rows", "source", "whole", "off")


@dataclasses.dataclass(frozen=True)
class Policy:
    name: str
    lanes: int
    why: str

    def __str__(self) -> str:
        return f'policy "{self.name}", {self.lanes} lane{"s" * (self.lanes > 1)}: {self.why}'


def choose(plan: Stage, batching: Batching, target: Target, name: str, lanes: int | None) -> Policy:
    """The policy that was asked for, or with "auto" the first that is right for the plan."""
    if name in ("rows", "whole", "off") and lanes not in (None, 1):
        raise ValueError(
            f'distribute: lanes={lanes} needs policy="source" or "auto", not "{name}".'
        )
    if name == "off":
        return _by_hand(target)
    if name == "whole":
        return Policy(name, 1, "every host makes every batch, as asked")
    reasons = []
    if name == "rows" or (name == "auto" and lanes in (None, 1)):
        if not (reason := _obstacle(lambda: _check_rows(plan, batching))):
            return Policy(
                "rows", 1, "the plan is indexed and row-wise, so each host reads its own rows"
            )
        reasons.append(f'not "rows", since {reason}')
    if name != "rows":
        count = lanes or min(
            natural_lanes(target.holders, target.microbatches or 1), max(batching.sizes)
        )
        if not (reason := source_obstacle(plan, batching, target, count, asked=name == "source")):
            return Policy("source", count, "; ".join(["each lane reads its own records", *reasons]))
        reasons.append(f'not "source", since {reason}')
    if name != "auto" or lanes not in (None, 1):
        raise ValueError(
            f'distribute: the policy is {reasons[-1]}. Change that stage, or use policy="auto" '
            "without lanes=."
        )
    return Policy("whole", 1, "; ".join(["every host makes every batch", *reasons]))


def _obstacle(check: Callable[[], object]) -> str | None:
    try:
        check()
    except IndivisibleError as error:
        return str(error)
    return None


def _check_rows(plan: Stage, batching: Batching) -> None:
    division.by_rows(plan, np.arange(1))
    if plan.batching and max(plan.batching.sizes) > max(batching.sizes):
        raise IndivisibleError(plan, "has larger batches than batch_size= says")


def source_obstacle(
    plan: Stage, batching: Batching, target: Target, lanes: int, *, asked: bool
) -> str | None:
    """What rules out `lanes` lanes. Whoever `asked` for them vouches for the batches' shapes."""
    if lanes > max(batching.sizes):
        return f"a batch of {max(batching.sizes)} rows has too few for {lanes} lanes"
    if lanes > 1 and len(set(batching.sizes)) > 1:
        return f"batches have the sizes {list(batching.sizes)}, and a lane gives a fixed number of rows"
    if lanes > 1 and not all(
        spec is HOST or target.needs_rows(path) for path, spec in target.specs.items()
    ):
        return "a leaf in specs= is replicated, and lanes could disagree on it"

    def check() -> None:
        division.lane_plan(plan, Share(0, lanes), 1)
        if not asked:
            division.check_shapes_can_agree(plan)

    return _obstacle(check)


def _by_hand(target: Target) -> Policy:
    if any(len(hosts) > 1 for hosts in target.holders) or not (
        target.is_local or target.splits_rows_alike
    ):
        raise ValueError(
            'distribute: with policy="off" each host brings its own rows, but hosts share rows on '
            'this mesh. Shard the batch over all hosts, or use policy="auto" and do not shard by hand.'
        )
    return Policy("off", len(set(target.holders)), "each host's batches are its rows, as asked")
