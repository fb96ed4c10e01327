"""Reading single elements of an indexed plan."""

from typing import final

from jaxrebatch.elements.tree import Tree
from jaxrebatch.runtime.execution import Execution
from jaxrebatch.runtime.resources import Resources
from jaxrebatch.stages.flow import Rows
from jaxrebatch.stages.randomness import FIRST_EPOCH
from jaxrebatch.stages.stage import Stage


@final
class Indexer:
    """Keeps its executions between calls, and with them the order that a shuffle has worked out."""

    def __init__(self, plan: Stage) -> None:
        self._plan = plan
        self._idle: list[Execution] = []  # Callers on several threads each take their own.

    def element(self, position: int) -> Tree:
        """The element at `position` in the first epoch of the plan, which is prepared."""
        resources = Resources()
        try:
            run = self._idle.pop()
            run.restart(resources)
        except IndexError:
            run = Execution(self._plan, self._plan.options, resources)
        try:
            rows = Rows(range(position, position + 1), FIRST_EPOCH)
            block, error = run.read(run.plan, rows).outcome()
        finally:
            resources.release(wait=True)
        self._idle.append(run)
        if error is not None:
            raise error
        return block.elements()[0]
