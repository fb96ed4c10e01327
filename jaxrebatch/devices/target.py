"""The mesh, and the sharding of each leaf on it."""

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Final

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrebatch.elements.tree import setting_for


class Host(enum.Enum):
    """`jr.HOST`, in the `specs=` of `distribute`, keeps a leaf off the devices.

    >>> loader = jr.from_arrays({"id": [2**40]}).batch(1).distribute(specs={"id": jr.HOST})
    >>> next(iter(loader)).host
    {'id': array([1099511627776])}
    """

    HOST = "HOST"

    def __repr__(self) -> str:
        return "jr.HOST"


HOST: Final = Host.HOST
type LeafSpec = PartitionSpec | Host


def axes_of(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a spec."""
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def _row_axes(spec: PartitionSpec) -> tuple[Any, ...]:
    return axes_of(spec[0]) if len(spec) else ()


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    mesh: Mesh
    axes: tuple[Any, ...]  # The batch axes.
    default: PartitionSpec
    specs: Mapping[str, LeafSpec]
    microbatches: int | None
    memory_kind: str | None = None

    @classmethod
    def resolve(
        cls,
        mesh: Mesh | NamedSharding | None,
        axis: str | Sequence[str] | None,
        specs: Mapping[str, LeafSpec] | None,
        microbatches: int | None,
    ) -> Target:
        default, memory_kind = None, None
        if isinstance(mesh, NamedSharding):
            default, memory_kind, mesh = mesh.spec, mesh.memory_kind, mesh.mesh  # type: ignore[assignment]
            if axis is not None and axes_of(axis) != _row_axes(default):
                raise ValueError(
                    f"distribute: axis={axis!r} contradicts the sharding's {default}. Leave axis out."
                )
        elif mesh is None:
            mesh = jax.sharding.get_mesh()
            mesh = Mesh(np.array(jax.devices()), ("data",)) if mesh.empty else mesh
        if not isinstance(mesh, Mesh):
            raise TypeError(
                f"distribute: mesh is a {type(mesh).__name__}. Give a jax.sharding.Mesh, a "
                "NamedSharding, or None for all devices."
            )
        if default is None:
            axes = _only_large_axis(mesh) if axis is None else axes_of(axis)
            _check_axes(mesh, axes, "axis=")
            default = PartitionSpec(axes[0] if len(axes) == 1 else axes or None)
        if not isinstance(specs or {}, Mapping):
            raise TypeError(
                'distribute: specs must map leaf paths to specs, as in {"x": P("data")}.'
            )
        for path, spec in (specs or {}).items():
            if not isinstance(path, str) or not isinstance(spec, PartitionSpec | Host):
                raise TypeError(
                    f'distribute: specs has {spec!r} for {path!r}. Map a path such as "a/b" to a '
                    "PartitionSpec or to jr.HOST."
                )
            if isinstance(spec, PartitionSpec):
                _check_axes(mesh, [a for entry in spec for a in axes_of(entry)], f'specs["{path}"]')
        return cls(mesh, _row_axes(default), default, dict(specs or {}), microbatches, memory_kind)

    @property
    def has_gpus(self) -> bool:
        return any(device.platform == "gpu" for device in self.mesh.local_devices)

    def spec(self, path: str, rank: int) -> LeafSpec:
        """A leaf's spec. The default one is cut to the leaf's rank."""
        spec: LeafSpec = setting_for(path, self.specs, PartitionSpec(*tuple(self.default)[:rank]))
        return spec

    def keeps_on_host(self, path: str) -> bool:
        return bool(self.specs) and setting_for(path, self.specs, None) is HOST

    def needs_rows(self, path: str) -> bool:
        spec = setting_for(path, self.specs, None)
        return spec is None or (spec is not HOST and bool(_row_axes(spec)))

    def sharding(self, spec: PartitionSpec, *, leading: int = 0) -> NamedSharding:
        spec = PartitionSpec(*[None] * leading, *spec)
        return NamedSharding(self.mesh, spec, memory_kind=self.memory_kind)

    def count(self, entry: Any) -> int:
        """How many shards an entry of a spec makes."""
        return math.prod(self.mesh.shape[axis] for axis in axes_of(entry))

    @property
    def row_spec(self) -> PartitionSpec:
        return PartitionSpec(*tuple(self.default)[:1])

    @cached_property
    def _other_row_axes(self) -> list[tuple[Any, ...]]:
        chosen = [_row_axes(spec) for spec in self.specs.values() if spec is not HOST]
        return [axes for axes in chosen if axes != self.axes]

    @property
    def splits_rows_alike(self) -> bool:
        """Whether all leaves are on the batch axes. If not, each host keeps all rows at hand."""
        return not self._other_row_axes

    @cached_property
    def shards(self) -> int:
        """The finest division of the rows that any leaf needs."""
        return math.lcm(*map(self.count, [self.axes, *self._other_row_axes]))

    def _shards_by_device(self, indices: Mapping[Any, Any]) -> dict[Any, range]:
        return {device: range(self.shards)[index[0]] for device, index in indices.items()}

    @cached_property
    def held(self) -> tuple[int, ...]:
        """The shards whose rows this host needs."""
        if not self.splits_rows_alike:
            return tuple(range(self.shards))
        indices = self.sharding(self.row_spec).addressable_devices_indices_map((self.shards,))
        return tuple(sorted(set().union(*self._shards_by_device(indices).values())))

    @cached_property
    def holders(self) -> list[frozenset[int]]:
        """The hosts that hold each shard."""
        hosts: list[set[int]] = [set() for _ in range(self.shards)]
        indices = self.sharding(self.row_spec).devices_indices_map((self.shards,))
        for device, shards in self._shards_by_device(indices).items():
            for shard in shards:
                hosts[shard].add(device.process_index)
        return list(map(frozenset, hosts))

    @cached_property
    def reported(self) -> tuple[int, ...]:
        """The shards whose rows `Batch.to_host` gives on this host, and on no other."""
        return tuple(s for s in self.held if min(self.holders[s]) == jax.process_index())

    @cached_property
    def is_local(self) -> bool:
        """Whether the mesh is this host's alone, so that no other host takes part."""
        return all(device.process_index == jax.process_index() for device in self.mesh.devices.flat)


def _only_large_axis(mesh: Mesh) -> tuple[Any, ...]:
    large = [name for name, size in mesh.shape.items() if size > 1]
    if len(large) > 1:
        raise ValueError(
            f"distribute: the mesh has several axes larger than 1: {dict(mesh.shape)}. Name the "
            f"batch axis or axes, as in axis={large[0]!r}."
        )
    return tuple(large or mesh.axis_names[:1])


def _check_axes(mesh: Mesh, axes: Sequence[Any], argument: str) -> None:
    for axis in axes:
        if axis not in mesh.axis_names or list(axes).count(axis) > 1:
            raise ValueError(
                f"distribute: {argument} names the axis {axis!r}, which the mesh lacks or which is "
                f"named twice. Use each of {list(mesh.axis_names)} at most once."
            )
