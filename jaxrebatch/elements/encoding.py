"""Pytrees as plain JSON, for state. Reading one back never runs code that the JSON names."""

import base64
import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrebatch.elements.ragged import Ragged
from jaxrebatch.elements.tree import Tree, is_node, one_level

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def digest(data: Any) -> str:
    """A short checksum of plain JSON."""
    return hashlib.blake2b(json.dumps(data, sort_keys=True).encode(), digest_size=8).hexdigest()


def encode(value: Tree, *, strict: bool = True) -> Any:
    """`value` as JSON. Unless `strict`, objects that have no encoding become their type's name."""

    def all_of(values: Any) -> list[Any]:
        return [encode(item, strict=strict) for item in values]

    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return ["int", hex(value)]  # JSON readers round large numbers.
    if kind is float:
        return ["float", value.hex()]
    if kind is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if kind in (set, frozenset):
        return [kind.__name__, sorted(all_of(value), key=json.dumps)]
    if kind in (list, tuple):
        return [kind.__name__, all_of(value)]
    if kind is dict:
        return ["dict", all_of(value), all_of(value.values())]
    if kind is Ragged:
        return ["ragged", *all_of([value.values, value.offsets])]
    if isinstance(value, jax.Array):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return ["key", encode(jax.random.key_data(value)), str(jax.random.key_impl(value))]
        return ["jax", encode(np.asarray(value)), value.weak_type]
    if isinstance(value, np.generic):
        return ["scalar", encode(np.asarray(value))]
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return ["objects", list(value.shape), all_of(value.flat)]
        dtype = value.dtype.name if value.dtype.kind == "V" else value.dtype.str
        return ["array", list(value.shape), dtype, base64.b64encode(value.tobytes()).decode()]
    if is_node(value):
        return ["node", all_of(one_level(value)[0]), kind.__name__]
    if strict:
        raise TypeError(
            f"the carry holds a {kind.__name__}, which cannot be saved. Use arrays, numbers and "
            "strings in a pytree."
        )
    return kind.__name__


def decode(data: Any, like: Tree = None) -> Tree:
    """The value that `encode` was given. Custom pytree nodes take their types from `like`."""
    match data:
        case ["int", text]:
            return int(text, 16)
        case ["float", text]:
            return float.fromhex(text)
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["dict", keys, values]:
            like = like if isinstance(like, dict) else {}
            pairs = zip(map(decode, keys), values, strict=True)
            return {key: decode(value, like.get(key)) for key, value in pairs}
        case ["ragged", values, offsets]:
            return Ragged(decode(values), decode(offsets))
        case ["key", key, implementation]:
            return jax.random.wrap_key_data(decode(key), impl=implementation)
        case ["jax", array, is_weak]:
            array = decode(array)
            return jnp.asarray(array.item() if is_weak and not array.ndim else array)
        case ["scalar", array]:
            return decode(array)[()]
        case ["objects", shape, items]:
            return np.fromiter(map(decode, items), object, len(items)).reshape(shape)
        case ["array", shape, dtype, text]:
            return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
        case ["node", children, saved]:
            examples, structure = one_level(like)
            if type(like).__name__ != saved:
                raise ValueError(
                    f"scan: the saved carry has a {saved} that the initial carry lacks. "
                    "Give an initial carry of the same types, or use plain dicts and tuples."
                )
            return structure.unflatten(map(decode, children, examples, strict=True))
        case [kind, items]:
            fits = isinstance(like, list | tuple) and len(like) == len(items)
            return _COLLECTIONS[kind](
                map(decode, items, like if fits else [None] * len(items), strict=True)
            )
    return data
