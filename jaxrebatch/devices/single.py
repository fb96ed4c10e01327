"""Unpadded elements on single devices."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any, final

import jax
import numpy as np

from jaxrebatch.devices.lanes import for_device
from jaxrebatch.devices.ragged import DeviceRagged
from jaxrebatch.elements.blocks import Elements
from jaxrebatch.elements.ragged import Ragged
from jaxrebatch.elements.stacking import as_column, transpose
from jaxrebatch.elements.tree import Tree
from jaxrebatch.stages import checks
from jaxrebatch.stages.flow import Opening, Stream
from jaxrebatch.stages.stage import Stage


def put(element: Tree, device: Any) -> Tree:
    """`element` on `device`. Strings stay on the host, and `Ragged` becomes one full shard."""

    def place(items: Sequence[Any], path: str) -> Any:
        if isinstance(items[0], str | bytes | DeviceRagged):
            return items[0]
        column = as_column(items[0], path)
        if column.dtype == object:
            return column
        column = for_device(column, path)
        if not isinstance(column, Ragged):
            return jax.device_put(column, device)
        values = np.asarray(column.values)
        # Gathering from an array without values is an error in JAX, even if nothing is gathered.
        values = values if len(values) else np.ones((1, *values.shape[1:]), values.dtype)
        return DeviceRagged(
            *jax.device_put((values[None], column.lengths.astype(np.int32)), device)
        )

    return transpose([element], place)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ToDevices(Stage):
    """Puts the elements on `devices` in turn, a few ahead of the consumer."""

    method: str
    devices: tuple[Any, ...]
    buffer_size: int

    runtime_only = True
    indexed = False

    @property
    def name(self) -> str:
        return self.method

    def details(self) -> dict[str, Any]:
        return {"devices": list(map(str, self.devices)), "buffer_size": self.buffer_size}

    @property
    def transparent(self) -> bool:
        return True

    @cached_property
    def lookahead(self) -> int:
        return self.buffer_size

    def stream(self, at: Opening) -> Stream:
        source = at.open(self.input, at.state)
        # One at a time, so that the buffer's size bounds the devices' memory.
        while (chunk := source.read(1)) is not None:
            device = self.devices[chunk.first % len(self.devices)]
            with checks.naming(self.name):
                placed = Elements([put(chunk.block.elements()[0], device)])
            yield placed, chunk.marks
            del placed
