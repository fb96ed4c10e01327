"""An open stream: its buffer, its position, replay within a block, and closing."""

import collections
import functools
import math
import time
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, final

from jaxrebatch.elements.arrays import Defer
from jaxrebatch.elements.blocks import EMPTY, Block
from jaxrebatch.elements.chosen import Chosen, joined
from jaxrebatch.runtime.background import Background
from jaxrebatch.runtime.pacing import Pacer
from jaxrebatch.runtime.stats import clock
from jaxrebatch.runtime.threads import Closed, is_ours
from jaxrebatch.stages.flow import Chunk, Marks, State, Stream

type Produce = Callable[[StreamCursor], Stream]
type Copy = Callable[[Callable[[Defer], Block]], Block]  # As `Run.copy`.
_INDEX_BYTES = 48  # What the positions and keys of a row take while its block is made.


class _Segment(NamedTuple):
    """The marks of the block that held the positions from `first` to `stop`."""

    first: int
    stop: int
    marks: Marks


@final
class StreamCursor:
    """Buffers the blocks of `produce(self)`, and hands them out in the sizes asked for.

    A `transparent` stream passes on its input's states, which then do their own replaying.
    """

    def __init__(
        self,
        produce: Produce,
        state: State,
        pacer: Pacer,
        copy: Copy,
        *,
        transparent: bool,
        eager: bool,
    ) -> None:
        self.position: int = state.get("count", 0)
        self.produced: int = self.position - (0 if transparent else state.get("skip", 0))
        self.wanted = 1
        self._children: list[StreamCursor] = []
        self.background: Background[Chunk] | None = None  # The thread that feeds it, if one does.
        self.closed = False
        self._pacer, self._transparent, self._eager = pacer, transparent, eager
        self._copy = copy
        self._blocks: collections.deque[Block] = collections.deque()
        start = {"count": 0} | state
        self._segments = collections.deque(
            [_Segment(self.position, self.position, lambda _: start)]
        )
        self._pulled_at = math.inf
        self._error: Exception | None = None
        self._stream: Stream | None = produce(self)

    def _pull(self, asked: int) -> bool:
        """Buffers one more block, if the stream has one."""
        while self._stream is not None:
            if self.closed:
                raise Closed
            behind = max(0, self.position - self.produced)
            self.wanted = self._pacer.wanted(asked + behind, eager=self._eager)
            start, delegated = time.perf_counter(), clock.delegated
            try:
                block, marks = next(self._stream)
            except StopIteration:
                self._end(_past_the_end() if behind else None)
                break
            except Exception as error:
                self._end(error)
                break
            size = len(block)
            seconds = max(time.perf_counter() - start, clock.delegated - delegated)
            # Workers were started on this block earlier, when fewer elements may have been wanted.
            wanted = self.wanted if clock.delegated == delegated else min(self.wanted, max(size, 1))
            nbytes = max(block.nbytes(), _INDEX_BYTES * block.count_rows())
            idle, self._pulled_at = start - self._pulled_at, time.perf_counter()
            self._pacer.record(wanted, size, nbytes, seconds, idle if is_ours() else 0)
            first, self.produced = self.produced, self.produced + size
            if size > behind:
                self._blocks.append(block.slice(behind, size) if behind else block)
                self._segments.append(_Segment(first, first + size, marks))
                return True
        return False

    def _end(self, error: Exception | None) -> None:
        self._error, self._stream = error, None
        for child in self._children:
            child.close()

    def peek(self, count: int) -> Chunk:
        while (missing := self.position + count - self.produced) > 0 and count:
            if not self._pull(min(missing, count)):
                break
        parts: list[Block] = []
        size = 0
        while size < count and self._blocks:
            block = self._blocks.popleft()
            # Joining and choosing copy, so they take no more than is asked for.
            if (parts or isinstance(block, Chosen)) and size + len(block) > count:
                self._blocks.appendleft(block.slice(count - size, len(block)))
                block = block.slice(0, count - size)
            parts.append(block)
            size += len(block)
        block = EMPTY
        if parts:
            is_ready = len(parts) == 1 and not isinstance(parts[0], Chosen)
            block = parts[0] if is_ready else self._copy(functools.partial(joined, parts))
            self._blocks.appendleft(block)
        marks = _marks(tuple(self._segments), self.position, self._transparent)
        return Chunk(block.slice(0, count) if size > count else block, self.position, marks)

    def advance(self, count: int) -> None:
        if count:
            if count < len(block := self._blocks.popleft()):
                self._blocks.appendleft(block.slice(count, len(block)))
            self.position += count
            while self._segments[0].stop < self.position:
                self._segments.popleft()

    def read(self, count: int) -> Chunk | None:
        return self.read_block(count, count)

    def read_block(self, asked: int, most: float = math.inf) -> Chunk | None:
        """The next block, of whatever size suits the stream."""
        if not self._blocks and not self._pull(asked):
            self.check()
            return None
        chunk = self.peek(int(min(most, len(self._blocks[0]))))
        self.advance(len(chunk.block))
        return chunk

    def rest_of(self, unit: int) -> int:
        """How many elements make a good block that ends no later than the current `unit`."""
        return min(self._pacer.size, unit - self.position % unit)

    def available(self, asked: int) -> int:
        """The size of the next block, once it is made. 0 at the end, and before an error."""
        return len(self._blocks[0]) if self._blocks or self._pull(asked) else 0

    def at_hand(self) -> int:
        return max(0, self.produced - self.position) + (
            self.background.count if self.background else 0
        )

    def adopt(self, child: StreamCursor) -> StreamCursor:
        """Ties `child` to this stream, so that it ends with it at the latest."""
        self._children = [other for other in self._children if not other.closed] + [child]
        if self.closed:
            child.cancel()
        return child

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def cancel(self) -> None:
        """Makes whichever thread reads this stream stop. Safe to call from any thread."""
        self.closed = True
        if (background := self.background) is not None:
            background.stop()
        for child in self._children:
            child.cancel()

    def close(self) -> None:
        self.cancel()
        stream, self.background = self._stream, None
        self._blocks.clear()
        self._end(None)
        self._children = []
        if isinstance(stream, Generator):
            stream.close()


def _marks(segments: Sequence[_Segment], position: int, transparent: bool) -> Marks:
    def state(k: int) -> State:
        count = position + k
        segment = next(segment for segment in segments if segment.stop >= count)
        inner = segment.marks(count - segment.first)
        return inner if transparent else inner | {"count": count}

    return state


def _past_the_end() -> ValueError:
    return ValueError(
        "the restored state lies past the end of the data. Restore it with the data and the "
        "functions that it was saved with."
    )
