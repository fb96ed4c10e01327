"""What is known of a leaf's shape and dtype."""

import dataclasses
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxrebatch.elements.leaves import UnevenListError, as_array
from jaxrebatch.elements.ragged import Ragged
from jaxrebatch.elements.stacking import transpose
from jaxrebatch.elements.tree import (
    NUMBERS,
    TEXT,
    Tree,
    by_path,
    flatten,
    is_array_list,
    leaf_name,
    path_name,
)

type Shape = tuple[int | None, ...]
_ARRAYS = (np.ndarray, np.number, np.bool_)


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Spec:
    """The shape and dtype of a leaf, and whether it is ragged once batched.

    `None` stands for an unknown dimension, rank (`shape=None`) or dtype. Strings and other Python
    objects have dtype `object`.

    >>> jr.range(10).batch(4).element_spec
    Spec(shape=(None,), dtype=int64)
    """

    shape: Shape | None
    dtype: np.dtype[Any] | None
    ragged: bool

    def __init__(
        self, shape: Sequence[int | None] | None, dtype: DTypeLike | None, ragged: bool = False
    ) -> None:
        if shape is not None:
            shape = tuple(None if size is None else operator.index(size) for size in shape)
            if any(size is not None and size < 0 for size in shape):
                raise ValueError(f"Spec: shape is {shape}. Write None for an unknown dimension.")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", None if dtype is None else np.dtype(dtype))
        object.__setattr__(self, "ragged", ragged)

    def _key(self) -> tuple[Any, ...]:
        # NumPy takes None for float64, so dtypes cannot be compared on their own.
        return self.shape, self.dtype is None, self.dtype, self.ragged

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"Spec(shape={self.shape}, dtype={self.dtype}{', ragged=True' * self.ragged})"


UNKNOWN = Spec(None, None)


def with_rows(spec: Spec, rows: int | None) -> Spec:
    """The spec of a batch of such leaves."""
    return Spec(None if spec.shape is None else (rows, *spec.shape), spec.dtype, spec.ragged)


def without_rows(spec: Spec) -> Spec:
    """The spec of one row of such a batch."""
    return Spec(None if spec.shape is None else spec.shape[1:], spec.dtype, spec.ragged)


def with_other_rows(spec: Spec, rows: int | None) -> Spec:
    """The spec of such a batch once it has `rows` rows."""
    return with_rows(without_rows(spec), rows)


def spec_of(element: Tree, ragged: Collection[str] = ()) -> Tree:
    """The exact specs of one element. Leaves at the paths `ragged` are rows of ragged columns."""

    def leaf_spec(items: Sequence[Any], path: str) -> Spec:
        (value,) = items
        if isinstance(value, Ragged):
            return Spec(value.shape, value.dtype, ragged=True)
        try:
            array = as_array(value, path)
        except UnevenListError:
            return UNKNOWN
        except TypeError:
            return Spec((), object)
        if isinstance(value, list) and not array.size:
            return Spec(None, None, path in ragged)
        return Spec(array.shape, array.dtype, path in ragged and array.ndim > 0)

    return transpose([element], leaf_spec)


def forget_sizes(specs: Tree) -> Tree:
    """What one element says of the others: dtypes and ranks."""
    return jax.tree.map(
        lambda s: Spec(None if s.shape is None else [None] * len(s.shape), s.dtype, s.ragged), specs
    )


def merge_specs(trees: Sequence[Tree]) -> Tree:
    """The specs that hold for the elements of all `trees`. Raises if the structures differ."""
    if any(UNKNOWN in jax.tree.leaves(tree) for tree in trees) or not _alike(trees):
        known = [tree for tree in trees if UNKNOWN not in jax.tree.leaves(tree)]
        # Lists of messages and the like may differ in length from one element to the next.
        if not _alike(known, lambda node: isinstance(node, list)):
            raise ValueError(
                f"the inputs differ in structure: {', '.join(map(outline, known))}. Map them to "
                "one structure first."
            )
        if not _alike(trees):
            return UNKNOWN
    return jax.tree.map(_merge, *trees)


def _alike(trees: Sequence[Tree], is_leaf: Callable[[Any], bool] | None = None) -> bool:
    return len({jax.tree.structure(tree, is_leaf) for tree in trees}) <= 1


def outline(tree: Tree) -> str:
    return str(jax.tree.structure(tree)).removeprefix("PyTreeDef(").removesuffix(")")


def _merge(*specs: Spec) -> Spec:
    def common(values: Collection[Any]) -> Any:
        first, *rest = values
        return first if all(value is not None and value == first for value in rest) else None

    shapes = [spec.shape for spec in specs if spec.shape is not None]
    same_rank = len(shapes) == len(specs) and len(set(map(len, shapes))) == 1
    shape = [common(sizes) for sizes in zip(*shapes, strict=True)] if same_rank else None
    return Spec(shape, common([spec.dtype for spec in specs]), any(spec.ragged for spec in specs))


def declared_specs(specs: Tree) -> Tree:
    """A user's `spec=`, with text dtypes as the object arrays that text becomes."""
    if specs is None:
        return UNKNOWN

    def checked(keys: Any, spec: object) -> Spec:
        if not isinstance(spec, Spec):
            raise TypeError(
                f"spec= has {spec!r} for {leaf_name(path_name(keys))}. Give jr.Spec(shape, dtype)."
            )
        is_text = spec.dtype is not None and spec.dtype.kind in "SUT"
        return Spec(spec.shape, object, spec.ragged) if is_text else spec

    return jax.tree.map_with_path(checked, specs)


def ragged_paths(specs: Tree) -> frozenset[str]:
    return frozenset(path for path, spec in by_path(specs).items() if spec.ragged)


def quick_check(declared: Tree) -> Callable[[Tree], bool]:
    """A test that only elements pass which `check_specs` accepts, and most of those."""
    specs, structure = flatten(declared, lambda node: isinstance(node, list))
    if not all(isinstance(spec, Spec) for spec in specs):  # A list of numbers is no structure.
        return lambda _: False

    def passes(element: Tree) -> bool:
        try:
            return all(map(_describes, specs, structure.flatten_up_to(element)))  # noqa: B912
        except ValueError, TypeError:
            return False

    return passes


def _describes(spec: Spec, leaf: Any) -> bool:
    if not isinstance(leaf, _ARRAYS):
        if not (isinstance(leaf, (*NUMBERS, *TEXT)) or is_array_list(leaf)):
            return False
        leaf = as_array(leaf, "")
    if leaf.dtype != spec.dtype or spec.shape is None:
        return False
    return leaf.shape == spec.shape or all(
        size in (None, found) for size, found in zip(spec.shape, leaf.shape, strict=True)
    )


def check_specs(found: Tree, declared: Tree) -> None:
    """Raises unless an element with the specs `found` is one that `declared` describes."""
    if declared == UNKNOWN:
        return
    remedy = "Correct the function or the spec."
    if not _alike([found, declared]):
        raise ValueError(
            f"the element is {outline(found)}, but spec= declares {outline(declared)}. {remedy}"
        )
    for (path, actual), spec in zip(by_path(found).items(), jax.tree.leaves(declared), strict=True):
        if actual.shape is not None and _merge(spec, Spec(actual.shape, actual.dtype)) != spec:
            raise ValueError(f"{leaf_name(path)} is {actual}, but spec= declares {spec}. {remedy}")
