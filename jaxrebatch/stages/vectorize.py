"""Running a pure JAX function of one element over many rows, on the host's CPU."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array
from jaxrebatch.elements.blocks import Block, Columns, count_rows
from jaxrebatch.elements.ragged import Column, Ragged
from jaxrebatch.elements.tree import Tree, leaf_name
from jaxrebatch.stages.calls import Call
from jaxrebatch.stages.flow import Outcome, Rows
from jaxrebatch.stages.randomness import Words
from jaxrebatch.stages.recycling import Recycling

# The only row counts that are compiled.
_SIZES = (1, 8, 64, 256, 512, 1024, 2048, 8192)
_REMEDY = "Leave vectorize=True out, or use batched=True with a NumPy function."


class UntraceableError(TypeError):
    """The function or the element is not one that JAX can trace."""


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Vectorized:
    """`jit(vmap(fn))` as a function of host columns. It lives with the plan, so epochs share it."""

    fn: Callable[..., Any]
    label: str

    def __getstate__(self) -> dict[str, Any]:
        return {"fn": self.fn, "label": self.label}

    @cached_property
    def _compiled(self) -> Recycling:
        def one(element: Tree, key: jax.Array | None) -> Tree:
            if key is None:
                return self.fn(element)
            return self.fn(element, jax.random.wrap_key_data(key, impl="threefry2x32"))

        return Recycling(jax.vmap(one))

    def __call__(self, columns: Tree, keys: Words | None = None) -> Tree:
        block = Columns.of(columns, 0).map(self._narrow)
        rows = count_rows(dict(zip(block.paths, block.leaves, strict=True)))
        inputs = (block.tree, None if keys is None else keys.view(np.uint32).reshape(-1, 2))
        results: list[Tree] = []
        start = 0
        with (  # The caller's settings are for training, not for this.
            jax.set_mesh(None),
            jax.default_device(self._cpu()),
            jax.transfer_guard("allow"),
            jax.disable_jit(False),
        ):
            while start < rows or not results:
                size = _next_size(rows - start)
                results.append(self._run(jax.tree.map(_cutter(start, size), inputs)))
                start += size
        return jax.tree.map(lambda *parts: _joined(parts)[:rows], *results)

    def _cpu(self) -> Any:
        try:
            return jax.local_devices(backend="cpu")[0]
        except RuntimeError as error:
            raise RuntimeError(
                f"{self.label}: vectorize=True runs on the host's CPU, and JAX has no backend for "
                f"it ({error}). Add it to the platforms, as in JAX_PLATFORMS=cuda,cpu."
            ) from error

    def _narrow(self, column: Column, path: str) -> Array:
        if isinstance(column, Ragged) or not arrays.is_placeable(column.dtype):
            kind = "ragged" if isinstance(column, Ragged) else f"of dtype {column.dtype}"
            raise UntraceableError(
                f"{self.label}: {leaf_name(path)} is {kind}, which JAX cannot trace. {_REMEDY}"
            )
        return arrays.narrow(column, path)

    def _run(self, inputs: tuple[Tree, Array | None]) -> Tree:
        try:
            return self._compiled(*inputs)
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise UntraceableError(
                f"{self.label}: JAX cannot trace the function ({type(error).__name__}: {cause}). "
                f"Write it with jax.numpy and without branches on values. {_REMEDY}"
            ) from error


def _next_size(rows: int) -> int:
    """Pads up to the next compiled size if that at most doubles the work, else takes a part."""
    above = next((size for size in _SIZES if size >= rows), math.inf)
    fitting = [size for size in _SIZES if size <= rows]
    return rows and (int(above) if above <= max(2 * rows, 8) else fitting[-1])


def _cutter(start: int, size: int) -> Callable[[Array], Array]:
    def cut(column: Array) -> Array:
        if start + size <= len(column):
            return column[start : start + size]
        return arrays.gather(column, np.arange(start, start + size).clip(max=len(column) - 1))

    return cut


def _joined(parts: tuple[Array, ...]) -> Array:
    return parts[0] if len(parts) == 1 else arrays.join(parts)


@final
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class VectorizedIfTraceable(Call):
    """Tries the vectorized call `fn`, and keeps the `loop` where tracing fails."""

    loop: Call
    untraceable: set[Any] = dataclasses.field(default_factory=set)

    def __call__(self, block: Block, rows: Rows) -> Outcome:
        if not self.untraceable:
            outcome: Outcome = self.fn(block, rows)
            if outcome.error is None:
                return outcome
            self.untraceable.add(type(outcome.error))
        return self.loop(block, rows)
