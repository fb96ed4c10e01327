"""Checks for users' own sources, functions and pipelines."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrebatch.dataset import Dataset
from jaxrebatch.devices.batch import Batch
from jaxrebatch.devices.loader import Loader
from jaxrebatch.elements.ragged import Ragged
from jaxrebatch.elements.tree import flatten, is_node, join_path, leaf_name, leaf_paths
from jaxrebatch.optimize.driver import optimize
from jaxrebatch.runtime.iterator import Iterator
from jaxrebatch.stages.stage import outline_stages


def assert_resumable(dataset: Dataset | Loader, *, steps: int = 100) -> None:
    """Checks that a state saved at any of the first `steps` steps gives the same rest.

    It fails for a source or function that is not deterministic, or that keeps state of its own.

    >>> jr.testing.assert_resumable(jr.range(10).shuffle().map(lambda x: x + 1).batch(3))
    """

    def start() -> Iterator[Any]:
        return dataset.epoch(0) if isinstance(dataset, Loader) else iter(dataset)

    with start() as iterator:
        states, expected = [iterator.get_state()], []
        for element in itertools.islice(iterator, steps):
            expected.append(element)
            states.append(iterator.get_state())
    for step, state in enumerate(states):
        with start() as iterator:
            iterator.set_state(json.loads(json.dumps(state)))
            rest = list(itertools.islice(iterator, steps - step))
        where = f"after restoring the state of step {step}"
        remedy = "Sources and functions must be deterministic: take randomness from random_map."
        if len(rest) != len(expected) - step:
            raise AssertionError(
                f"{len(rest)} elements follow {where}, not {len(expected) - step}. {remedy}"
            )
        for number, pair in enumerate(zip(expected[step:], rest, strict=True), step):
            if (path := _difference(*pair)) is not None:
                raise AssertionError(
                    f"element {number} differs in {leaf_name(path)} {where}. {remedy}"
                )


def _difference(first: Any, second: Any, path: str = "") -> str | None:
    """The path of the first leaf in which two elements differ."""
    (ours, structure), (theirs, their_structure) = (
        flatten(_comparable(tree), _needs_opening) for tree in (first, second)
    )
    if structure != their_structure:
        return path
    for leaf, a, b in zip(leaf_paths(structure), ours, theirs, strict=True):
        name = join_path(path, leaf)
        if _needs_opening(a) or _needs_opening(b):
            if (found := _difference(a, b, name)) is not None:
                return found
        elif not _equal(np.asarray(a), np.asarray(b)):
            return name
    return None


def _needs_opening(value: Any) -> bool:
    kind: Any = type(value)
    is_plain_object = hasattr(value, "__dict__") and kind.__eq__ is object.__eq__
    is_array = hasattr(value, "__array__") and not isinstance(value, Ragged)
    is_leaf = not is_node(value)
    return is_leaf and not is_array and (is_plain_object or isinstance(value, Ragged | Mapping))


def _comparable(value: Any) -> Any:
    if isinstance(value, Batch):  # Padding rows may be copies of any real row.
        return {
            "mask": value.to_host(value.mask),
            "data": value.to_host(value.data),
            "host": value.host,
        }
    if isinstance(value, Ragged):
        return {"values": value.values, "offsets": value.offsets}
    if isinstance(value, Dataset):
        return list(value)
    if not _needs_opening(value):
        return value
    return dict(value if isinstance(value, Mapping) else vars(value))


def _equal(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return a.tolist() == b.tolist() if a.dtype.hasobject else a.tobytes() == b.tobytes()


def assert_next(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """Checks that the plan that runs, after optimizing, ends with stages of these `names`.

    `with_options` does not count. Returns the dataset, so that it can stand in a chain.

    >>> _ = jr.testing.assert_next(jr.range(8).batch(4).rebatch(num_replicas=2), ["range", "batch"])
    """
    plan = optimize(dataset.plan, dataset.plan.options).plan
    running = [stage.name for _, stage in outline_stages(plan) if stage.name != "with_options"]
    if not names or running[-len(names) :] != list(names):
        raise AssertionError(
            f"the plan that runs is {running}, which does not end with {list(names)}."
        )
    return dataset
