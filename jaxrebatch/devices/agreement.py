"""What lanes and hosts must agree on before a step: whether there is one, and its shapes.

An offer covers some steps, and is plain JSON. Merging offers is the same job for the lanes of one
host as for all hosts.
"""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from jaxrebatch.elements.tree import leaf_name
from jaxrebatch.runtime.state import first_difference


class Offer(TypedDict):
    steps: int
    ended: bool  # Nothing follows these steps, so it takes part in any number with masked rows.
    filled: list[bool]
    # For each step, a `describe` text, or None without a batch.
    forms: list[str | None]
    # For each ragged leaf and step: the most values in a shard, and the longest row.
    needs: dict[str, list[tuple[int, int]]]
    # What is raised after these steps.
    error: str | None


class DisagreementError(ValueError):
    pass


def describe(structure: str, leaves: Mapping[str, tuple[str, Sequence[int | None] | None]]) -> str:
    """A batch's structure, and each leaf's dtype and shape without the rows."""
    return json.dumps([structure, leaves])


@functools.lru_cache(maxsize=256)
def shapes_in(form: str) -> dict[str, tuple[int | None, ...]]:
    return {path: tuple(shape or ()) for path, (_, shape) in json.loads(form)[1].items()}


@functools.lru_cache(maxsize=256)
def merged_form(ours: str, theirs: str, can_pad: bool) -> str:
    """The form that holds both. With `can_pad`, dimensions that differ take the larger size."""
    (structure, leaves), (their_structure, their_leaves) = json.loads(ours), json.loads(theirs)
    if structure != their_structure:
        raise DisagreementError(
            f"one batch has the structure {structure}, another {their_structure}"
        )
    merged = {}
    for path, (dtype, shape) in leaves.items():
        their_dtype, their_shape = their_leaves[path]
        sizes = list(itertools.zip_longest(shape or (), their_shape or ()))
        pads = can_pad and all(a == b or None not in (a, b) for a, b in sizes)
        if dtype != their_dtype or (shape != their_shape and not pads):
            raise DisagreementError(
                f"{leaf_name(path)} has rows of shape {tuple(shape or ())} and dtype {dtype} in one "
                f"batch, and of shape {tuple(their_shape or ())} and dtype {their_dtype} in another"
            )
        merged[path] = (dtype, shape and [a if a == b else max(a, b) for a, b in sizes])
    return describe(structure, merged)


def disagreement(error: DisagreementError, who: str) -> str:
    return (
        f"distribute: {who} disagree: {error}. Give the leaf one dtype and shape, or use "
        'padded_batch, batch(ragged=...) or policy="whole".'
    )


def merge(offers: Sequence[Offer], can_pad: bool, who: str) -> Offer:
    """The offer for the steps that all of `offers` are ready for."""
    if len(offers) == 1:
        return offers[0]
    going = [offer for offer in offers if not offer["ended"]]
    steps = (
        min(o["steps"] for o in going) if going else max((o["steps"] for o in offers), default=0)
    )
    error = next((o["error"] for o in going if o["error"] and o["steps"] == steps), None)
    forms: list[str | None] = []
    try:
        for options in itertools.islice(
            itertools.zip_longest(*(o["forms"] for o in offers)), steps
        ):
            distinct = list(dict.fromkeys(filter(None, options)))
            forms.append(
                functools.reduce(lambda a, b: merged_form(a, b, can_pad), distinct)
                if distinct
                else None
            )
    except DisagreementError as found:
        steps, error = len(forms), disagreement(found, who)
    filled = itertools.zip_longest(*(offer["filled"] for offer in offers))
    needs = {}
    for path in dict.fromkeys(path for offer in offers for path in offer["needs"]):
        pairs = itertools.zip_longest(*(o["needs"].get(path, ()) for o in offers), fillvalue=(0, 0))
        needs[path] = [(max(a for a, _ in step), max(b for _, b in step)) for step in pairs][:steps]
    return Offer(
        steps=steps,
        ended=not going and not error,
        filled=list(map(any, filled))[:steps],
        forms=forms,
        needs=needs,
        error=error,
    )


def start_mismatch(starts: Sequence[Mapping[str, Any]]) -> str | None:
    """How the hosts' pipelines or positions differ, if they do."""
    lanes: dict[str, tuple[int, str]] = {}
    for host, start in enumerate(starts):
        if difference := first_difference(starts[0]["plan"], start["plan"]):
            return (
                f"distribute: the hosts run different pipelines: host 0 has {difference[0]} where "
                f"host {host} has {difference[1]}. Build the same dataset on every host, or pass "
                'policy="off" if you shard by hand.'
            )
        for key, value in start["settings"].items():
            if value != (first := starts[0]["settings"][key]):
                return (
                    f"distribute: the hosts differ in their {key}: host 0 has {first}, host {host} "
                    f"has {value}. Distribute alike, and restore the same checkpoint, on every host."
                )
        for lane, position in start["lanes"].items():
            if (other := lanes.setdefault(lane, (host, position)))[1] != position:
                return (
                    f"distribute: host {other[0]} and host {host} are at different positions in lane "
                    f"{lane}. Restore the same checkpoint on every host."
                )
    return None
