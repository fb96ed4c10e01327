"""A plan on a mesh: which lanes this host runs, and where their rows go."""

import dataclasses
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.devices import policy as policies
from jaxrebatch.devices.capacity import Capacity
from jaxrebatch.devices.lanes import Intake, Lane
from jaxrebatch.devices.layout import Layout
from jaxrebatch.devices.policy import Policy
from jaxrebatch.devices.staging import Slots
from jaxrebatch.devices.target import Target
from jaxrebatch.elements.arrays import Index
from jaxrebatch.elements.blocks import Columns
from jaxrebatch.optimize import division
from jaxrebatch.optimize.rules import lending
from jaxrebatch.runtime.execution import Execution
from jaxrebatch.runtime.extension import with_seams
from jaxrebatch.runtime.pacing import block_bytes
from jaxrebatch.runtime.resources import Resources
from jaxrebatch.runtime.state import Position, fingerprint
from jaxrebatch.stages.batching import Batching
from jaxrebatch.stages.flow import Rows
from jaxrebatch.stages.randomness import FIRST_EPOCH
from jaxrebatch.stages.stage import Share, Stage

logger = logging.getLogger("jaxrebatch")


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Distribution:
    """Methods take the number of lanes, since a restored iterator adopts that of its state."""

    plan: Stage
    batching: Batching
    target: Target
    policy: Policy
    capacity: Capacity

    @cached_property
    def own_lane(self) -> int | None:
        """With policy "off", this host's lane: -1 if it holds no rows."""
        if self.policy.name != "off":
            return None
        hosts = list(dict.fromkeys(min(hosts) for hosts in self.target.holders))
        return hosts.index(jax.process_index()) if self.target.held else -1

    @cached_property
    def block_bytes(self) -> int:
        return block_bytes(self.plan, self.plan.options)

    def _reads_own_rows(self, lanes: int) -> bool:
        holds_all = len(self.target.held) == self.target.shards
        return lanes == 1 and self.policy.name == "rows" and not holds_all

    def lanes_may_differ(self, lanes: int) -> bool:
        """Whether hosts may run out of data at different steps."""
        return lanes > 1 or (self.policy.name == "off" and not self.target.is_local)

    def pad_values(self, lanes: int) -> Callable[[str], Any] | None:
        pads_apart = self.lanes_may_differ(lanes) or self.policy.name == "rows"
        return division.pad_values(self.plan) if pads_apart else None

    @cached_property
    def _layouts(self) -> dict[tuple[int, int], tuple[Layout, Slots]]:
        return {}

    def layout(self, lanes: int, size: int | None = None) -> tuple[Layout, Slots]:
        """The layout of batches whose full size is `size`, and the slots of this host's lanes."""
        size = size if size and not self.lanes_may_differ(lanes) else max(self.batching.sizes)
        if (lanes, size) not in self._layouts:
            self._layouts[lanes, size] = self._new_layout(lanes, size)
        return self._layouts[lanes, size]

    def _new_layout(self, lanes: int, size: int) -> tuple[Layout, Slots]:
        target, microbatches = self.target, self.target.microbatches or 1
        if self.own_lane is not None:  # The host with the fewest shards must fit its batch.
            fewest = min(map(target.holders.count, set(target.holders)))
            size = -(-size // (fewest * microbatches)) * target.shards * microbatches
        layout = Layout(size, target.shards, target.held, microbatches, lanes)
        in_order = (np.arange(len(layout.local_rows)),) * 2
        if self.own_lane is not None:
            return layout, {self.own_lane: in_order} if target.held else {}
        if lanes == 1:  # Even a host without rows follows a single lane, to count its steps.
            return layout, {
                0: in_order if self._reads_own_rows(1) else (in_order[0], layout.local_rows)
            }
        return layout, layout.lane_slots

    @cached_property
    def _lane_plans(self) -> dict[tuple[int, int], Stage]:
        return {}

    def lane_plan(self, lanes: int, number: int) -> Stage:
        """Later passes get the same plan, which is optimized by then."""
        if (lanes, number) not in self._lane_plans:
            # Staging copies ragged rows into their shards, so they need no copy before.
            self._lane_plans[lanes, number] = lending(self._new_lane_plan(lanes, number))
        return self._lane_plans[lanes, number]

    def _new_lane_plan(self, lanes: int, number: int) -> Stage:
        layout, _ = self.layout(lanes)
        if self._reads_own_rows(lanes):
            return division.by_rows(self.plan, layout.local_rows).own
        if lanes == 1 or self.own_lane is not None:
            return self.plan
        return division.lane_plan(
            self.plan, Share(number, lanes, rotates=True), layout.lane_size(number)
        )

    def open_lane(self, number: int, position: Position, resources: Resources) -> Lane:
        seamed = (
            dataclasses.replace(self, plan=with_seams(self.plan, position.seams))
            if position.seams
            else self
        )
        run = Execution(seamed.lane_plan(position.lanes, number), self.plan.options, resources)
        epoch = FIRST_EPOCH.repetition(position.epoch)
        if position.lanes > 1:
            epoch = epoch.branch(0, number)
        lane = Lane(
            run.open(run.plan, epoch, position.states[number]), Intake(self.target, self.batching)
        )
        if self._reads_own_rows(position.lanes):
            sizes = Execution(
                division.by_rows(seamed.plan, np.arange(1)).sizes, self.plan.options, Resources()
            )

            def global_sizes(first: int, count: int) -> Index:
                block, _ = sizes.read(
                    sizes.plan, Rows(np.arange(first, first + count), epoch)
                ).outcome()
                found = block.tree if isinstance(block, Columns) else block.elements()
                return np.asarray(found, np.int64)

            lane.global_sizes = global_sizes
        return lane

    def position(self, step: int, epoch: int, lanes: int, capacities: Any) -> Position:
        """The start of a pass."""
        policy = "off" if self.own_lane is not None else "source" if lanes > 1 else None
        states: dict[int, Any] = {number: {} for number in self.layout(lanes)[1]}
        return Position(step, epoch, lanes, policy, states, {}, capacities)

    def adopt(self, position: Position) -> Position:
        lanes = position.lanes
        if self.own_lane is not None and lanes != self.policy.lanes:
            raise ValueError(
                f'set_state: the state was saved with policy="off" on {lanes} hosts, and this run '
                f"has {self.policy.lanes}. Restore it on the same layout."
            )
        if lanes > 1 and self.own_lane is None:
            obstacle = policies.source_obstacle(
                self.plan, self.batching, self.target, lanes, asked=True
            )
            if obstacle:
                raise ValueError(f"set_state: the state has {lanes} lanes, but {obstacle}.")
        needed = self.layout(lanes)[1]
        if missing := sorted(needed.keys() - position.states.keys()):
            raise ValueError(
                f"set_state: this host needs lane {missing[0]} of {lanes}, which the state lacks. "
                "Pass the list of all hosts' states, or restore through Orbax."
            )
        if self.policy.name == "source" and lanes < len(set(self.target.holders)):
            logger.warning(
                "The state has %d lanes, fewer than the hosts, so several hosts read the same "
                "records. To allow for more hosts, start runs with lanes=.",
                lanes,
            )
        return dataclasses.replace(
            position, states={number: position.states[number] for number in needed}
        )

    def start(self, position: Position) -> dict[str, Any]:
        """What hosts compare before the first step."""
        is_shared = self.own_lane is None
        return {
            "plan": fingerprint(self.plan, open_ended=False) if is_shared else [],
            "settings": {
                "step": position.step,
                "epoch": position.epoch,
                "policy": self.policy.name,
                "number of lanes": position.lanes,
                "batch size": self.batching.sizes,
                "microbatches": self.target.microbatches,
                "sharding": f"{dict(self.target.mesh.shape)}, {self.target.default}, {self.target.specs}",
                "capacity": repr(self.capacity),
            },
            "lanes": {str(n): state.get("count", 0) for n, state in position.states.items()},
        }
