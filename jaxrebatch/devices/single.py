"""Unpadded elements on single devices."""

import dataclasses
import functools
from collections.abc import Sequence
from functools import cached_property
from typing import Any, final

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrebatch.devices.lanes import for_device
from jaxrebatch.devices.ragged import DeviceRagged
from jaxrebatch.elements.arrays import Array, is_placeable
from jaxrebatch.elements.blocks import Batches, Block, Elements, rebuild
from jaxrebatch.elements.ragged import Ragged
from jaxrebatch.elements.stacking import as_column, transpose
from jaxrebatch.elements.tree import Tree
from jaxrebatch.stages import checks
from jaxrebatch.stages.flow import Opening, Stream
from jaxrebatch.stages.stage import Stage


@functools.cache
def _sharding(device: Any) -> Any:
    return jax.device_put(False, device).sharding


def put(element: Tree, device: Any) -> Tree:
    """`element` on `device`. Strings stay on the host, and `Ragged` becomes one full shard."""
    sharding = _sharding(device)

    def place(array: Array) -> jax.Array:  # Twice as quick as `device_put`.
        return jax.make_array_from_callback(array.shape, sharding, lambda _: array)

    def place_leaf(items: Sequence[Any], path: str) -> Any:
        if (
            isinstance(items[0], str | bytes)
            or (column := as_column(items[0], path)).dtype == object
        ):
            return items[0]
        if not isinstance(column := for_device(column, path), Ragged):
            return place(column)
        values = np.asarray(column.values)
        # Gathering from an array without values is an error in JAX, even if nothing is gathered.
        values = values if len(values) else np.ones((1, *values.shape[1:]), values.dtype)
        return DeviceRagged(place(values[None]), place(column.lengths.astype(np.int32)))

    return transpose([element], place_leaf)


@functools.lru_cache(maxsize=64)
def _side_by_side(devices: tuple[Any, ...]) -> NamedSharding:
    return NamedSharding(Mesh(devices, "devices"), PartitionSpec("devices"))


def _put_together(block: Block, devices: tuple[Any, ...]) -> list[Tree] | None:
    """Dense batches of one size as the shards of one array, which costs half of putting each."""
    if not isinstance(block, Batches) or not block.are_of_one_size():
        return None
    rows = block.rows
    if not all(isinstance(x, np.ndarray) and x.size and is_placeable(x.dtype) for x in rows.leaves):
        return None

    def shards(column: Any, path: str) -> list[Any]:
        array: Any = for_device(column, path)
        whole = jax.make_array_from_callback(array.shape, _side_by_side(devices), array.__getitem__)
        return list(map(whole.addressable_data, range(len(devices))))

    try:
        return rebuild(
            rows.structure, list(map(shards, rows.leaves, rows.paths, strict=True)), len(block)
        )
    except ValueError, OverflowError:
        return None  # Putting each finds the faulty batch.


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ToDevices(Stage):
    """Puts the elements on `devices` in turn, a few ahead of the consumer."""

    method: str
    devices: tuple[Any, ...]
    buffer_size: int

    runtime_only = True
    only_places = True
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
        # A hurried loop takes the placing over, so the reading has a thread of its own.
        source = at.open(self.input, at.state, ahead=0 if self.live else self.buffer_size)
        # One for each device at a time, so that the buffer's size bounds the devices' memory.
        while (chunk := source.read(1 if self.live else len(self.devices))) is not None:
            turns = range(chunk.first, chunk.first + len(chunk.block))
            devices = tuple(self.devices[turn % len(self.devices)] for turn in turns)
            placed = Elements([])
            try:
                with checks.naming(self.name), jax.transfer_guard_host_to_device("allow"):
                    placed.items.extend(_put_together(chunk.block, devices) or [])
                    if not placed:
                        placed.items.extend(map(put, chunk.block.elements(), devices, strict=True))
            except Exception:
                yield placed, chunk.marks
                raise
            yield placed, chunk.marks
            del placed
