"""Stages that change how a plan runs, and leave its elements alone."""

import dataclasses
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any, final

from jaxrebatch.stages.batching import Batching
from jaxrebatch.stages.options import Options
from jaxrebatch.stages.stage import Stage, Transform


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Prefetch(Transform):
    count: int
    internal: bool = False

    name = "prefetch"
    runtime_only = True
    row_wise = True
    ignores_order = True

    @property
    def hidden(self) -> bool:
        return self.internal

    def details(self) -> dict[str, Any]:
        return {"n": self.count}

    @property
    def is_noop(self) -> bool:
        return not self.count

    @cached_property
    def lookahead(self) -> int:
        return max(self.count, self.input.lookahead if self.indexed else 0)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WithOptions(Transform):
    chosen: Options

    name = "with_options"
    only_chooses = True
    runtime_only = True
    row_wise = True
    ignores_order = True

    def details(self) -> dict[str, Any]:
        return self.chosen.given

    @cached_property
    def options(self) -> Options:
        return self.input.options.merged(self.chosen)


class Store:
    """The elements of a cache, shared by all plans built on it. A pickled one is empty."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stage: Stage | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, ()


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Cache(Stage):
    """Stands for its input's first epoch. The runtime replaces it with those elements."""

    store: Store

    name = "cache"
    indexed = True
    live = False
    varies = False
    reshuffle = None

    def __post_init__(self) -> None:
        if self.input.may_be_endless:
            raise ValueError(
                "cache: the input is endless, so it cannot be held in memory. Put cache() before "
                "repeat(), or add take(n)."
            )

    @cached_property
    def batching(self) -> Batching | None:
        return self.input.batching

    def with_inputs(self, inputs: Sequence[Stage]) -> Cache:
        """Another input has other elements, so it must not share the store."""
        return self if inputs[0] is self.input else Cache((inputs[0],), Store())
