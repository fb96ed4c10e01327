"""Reading single elements of an indexed plan."""

from typing import final

from jaxrebatch.elements.arrays import Index
from jaxrebatch.elements.blocks import Block, Columns
from jaxrebatch.elements.columns import row_reader
from jaxrebatch.elements.tree import Tree
from jaxrebatch.runtime.execution import Execution
from jaxrebatch.runtime.handover import popped
from jaxrebatch.runtime.resources import Resources
from jaxrebatch.stages.flow import Rows
from jaxrebatch.stages.randomness import FIRST_EPOCH
from jaxrebatch.stages.sources import InMemory, Range
from jaxrebatch.stages.stage import Stage

_PAGE_SIZE, _MOST_PAGES = 1 << 16, 16
_READS_PER_PAGE = 32  # Running the plan for so many single rows takes as long as listing a page.


@final
class Indexer:
    """Keeps its executions between calls, and with them the order that a shuffle has worked out."""

    def __init__(self, plan: Stage) -> None:
        self._plan = plan
        self._idle: list[Execution] = []  # Callers on several threads each take their own.

    def element(self, position: int) -> Tree:
        """The element at `position` in the first epoch of the plan, which is prepared."""
        return self.block(range(position, position + 1)).elements()[0]

    def block(self, positions: range) -> Block:
        run = popped(self._idle) or Execution(self._plan, self._plan.options, Resources())
        block, error = run.read_once(Rows(positions, FIRST_EPOCH))
        self._idle.append(run)
        if error is not None:
            raise error
        return block


@final
class RowIndexer:
    """For a plan that only chooses among rows in memory: lists which, where many are asked for."""

    def __init__(self, plan: Stage, source: InMemory) -> None:
        numbers = Range((), 0, len(source.block), 1)
        self._numbers = Indexer(plan.rewrite(lambda stage: numbers if stage is source else stage))
        self._length, self._read = plan.length or 0, row_reader(source.block)
        self._pages: dict[int, Index] = {}
        self._misses: dict[int, int] = {}

    def element(self, position: int) -> Tree:
        page, place = divmod(position, _PAGE_SIZE)
        if (rows := self._pages.get(page)) is not None:
            return self._read(rows.item(place))
        if len(self._misses) > _MOST_PAGES:  # The reads are too scattered for pages to pay.
            self._misses = {}
        self._misses[page] = misses = self._misses.get(page, 0) + 1
        if misses < _READS_PER_PAGE:
            return self._read(self._rows(position, 1).item())
        rows = self._rows(position - place, _PAGE_SIZE)
        self._misses.pop(page, None)
        self._pages = dict([*self._pages.items(), (page, rows)][-_MOST_PAGES:])
        return self._read(rows.item(place))

    def _rows(self, start: int, most: int) -> Index:
        block = self._numbers.block(range(start, int(min(start + most, self._length))))
        assert isinstance(block, Columns)
        rows: Index = block.tree
        return rows


def indexer(plan: Stage) -> Indexer | RowIndexer:
    source, *others = plan.walk()
    if isinstance(source, InMemory) and all(stage.only_chooses for stage in others):
        return RowIndexer(plan, source)
    return Indexer(plan)
