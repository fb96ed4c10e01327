"""A dataset of global batches on a mesh."""

import dataclasses
import logging
import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import final

from jaxrebatch.devices import policy as policies
from jaxrebatch.devices.batch import Batch
from jaxrebatch.devices.capacity import Capacity
from jaxrebatch.devices.distribution import Distribution
from jaxrebatch.devices.placement import Placer, assembler
from jaxrebatch.devices.policy import Policy
from jaxrebatch.devices.rounds import Rounds
from jaxrebatch.devices.supply import MeshFeed
from jaxrebatch.devices.target import Target
from jaxrebatch.elements.blocks import scalar_has_no_rows
from jaxrebatch.elements.spec import UNKNOWN
from jaxrebatch.elements.tree import by_path, check_paths
from jaxrebatch.optimize.driver import explain
from jaxrebatch.runtime.execution import prepare
from jaxrebatch.runtime.iterator import Iterator, Progress
from jaxrebatch.runtime.resources import Resources
from jaxrebatch.runtime.tables import plan_table
from jaxrebatch.stages import checks
from jaxrebatch.stages.batching import ENDLESS, Batching
from jaxrebatch.stages.stage import Stage, known_length, known_spec, outline_plan

logger = logging.getLogger("jaxrebatch")


@final
class Loader:
    """What `Dataset.distribute` gives. Each `iter(loader)` is the next epoch, as `jr.Batch`es.

    >>> loader = jr.range(10).shuffle().batch(8).distribute()
    >>> len(loader), [int(mask.sum()) for _, mask in loader]
    (2, [8, 2])
    >>> iter(loader).epoch
    1
    """

    def __init__(
        self,
        plan: Stage,
        target: Target,
        *,
        batch_size: int | None,
        capacity: Capacity,
        policy: str,
        lanes: int | None,
        prefetch: int,
        timeout: float,
    ) -> None:
        batching = plan.batching
        if batch_size is not None:
            batching = Batching((batch_size,), nonempty=batching is None or batching.nonempty)
        if batching is None:
            raise ValueError(
                "distribute: the dataset has no batches. Add batch(size) before distribute, or "
                "pass batch_size= if its elements are batches already."
            )
        _check_leaves(plan, target, capacity)
        self._plan, self._batching, self._target = plan, batching, target
        self._asked, self._capacity = (policy, lanes), capacity
        self._prefetch, self._timeout = prefetch, timeout
        self._policy = policies.choose(plan, batching, target, policy, lanes)
        if policy == "auto" and self._policy.name == "whole" and not target.is_local:
            logger.warning("distribute uses %s", self._policy)
        self._next_epoch = 0
        self._latest: dict[int, Progress] = {}  # Of the last few passes, by epoch.
        self._spec_capacities: Mapping[str, int] = {}

    @cached_property
    def _feed(self) -> MeshFeed:
        plan = prepare(self._plan)  # Filling a cache may change what the plan shows.
        self._policy = policies.choose(plan, self._batching, self._target, *self._asked)
        distribution = Distribution(
            plan, self._batching, self._target, self._policy, self._capacity
        )
        feed = MeshFeed(distribution, self._prefetch, self._timeout, Placer(self._target))
        weakref.finalize(self, feed.head_starts.stop)
        if feed.joint_passes:
            weakref.finalize(self, feed.joint_passes.stop)
        return feed

    def __iter__(self) -> Iterator[Batch]:
        self._next_epoch += 1
        return self.epoch(self._next_epoch - 1)

    def epoch(self, n: int) -> Iterator[Batch]:
        """The iterator of pass `n`. It does not change which pass `iter(loader)` gives next.

        >>> loader = jr.range(10).batch(8).distribute()
        >>> loader.epoch(3).step
        6
        """
        n, feed = checks.integer("epoch", "n", n, least=0), self._feed
        latest = self._latest.get(n - 1) or next(reversed(self._latest.values()), None)
        lanes = latest.lanes if latest else self._policy.lanes
        steps = feed.steps(lanes)
        step = n * int(steps) if n and steps is not None and steps != ENDLESS else 0
        if n - 1 in self._latest:
            step = self._latest[n - 1].step
        known = [*self._spec_capacities.items(), *(latest.capacities.items() if latest else ())]
        start = feed.distribution.position(step, n, lanes, dict(sorted(known)))
        return Iterator(feed, start, self._follow)

    def _follow(self, epoch: int, progress: Progress, restored: bool) -> None:
        if restored:
            self._latest, self._next_epoch = {}, epoch + 1
        self._latest.pop(epoch, None)
        self._latest = dict([*self._latest.items(), (epoch, progress)][-4:])

    def __len__(self) -> int:
        """The steps in one pass. Raises `TypeError` if that is unknown or endless."""
        latest = next(reversed(self._latest.values()), None)
        return known_length(
            self._feed.steps(latest.lanes if latest else self._policy.lanes), "loader"
        )

    def __bool__(self) -> bool:
        return True

    @cached_property
    def element_spec(self) -> Batch:
        """The first step as `jax.ShapeDtypeStruct`s with shardings. It reads one batch on the host.

        >>> data, mask = jr.range(20).batch(12).distribute().element_spec
        >>> data.shape, data.dtype, data.sharding.spec
        ((16,), dtype('int32'), P('data',))
        """
        distribution = self._feed.distribution
        if distribution.own_lane is None:
            distribution = dataclasses.replace(distribution, policy=Policy("whole", 1, ""))
        start, resources = distribution.position(0, 0, distribution.policy.lanes, {}), Resources()
        lanes = {
            number: distribution.open_lane(number, start, resources) for number in start.states
        }
        try:
            first = next(iter(Rounds(distribution, start, lanes, None, resources.copiers)), None)
        finally:
            for lane in lanes.values():
                lane.cursor.close()
            resources.release(wait=True)
        if first is None:
            raise ValueError("element_spec: the loader has no batch to take shapes from.")
        self._spec_capacities = first.capacities
        specs = [form.spec for form, _ in self._feed.placer.arrays(first.staged)]
        data, mask = assembler(first.staged)(specs, 0)
        return Batch(data, mask)

    def explain(self) -> str:
        """The plan as written, the plan that runs, the rules that fired, and how hosts divide the work.

        >>> print(jr.range(8).batch(4).distribute().explain().splitlines()[-1])
          policy "rows", 1 lane: the plan is indexed and row-wise, so each host reads its own rows
        """
        return f"{explain(self._plan)}\nOn the mesh:\n  {self._label()}\n  {self._policy}"

    def _label(self) -> str:
        mesh, size = dict(self._target.mesh.shape), max(self._batching.sizes)
        return f"distribute(mesh={mesh}, axis={self._target.axes}, batch_size={size})"

    def __repr__(self) -> str:
        return "\n  ".join(["Loader:", *outline_plan(self._plan), self._label()])

    def _repr_html_(self) -> str:
        return plan_table(self._plan, [self._label()], str(self._policy))


def _check_leaves(plan: Stage, target: Target, capacity: Capacity) -> None:
    """Raises now for what the plan shows to be wrong."""
    specs = by_path(known_spec(plan))
    with checks.naming("distribute"):
        if UNKNOWN not in specs.values():
            check_paths(target.specs, list(specs), "specs=")
            if isinstance(capacity, Mapping):
                check_paths(
                    capacity, [path for path, spec in specs.items() if spec.ragged], "capacity="
                )
        for path, spec in specs.items():
            if spec.shape == () and target.needs_rows(path):
                raise ValueError(
                    f'{scalar_has_no_rows(path)} Or replicate it with specs={{"{path}": P()}}.'
                )
