"""A map with a carry."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, final

from jaxrebatch.elements.collect import Collector
from jaxrebatch.elements.encoding import decode, digest, encode
from jaxrebatch.elements.stacking import RaggedChoice
from jaxrebatch.elements.tree import Tree, detach
from jaxrebatch.stages import checks
from jaxrebatch.stages.batching import Batching
from jaxrebatch.stages.flow import Marks, Opening, State, Stream, blame
from jaxrebatch.stages.stage import Probe, Stage, function_name

# The carry is copied this often, not for every element. Resuming replays from the last copy.
_ANCHOR_EVERY = 256


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Scan(Stage):
    initial: Tree
    fn: Callable[[Any, Any], tuple[Any, Any]]
    into: RaggedChoice | None = None  # As for `Collector`.

    name = "scan"
    indexed = False
    counts_elements = True

    def details(self) -> dict[str, Any]:
        return {"fn": function_name(self.fn)}

    def arguments(self) -> dict[str, Any]:
        return {"initial": digest(encode(self.initial, strict=False))}

    @cached_property
    def batching(self) -> Batching | None:
        return self.input.batching and self.input.batching.mapped()

    def spec(self, probe: Probe) -> Tree:
        return probe(self)

    def stream(self, at: Opening) -> Stream:
        source = at.open(self.input, at.state.get("input"))
        carry = (
            decode(at.state["carry"], self.initial) if "carry" in at.state else detach(self.initial)
        )

        def step(element: Tree) -> Tree:
            nonlocal carry
            result = self.fn(carry, element)
            if not isinstance(result, tuple) or len(result) != 2:
                raise TypeError(
                    f"scan: the function returned a {type(result).__name__}. Return a pair: "
                    "(carry, output)."
                )
            carry, output = result
            return output

        while chunk := source.read(min(at.wanted, _ANCHOR_EVERY - source.position % _ANCHOR_EVERY)):
            if chunk.first % _ANCHOR_EVERY == 0:
                anchor = (chunk.marks, detach(carry))
            outputs = Collector(
                len(chunk.block), self.into, chunk.block.ragged_paths(), objects=True
            )
            marks = _marks(*anchor, chunk.first % _ANCHOR_EVERY)
            try:
                outputs.collect(step, iter(chunk.block.elements()))
            except Exception as error:
                blame(error, self.label(), f"element {chunk.first + len(outputs)}")
                yield outputs.block(), marks
                raise
            yield outputs.block(), marks


def _marks(anchor: Marks, carry: Tree, since: int) -> Marks:
    def state(k: int) -> State:
        with checks.naming("scan"):
            return {"input": anchor(0), "carry": encode(carry), "skip": since + k}

    return state
