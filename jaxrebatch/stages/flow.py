"""How blocks flow between stages, and what the runtime offers a stage to that end.

An indexed stage answers `Rows` with a `Pending` block. A stream stage is a generator of blocks,
each with the marks that say how to resume after any of its elements.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from jaxrebatch.elements.arrays import Array, Defer, Index, as_index
from jaxrebatch.elements.blocks import Block, join_blocks
from jaxrebatch.elements.readings import Reading
from jaxrebatch.stages.randomness import Epoch

if TYPE_CHECKING:
    from jaxrebatch.stages.stage import Stage
    from jaxrebatch.stages.workers import Workers

# Plain JSON. The runtime owns two keys: "count", the elements produced so far, and "skip", how
# many elements to drop after resuming from the rest of the state. "cut_short" marks a state that
# holds only as long as the data ends where it did.
type State = dict[str, Any]
# Gives the state after the first k elements of a block. Marks are called late, and from any
# thread, so they close over values that never change, and over no data.
type Marks = Callable[[int], State]
type Stream = Iterator[tuple[Block, Marks]]


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Rows:
    """Elements of a stage, by position and epoch.

    Consecutive positions stay a `range` for as long as they can. Arithmetic on that is free, where
    each NumPy call lets go of the GIL and has to win it back from the consumer.
    """

    positions: Index | range
    epoch: Epoch

    @property
    def index(self) -> Index:
        return as_index(self.positions)

    @property
    def span(self) -> range | None:
        """The positions, if they are consecutive and of one epoch."""
        positions = self.positions
        return positions if isinstance(positions, range) and self.epoch.is_shared else None

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, chosen: Any) -> Rows:
        positions = self.positions if isinstance(chosen, slice) else self.index
        return Rows(positions[chosen], self.epoch.select(chosen))

    def at(self, positions: Index | range) -> Rows:
        return Rows(positions, self.epoch)

    def shifted(self, offset: int) -> Rows:
        span = self.span
        return self.at(
            range(span.start + offset, span.stop + offset) if span else self.index + offset
        )


class Outcome(NamedTuple):
    """The elements that were asked for, or those before the one that failed, and its error."""

    block: Block
    error: Exception | None = None


class Load(NamedTuple):
    """What a block takes up from its start until it is asked for."""

    workers: float = 0.0  # The share of a pool that it keeps busy.
    memory: float = 0.0  # The share of a buffer that its sources' rows fill.
    is_copying: bool = False  # Other threads can copy those rows meanwhile.


NO_LOAD = Load()


class Pending:
    """A block that is computed when first asked for. Workers may be busy with it already."""

    __slots__ = ("_compute", "_outcome", "load")

    def __init__(self, compute: Callable[[], Outcome], load: Load = NO_LOAD) -> None:
        self._compute: Callable[[], Outcome] | None = compute
        self.load = load

    def outcome(self) -> Outcome:
        if self._compute is not None:
            self._outcome, self._compute = self._compute(), None
        return self._outcome

    def then(self, change: Callable[[Block], Block | Outcome]) -> Pending:
        """Applies `change` to the block, which is short, but not empty, if an element failed."""

        def compute() -> Outcome:
            block, error = self.outcome()
            changed = change(block) if len(block) or error is None else block
            if isinstance(changed, Block):
                return Outcome(changed, error)
            return Outcome(changed.block, error if changed.error is None else changed.error)

        return Pending(compute, self.load)


def load_of(reads: Sequence[Pending], *, share_a_pool: bool) -> Load:
    workers, memory, is_copying = zip(*(read.load for read in reads), strict=True)
    return Load(sum(workers) if share_a_pool else max(workers), sum(memory), any(is_copying))


def in_turn(reads: Sequence[Pending]) -> Pending:
    """The blocks of `reads` as one, up to the first error."""

    def compute() -> Outcome:
        blocks = []
        for read in reads:
            block, error = read.outcome()
            blocks.append(block)
            if error is not None:
                break
        return Outcome(join_blocks(blocks), error)

    return reads[0] if len(reads) == 1 else Pending(compute, load_of(reads, share_a_pool=True))


type Work = Callable[[Block, Rows], Outcome]


class Chunk(NamedTuple):
    """Consecutive elements of an open stream."""

    block: Block
    first: int  # The position of the first element.
    marks: Marks  # Also defined for 0: the state before the chunk.

    def rows(self, epoch: Epoch) -> Rows:
        return Rows(range(self.first, self.first + len(self.block)), epoch)


class Cursor(Protocol):
    """An open stream. Its errors are raised in order, when the element at fault is next."""

    position: int

    def read(self, count: int) -> Chunk | None:
        """Between 1 and `count` elements, as many as come cheaply. None at the end."""

    def peek(self, count: int) -> Chunk:
        """The next `count` elements, unconsumed. Fewer mean that the end or an error follows."""

    def advance(self, count: int) -> None:
        """Consumes `count` elements that `peek` gave."""

    def at_hand(self) -> int:
        """How many elements are made already, here or in the background."""

    def check(self) -> None:
        """After a short `peek`, raises the error if that is what follows."""

    def close(self) -> None: ...


class Run(Protocol):
    """One execution of a plan."""

    @property
    def readings(self) -> list[Reading] | None:
        """Where sources in memory note what they give, if the run must be checked later."""

    def read(self, stage: Stage, rows: Rows) -> Pending:
        """Elements of an indexed stage."""

    def submit(
        self, stage: Stage, work: Work, workers: Workers, source: Pending, rows: Rows
    ) -> Pending:
        """Starts `work` on the parts of the block of `source`."""

    def copy[T](self, make: Callable[[Defer], T]) -> T:
        """What `make` gives, once this thread and others have done what it defers."""

    def copy_ahead(self, make: Callable[[Defer], Block]) -> Pending:
        """`copy`, of which this thread does its share only when the block is asked for."""

    def memo(self, stage: Stage) -> dict[str, Any]:
        """Scratch space of a stage. What comes out must not depend on it."""

    def first_values(self, stage: Stage, path: str) -> Array | None:
        """An empty array like the first values at `path`, if a short look at `stage` finds any."""

    def report_skipped(self, stage: Stage, error: Exception) -> None: ...


class Opening(Protocol):
    """What a stream stage is given: where to start, and the means to open its inputs."""

    epoch: Epoch
    state: State  # Empty at the start.

    @property
    def run(self) -> Run: ...

    @property
    def wanted(self) -> int:
        """How many elements the next block should hold. More or fewer are fine."""

    @property
    def position(self) -> int:
        """The position of the next element that the stage yields."""

    def open(
        self, stage: Stage, state: State | None, epoch: Epoch | None = None, ahead: int = 0
    ) -> Cursor:
        """Opens an input, with `ahead` elements read in the background. It ends with this stream."""

    def open_inner(
        self, make: Callable[[], Stage], state: State | None, epoch: Epoch, workers: int = 0
    ) -> Cursor:
        """Opens a plan made while running. With `workers`, it is made and read in the background,
        by at most that many threads at once."""


NOTE = "jaxrebatch: "


def blame(error: Exception, stage: str, place: str) -> Exception:
    """Adds the note that names the stage and the element."""
    if (note := f"{NOTE}raised in {stage} at {place}.") not in getattr(error, "__notes__", ()):
        error.add_note(note)
    return error


def chunks(source: Cursor, at: Opening) -> Iterator[Chunk]:
    while (chunk := source.read(at.wanted)) is not None:
        yield chunk


def first_chunk(at: Opening, stage: Stage) -> Chunk | None:
    """The first element of `stage` in the first epoch."""
    with contextlib.closing(at.open(stage, None, at.epoch.pinned())) as source:
        return source.read(1)


def following(marks: Marks, consumed: Index | range | None = None, **rest: Any) -> Marks:
    """Marks for a block whose first k elements use up `consumed[k - 1]` elements of its input."""
    if consumed is None:
        return lambda k: {"input": marks(k), **rest}
    return lambda k: {"input": marks(int(consumed[k - 1])), **rest}


def replaying(marks: Marks, produced: Index, consumed: Index | None = None) -> Marks:
    """Marks for a block made in groups. Inside a group, resuming makes that group again.

    Group `i` starts at element `produced[i]`, and at `consumed[i]` (by default `i`) of the input.
    Both have a last entry for the end.
    """

    def state(k: int) -> State:
        group = int(produced.searchsorted(k))
        group -= int(produced[group] > k)
        start = group if consumed is None else int(consumed[group])
        state = {"input": marks(start), "skip": k - int(produced[group])}
        if state["skip"] and consumed is None and marks(start + 1).get("short_batch"):
            state["cut_short"] = True
        return state

    return state


def windows(source: Cursor, size: int, count: int = 1) -> Chunk | None:
    """Consumes up to `count` whole windows of `size` elements, or else the short last one."""
    chunk = source.peek(size * count)
    whole = len(chunk.block) // size * size
    if not whole:
        source.check()
    taken = whole or len(chunk.block)
    source.advance(taken)
    return chunk._replace(block=chunk.block.slice(0, taken)) if taken else None


def sized_window(marks: Marks, size: int, full_size: int) -> Marks:
    """Has states inside a window record that the end of the data cut it short."""
    if size >= full_size:
        return marks
    return lambda k: state | {"cut_short": True} if (state := marks(k))["skip"] else state


def by_position(at: Opening, length: float, read: Callable[[Rows], Pending]) -> Stream:
    """Indexed elements as a stream. Its state is only the count that the runtime adds."""

    def requests() -> Iterator[tuple[Pending, Marks]]:
        position = at.position
        while position < length:
            stop = int(min(position + at.wanted, length))
            yield read(Rows(range(position, stop), at.epoch)), lambda _: {}
            position = stop

    return running_ahead(requests())


def running_ahead(
    requests: Iterator[tuple[Pending, Marks]], can_start: Callable[[], object] = lambda: True
) -> Stream:
    """The blocks of `requests`, started early enough to keep all workers busy."""
    queue: list[tuple[Pending, Marks]] = []
    failure: Exception | None = None

    def has_room() -> bool:
        first, *later = (pending.load for pending, _ in queue)
        if not later:  # Without workers, copies start one block ahead.
            return first.workers > 0 or first.is_copying
        if not all(load.workers for load in (first, *later)):
            return False
        return sum(load.workers for load in later) < 1 and sum(load.memory for load in later) < 1

    while True:
        try:
            while not queue or (has_room() and can_start()):
                queue.append(next(requests))
        except StopIteration:
            pass
        except Exception as error:  # It waits its turn behind the blocks already started.
            failure = error
        if not queue:
            break
        pending, marks = queue.pop(0)
        block, failed = pending.outcome()
        del pending
        yield block, marks
        del block
        if failed is not None:
            raise failed
    if failure is not None:
        raise failure
