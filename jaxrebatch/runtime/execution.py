"""One execution of a plan: what stages see as their `Run` and `Opening`."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import threading
import time
from collections.abc import Callable, Generator, Hashable
from typing import Any, final

from jaxrebatch.elements import buffers
from jaxrebatch.elements.arrays import Array, Defer
from jaxrebatch.elements.blocks import EMPTY, Block, join_blocks
from jaxrebatch.elements.collect import compact
from jaxrebatch.elements.leaves import as_array
from jaxrebatch.elements.readings import Reading
from jaxrebatch.elements.spec import UNKNOWN, forget_sizes, spec_of
from jaxrebatch.elements.stacking import transpose
from jaxrebatch.elements.tree import Tree
from jaxrebatch.optimize.driver import running_plan
from jaxrebatch.runtime.background import Background
from jaxrebatch.runtime.cursor import Produce, StreamCursor
from jaxrebatch.runtime.pacing import (
    HANDOVER_SECONDS,
    Hurry,
    Pacer,
    block_bytes,
    buffer_bytes,
    idle_bytes,
)
from jaxrebatch.runtime.resources import Resources
from jaxrebatch.runtime.state import fingerprint
from jaxrebatch.runtime.stats import Meter, waiting
from jaxrebatch.stages.flow import (
    NOTE,
    Chunk,
    Cursor,
    Load,
    Outcome,
    Pending,
    Rows,
    State,
    Stream,
    Work,
    blame,
    by_position,
    in_turn,
)
from jaxrebatch.stages.functions import Map
from jaxrebatch.stages.options import Options
from jaxrebatch.stages.randomness import FIRST_EPOCH, Epoch
from jaxrebatch.stages.running import Cache, WithOptions
from jaxrebatch.stages.shuffle import Shuffle
from jaxrebatch.stages.sources import InMemory
from jaxrebatch.stages.stage import Stage
from jaxrebatch.stages.workers import Workers

logger = logging.getLogger("jaxrebatch")


@final
class Execution:
    """Runs the optimized form of a prepared plan."""

    def __init__(
        self, plan: Stage, options: Options, resources: Resources, scope: Hashable = None
    ) -> None:
        self.options, self.resources = options, resources
        self.plan = running_plan(plan, options)
        self._block_bytes = block_bytes(plan, options)
        buffers.allow_idle(resources, idle_bytes(options))
        self._memos: dict[Stage, dict[str, Any]] = {}
        self._meters: dict[Stage, Meter] = {}
        for number, stage in enumerate(self.plan.walk()):
            label = stage.label if scope is None else _inner_label(stage)
            meter = resources.meters.meter((scope, number, stage.name), label)
            meter.shown = not stage.hidden and not stage.runtime_only
            self._meters[stage] = meter

    def read_once(self, rows: Rows) -> Outcome:
        """Keeps orders for later reads, but no threads and no data: the source may change."""
        buffers.allow_idle(self.resources, idle_bytes(self.options))
        try:
            return self.read(self.plan, rows).outcome()
        finally:
            buffers.end_allowance(self.resources)
            if self.resources.has_workers:
                self.resources.release(wait=True)
                self.resources = Resources()
            self._memos = {s: memo for s, memo in self._memos.items() if isinstance(s, Shuffle)}

    @property
    def readings(self) -> list[Reading] | None:
        return self.resources.readings

    def read(self, stage: Stage, rows: Rows) -> Pending:
        return self._read_parts(stage, [rows])

    def _read_parts(self, stage: Stage, parts: list[Rows]) -> Pending:
        if stage.only_chooses:
            meter = self._meters[stage]
            chosen = meter.time(lambda: [x for part in parts for x in stage.choose(self, part)])
            return self._read_parts(stage.input, chosen).then(functools.partial(_count, meter))
        if len(parts) > 1 and isinstance(stage, InMemory):
            return self._read(stage, parts[0], functools.partial(stage.read_together, self, parts))
        return in_turn(
            [self._read(stage, x, functools.partial(stage.read, self, x)) for x in parts]
        )

    def _read(self, stage: Stage, rows: Rows, start: Callable[[], Pending]) -> Pending:
        """Meters the read that `start` begins, and names the failing one of `rows` in its error."""
        meter = self._meters[stage]
        try:
            pending = meter.time(start)
        except Exception as error:
            failed = Outcome(EMPTY, error)
            pending = Pending(lambda: failed)

        def compute() -> Outcome:
            try:
                block, error = meter.time(pending.outcome)
            except Exception as raised:
                block, error = EMPTY, raised
            _count(meter, block)
            if error is not None:
                _note(error, stage, int(rows.positions[min(len(block), len(rows) - 1)]))
            return Outcome(block, error)

        return Pending(compute, pending.load)

    def submit(
        self, stage: Stage, work: Work, workers: Workers, source: Pending, rows: Rows
    ) -> Pending:
        crew = self.resources.crew(workers, self.options, self._meters[stage])
        return crew.submit(work, source, rows)

    def copy[T](self, make: Callable[[Defer], T]) -> T:
        return self.resources.copiers.copy(make, self.options.threads)

    def copy_ahead(self, make: Callable[[Defer], Block]) -> Pending:
        block, finish = self.resources.copiers.start(make, self.options.threads)

        def compute() -> Outcome:
            if finish is not None:
                finish()
            return Outcome(block)

        share = block.nbytes() / buffer_bytes(self.options)
        return Pending(compute, Load(memory=share, is_copying=finish is not None))

    def memo(self, stage: Stage) -> dict[str, Any]:
        return self._memos.setdefault(stage, {})

    def report_skipped(self, stage: Stage, error: Exception) -> None:
        self._meters[stage].skipped += 1
        notes = " ".join(getattr(error, "__notes__", ())).replace(NOTE, "")
        logger.warning("skip_errors dropped an element: %r, %s", error, notes)

    def first_values(self, stage: Stage, path: str) -> Array | None:
        found: list[Array] = []

        def look(items: Any, where: str) -> None:
            if where == path and len(values := as_array(items[0], path)):
                found.append(values[:0])

        if not stage.live:
            with contextlib.closing(blocks(stage)) as source, contextlib.suppress(Exception):
                elements = (element for block in source for element in block.elements())
                for _, element in zip(range(4096), elements, strict=False):
                    transpose([element], look)
                    if found:
                        return found[0]
        return None

    def open(
        self, stage: Stage, epoch: Epoch, state: State | None, ahead: int = 0, unit: int = 1
    ) -> StreamCursor:
        """The reader has a use only for whole multiples of `unit` elements."""
        state = state or {}

        def produce(cursor: StreamCursor) -> Stream:
            at = _Opening(self, stage, cursor, epoch, state, unit)
            if not stage.indexed:
                return self._metered(at)
            return by_position(at, stage.length or 0, lambda rows: self.read(stage, rows))

        transparent = stage.transparent and not stage.indexed
        cursor = self.cursor(
            produce, state, transparent=transparent, eager=not stage.live, exact=stage.indexed
        )
        depth = max(ahead, stage.lookahead)
        if not depth:
            return cursor
        hurry = Hurry(after_steps=16) if stage.only_places and not stage.live else None
        return self.in_background(cursor, state, depth, unit if stage.live else 0, hurry=hurry)

    def cursor(
        self,
        produce: Produce,
        state: State,
        *,
        transparent: bool = True,
        eager: bool = False,
        exact: bool = False,
    ) -> StreamCursor:
        return StreamCursor(
            produce,
            state,
            Pacer(self._block_bytes, autotune=self.options.autotune, exact=exact),
            self.copy,
            transparent=transparent,
            eager=eager,
        )

    def _metered(self, at: _Opening) -> Stream:
        meter = self._meters[at.stage]
        stream = at.stage.stream(at)
        try:
            while (item := meter.time(lambda: next(stream, None))) is not None:
                _count(meter, item[0])
                yield item
                del item
        except Exception as error:
            _note(error, at.stage, at.position)
            raise
        finally:
            if isinstance(stream, Generator):
                stream.close()

    def in_background(
        self,
        inner: StreamCursor,
        state: State,
        depth: int,
        live_unit: int = 0,
        gate: Any = None,
        hurry: Hurry | None = None,
    ) -> StreamCursor:
        """A cursor whose thread reads `inner`. With a `gate`, a semaphore, it starts at once.

        With `hurry`, a consumer that comes straight back reads `inner` itself. A live source
        may stall within a block, so none passes the end of a `live_unit`.
        """

        def read_ahead(outer: StreamCursor) -> Generator[tuple[Chunk, int, int]]:
            try:
                while True:
                    asked = inner.rest_of(live_unit) if live_unit else outer.wanted
                    with gate or contextlib.nullcontext():
                        chunk = inner.read_block(min(depth, asked))
                    if chunk is None:
                        return
                    yield chunk, len(chunk.block), chunk.block.nbytes()
                    del chunk
            finally:
                inner.close()

        def start(outer: StreamCursor) -> Background[Chunk]:
            budget, watch = buffer_bytes(self.options), self.resources.watch
            background = outer.background = Background(
                read_ahead(outer),
                budget,
                inner.cancel,
                watch,
                chores=self.resources.copiers,
            )
            background.run_ahead(depth)
            return background

        def receive(outer: StreamCursor, background: Background[Chunk] | None) -> Stream:
            background = background or start(outer)
            while (chunk := waiting(background.get)) is not None:
                handed_at, size = time.perf_counter(), len(chunk.block)
                yield chunk.block, chunk.marks
                del chunk
                if hurry is not None:
                    seconds = time.perf_counter() - handed_at
                    if not hurry and not background.count:
                        seconds /= 2  # The thread is still at work, and had its share of the GIL.
                    hurry.record(1, was_quick=seconds < HANDOVER_SECONDS * (1 + size / 4))
                    background.stand_by() if hurry else background.run_ahead(depth)

        return self.cursor(lambda outer: receive(outer, gate and start(outer)), state)


def _inner_label(stage: Stage) -> Callable[[], str]:
    return lambda: f"inner {stage.label(stage.details())}"


def _count(meter: Meter, block: Block) -> Block:
    meter.elements += len(block)
    meter.rows += block.count_rows()
    return block


def _note(error: Exception, stage: Stage, position: int) -> None:
    if not any(note.startswith(NOTE) for note in getattr(error, "__notes__", ())):
        blame(error, stage.label(), f"element {position}")


@dataclasses.dataclass(eq=False)
class _Opening:
    run: Execution
    stage: Stage
    cursor: StreamCursor
    epoch: Epoch
    state: State
    unit: int
    gate: threading.Semaphore | None = None

    @property
    def wanted(self) -> int:
        return self.cursor.wanted

    @property
    def position(self) -> int:
        return self.cursor.produced

    def open(
        self, stage: Stage, state: State | None, epoch: Epoch | None = None, ahead: int = 0
    ) -> Cursor:
        unit = self.stage.input_unit(self.unit)
        return self.cursor.adopt(self.run.open(stage, epoch or self.epoch, state, ahead, unit))

    def open_inner(
        self, make: Callable[[], Stage], state: State | None, epoch: Epoch, workers: int = 0
    ) -> Cursor:
        run, scope = self.run, self.run._meters[self.stage]

        def produce(cursor: StreamCursor) -> Stream:
            plan = prepare(make())
            inner = Execution(plan, run.options.merged(plan.options), run.resources, scope)
            source = cursor.adopt(inner.open(inner.plan, epoch, state))
            while (chunk := source.read_block(cursor.wanted)) is not None:
                yield chunk.block, chunk.marks

        cursor = run.cursor(produce, state or {})
        if workers:
            self.gate = self.gate or threading.Semaphore(
                min(workers, run.options.threads or workers)
            )
            depth = max(2, self.wanted)
            cursor = run.in_background(cursor, state or {}, depth, gate=self.gate)
        return self.cursor.adopt(cursor)


def prepare(plan: Stage) -> Stage:
    """The plan with its caches filled and its `random_map`s numbered."""
    numbers = itertools.count()

    def prepared(stage: Stage) -> Stage:
        if isinstance(stage, Cache):
            return _filled(stage)
        stage = stage.with_inputs([prepared(source) for source in stage.inputs])
        if isinstance(stage, Map) and stage.call.seed:
            call = dataclasses.replace(stage.call, seed=(stage.call.seed[0], next(numbers)))
            return dataclasses.replace(stage, call=call)
        return stage

    return prepared(plan)


def _filled(cache: Cache) -> Stage:
    with cache.store.lock:
        if cache.store.stage is None:
            source = prepare(cache.input)
            block = join_blocks([compact(part) for part in blocks(source)])
            origin = tuple(fingerprint(source, open_ended=False))
            cache.store.stage = InMemory((), "cache", block, cache.batching, origin)
    return (
        WithOptions((cache.store.stage,), cache.options)
        if cache.options.given
        else cache.store.stage
    )


def blocks(plan: Stage) -> Generator[Block]:
    """The first epoch of a prepared plan."""
    run = Execution(plan, plan.options, Resources())
    cursor = run.open(run.plan, FIRST_EPOCH, None)
    try:
        while (chunk := cursor.read_block(1)) is not None:
            yield chunk.block
    finally:
        cursor.close()
        run.resources.release(wait=True)


def probe(stage: Stage) -> Tree:
    """The dtypes and ranks of the first element of `stage`."""
    with contextlib.closing(blocks(prepare(stage))) as source:
        block = next(source, EMPTY)
    if not len(block):
        return UNKNOWN
    return forget_sizes(spec_of(block.slice(0, 1).elements()[0], block.ragged_paths()))
