"""The format of an iterator's state, and the fingerprint that ties it to a plan."""

import copy
import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxrebatch.elements.encoding import digest
from jaxrebatch.stages.flow import State
from jaxrebatch.stages.selection import Repeat, Select
from jaxrebatch.stages.stage import Stage

FORMAT = "jaxrebatch"
VERSION = 1


@dataclasses.dataclass(frozen=True)
class Position:
    """Where an iterator stands in the global stream."""

    step: int = 0
    epoch: int = 0
    lanes: int = 1
    # How the plan is divided among several lanes: "source" or "off".
    policy: str | None = None
    # The states of the lanes that this host knows. An empty one is at its start.
    states: Mapping[int, State] = dataclasses.field(default_factory=lambda: {0: {}})
    # Where an earlier end of the data cut a batch or a window short: see `extension`.
    seams: Mapping[int, tuple[int, int]] = dataclasses.field(default_factory=dict)
    # The capacity that each ragged leaf has grown to, under "<rows per shard>:<path>".
    capacities: Mapping[str, int] = dataclasses.field(default_factory=dict)
    # Later steps that were delivered already, to a device that ran ahead of the others.
    ahead: tuple[int, ...] = ()


def open_ends(plan: Stage) -> list[Stage]:
    """The final `take` and the last `repeat`, whose counts may change so as to extend a run."""
    ends: list[Stage] = []
    while len(plan.inputs) == 1 and plan.keeps_prefix:
        if isinstance(plan, Repeat):
            return [*ends, plan]
        if isinstance(plan, Select) and plan.name == "take" and not ends:
            ends.append(plan)
        plan = plan.input
    return ends


def counts(plan: Stage) -> list[int | None]:
    return [next(iter(stage.arguments().values())) for stage in open_ends(plan)]


def fingerprint(plan: Stage, *, open_ended: bool = True) -> list[str]:
    ends = open_ends(plan) if open_ended else []
    return [
        stage.label({} if stage in ends else stage.arguments())
        for stage in plan.walk()
        if not stage.runtime_only
    ]


def to_json(plan: Stage, position: Position) -> dict[str, Any]:
    state = {
        "format": FORMAT,
        "version": VERSION,
        "plan": fingerprint(plan),
        "counts": counts(plan),
        "step": position.step,
        "epoch": position.epoch,
        "lane_count": position.lanes,
        "policy": position.policy,
        "seams": {str(depth): seam for depth, seam in position.seams.items()},
        "capacities": dict(position.capacities),
        "ahead": position.ahead,
        "lanes": {str(lane): state or {"count": 0} for lane, state in position.states.items()},
    }
    # The round trip leaves plain JSON that shares nothing with the iterator.
    plain: dict[str, Any] = json.loads(json.dumps(state))
    return plain | {"checksum": digest(plain)}


def from_json(plan: Stage, saved: Any, own_lane: int | None) -> tuple[Position, list[int | None]]:
    """The position in one state or several hosts' states, and the counts they were saved under.

    `own_lane` is this host's lane if each host has a plan of its own.
    """
    states = list(saved) if isinstance(saved, list | tuple) else [saved]
    for state in states or [None]:
        _check_intact(state)
    states = [state for state in states if str(own_lane) in state["lanes"]] or states
    if 1 < len(states) == jax.process_count() and all(state["lane_count"] == 1 for state in states):
        states = [states[jax.process_index()]]  # Each host may have had an iterator of its own.
    first = states[0]
    if (first["policy"] == "off") != (own_lane is not None):
        raise ValueError(
            'set_state: a state saved with policy="off" restores only with that policy and on the '
            "same layout of hosts, and no other state does. Distribute it as it was saved."
        )
    for key in sorted(first.keys() - {"lanes", "checksum"}):
        if any(state[key] != first[key] for state in states):
            raise ValueError(
                f'set_state: the states differ in "{key}". Give states that the hosts of one run '
                "saved at the same step."
            )
    check_same_plan(first["plan"], fingerprint(plan))
    lanes = {int(lane): inner for state in states for lane, inner in state["lanes"].items()}
    seams = {int(depth): (seam[0], seam[1]) for depth, seam in first["seams"].items()}
    position = Position(
        first["step"],
        first["epoch"],
        first["lane_count"],
        first["policy"],
        copy.deepcopy(lanes),
        seams,
        dict(first["capacities"]),
        tuple(first["ahead"]),
    )
    return position, first["counts"]


def _check_intact(state: Any) -> None:
    remedy = "Pass what get_state() returned, unchanged, or restore an earlier checkpoint."
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ValueError(f"set_state: this is not an iterator's state, or it is damaged. {remedy}")
    if isinstance(version := state.get("version"), int) and version > VERSION:
        raise ValueError(
            f"set_state: the state has format version {version}, which is newer than the version "
            f"{VERSION} that this jaxrebatch reads. Upgrade jaxrebatch."
        )
    try:
        intact = state.get("checksum") == digest(
            {k: v for k, v in state.items() if k != "checksum"}
        )
    except TypeError:
        intact = False
    if not intact:
        raise ValueError(f"set_state: the state is damaged: its checksum does not match. {remedy}")


def first_difference(ours: Sequence[str], theirs: Sequence[str]) -> tuple[str, str] | None:
    pairs = itertools.zip_longest(ours, theirs, fillvalue="no further stage")
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def check_same_plan(saved: Sequence[str], current: Sequence[str]) -> None:
    if difference := first_difference(saved, current):
        raise ValueError(
            f"set_state: the state is from another pipeline, which has {difference[0]} where this "
            f"one has {difference[1]}. Build the pipeline as it was saved, or start it afresh."
        )
