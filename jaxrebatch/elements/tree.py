"""Pytrees and the paths that name their leaves."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

type Tree = Any
type Structure = Any  # A `PyTreeDef`, which JAX ships without types.

NUMBERS = (bool, int, float, complex, np.number, np.bool_)
TEXT = (str, bytes)
_IMMUTABLE = frozenset({bool, int, float, complex, str, bytes, type(None), *np.sctypeDict.values()})


def flatten(
    tree: Tree, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Structure]:
    flat: tuple[list[Any], Structure] = jax.tree_util.default_registry.flatten(tree, is_leaf)
    return flat


def is_node(value: object) -> bool:
    """Whether JAX looks inside `value`."""
    children, _ = one_level(value)
    return not children or children[0] is not value


def one_level(node: Tree) -> tuple[list[Tree], Structure]:
    return flatten(node, lambda child: child is not node)


def path_name(keys: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def join_path(parent: str, child: object) -> str:
    return "/".join(part for part in (parent, str(child)) if part)


def leaf_name(path: str) -> str:
    """A leaf as errors name it."""
    return f'leaf "{path}"' if path else 'the only leaf (path "")'


@functools.lru_cache(maxsize=256)
def leaf_paths(structure: Structure) -> tuple[str, ...]:
    return tuple(by_path(structure.unflatten(range(structure.num_leaves))))


def by_path(tree: Tree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {path_name(keys): leaf for keys, leaf in leaves}
    if len(named) < len(leaves):
        raise ValueError(
            f'two leaves share a path among {sorted(named)}. Rename the key that contains "/".'
        )
    return named


def covers(chosen: str, path: str) -> bool:
    """Whether `chosen` names the leaf at `path`, or a subtree that holds it."""
    return not chosen or path == chosen or path.startswith(chosen + "/")


def check_paths(chosen: Iterable[str], paths: Sequence[str], argument: str) -> None:
    for name in chosen:
        if not any(covers(name, path) for path in paths):
            raise ValueError(
                f'{argument} names "{name}", which is not in the element. Use one of {list(paths)}.'
            )


def check_settings(paths: Sequence[str], **settings: Any) -> None:
    """Checks those of the arguments that are maps of paths."""
    for argument, setting in settings.items():
        check_paths(setting if isinstance(setting, Mapping) else (), paths, f"{argument}=")


def setting_for(path: str, setting: Any, default: Any) -> Any:
    """One leaf's value of an argument that is a value or a map of paths. The longest path wins."""
    if not isinstance(setting, Mapping):
        return setting
    matches = [name for name in setting if covers(name, path)]
    return setting[max(matches, key=len)] if matches else default


def is_array_list(value: object) -> bool:
    """Whether `value` is a list of numbers or of strings, nested or empty: one array leaf."""
    if not isinstance(value, list):
        return False
    kinds = set(map(type, value))
    if kinds == {list}:
        return all(map(is_array_list, value))
    return any(all(issubclass(kind, group) for kind in kinds) for group in (NUMBERS, TEXT))


def detach(value: Any, *, objects: bool = True) -> Any:
    """A copy that shares nothing mutable. Without `objects`, only arrays and pytrees are copied."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {
            key: item.copy() if type(item) is np.ndarray else detach(item, objects=objects)
            for key, item in value.items()
        }
    if kind is list or kind is tuple:
        if _IMMUTABLE.issuperset(map(type, value)):
            return value[:]
        return kind([detach(item, objects=objects) for item in value])
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray):
        return np.array(value, subok=not isinstance(value, np.memmap))
    if (own := _foreign_copy(value)) is not None:
        return own
    if is_node(value):
        children, structure = one_level(value)
        return structure.unflatten([detach(child, objects=objects) for child in children])
    if objects:
        try:
            return copy.deepcopy(value, _foreign_copies_in(value))
        except TypeError:  # A handle, such as an open file, has no copy and is shared.
            pass
    return value


def _foreign_copy(value: Any) -> Any:
    """A copy of another library's array, or None. A deep one would copy all that it is a view of."""
    # Whoever holds such an array has imported its library, so there is no need to import it here.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return value.clone()
    if arrow := sys.modules.get("pyarrow"):  # Its data never changes.
        if isinstance(value, (arrow.Array, arrow.ChunkedArray, arrow.RecordBatch, arrow.Table)):
            return value
    return None


def _foreign_copies_in(value: Any) -> dict[int, Any]:
    """Copies of such arrays among the attributes of `value`, by id, for `deepcopy` to use."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):  # It is no pytree.
        leaves, _ = flatten(vars(value))
        return {id(leaf): own for leaf in leaves if (own := _foreign_copy(leaf)) is not None}
    return {}
