"""Seeds, epochs and permutations. The orders computed here are part of the checkpoint format."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array, Index, as_index

# One 64-bit word for every row, or a single one that all rows share.
type Words = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_CACHED = 1 << 16  # Positions whose intermediate values fit in the processor's cache.
_FEW = 4  # Positions that are quicker to permute as scalars.
_TABLES_BELOW = 1 << 24  # The tables of a larger permutation would not fit in that cache.
_SORTED_UP_TO = 256  # Below this, halves of a few bits would make a poor Feistel network.


def words(value: int | Array) -> Words:
    return np.array(value, ndmin=1).astype(np.uint64, copy=False)


def scramble(values: Words) -> Words:
    """The SplitMix64 finaliser: a bijection that leaves only 0 in place."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    values ^= values >> 31
    return values


def derive(*parts: int | Array) -> Words:
    """A key that depends on all `parts` and their order."""
    key: Any = np.uint64(0)
    with np.errstate(over="ignore"):
        for part in map(words, parts):  # Scalars are ten times as quick as arrays of one word.
            key = scramble((key ^ (part[0] if len(part) == 1 else part)) + _GOLDEN)
    return words(key)


def derive_in_runs(*parts: int | Array) -> Words:
    """`derive`, for parts whose values stay the same over long runs of rows."""
    columns = [words(part) for part in parts]
    changes = [column[1:] != column[:-1] for column in columns if len(column) > 1]
    if not changes:
        return derive(*columns)
    starts = np.flatnonzero(np.append(True, functools.reduce(operator.or_, changes)))
    keys = derive(*(for_rows(column, starts) for column in columns))
    return keys.repeat(np.diff(starts, append=len(changes[0]) + 1))


def seed_number(stage: str, seed: Any) -> int:
    """An int or a JAX key as an int. `jax.random.key(n)` counts as `n`."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    seed = jax.device_get(seed) if isinstance(seed, jax.Array) else seed
    if np.shape(seed) in ((2,), (4,)) and np.asarray(seed).dtype == np.uint32:
        seed = int.from_bytes(np.asarray(seed).astype(">u4").tobytes())
    try:
        number = operator.index(seed)
    except TypeError:
        raise TypeError(f"{stage}: seed is {seed!r}. Give an int or one JAX key.") from None
    while number >= 2**64:
        number = int(derive(number % 2**64)[0]) ^ (number >> 64)
    return number % 2**64


@dataclasses.dataclass(frozen=True, eq=False)
class Epoch:
    """A hash of the enclosing repetition numbers.

    Shuffles follow `order`, and `random_map` follows `noise`. The two part ways where a selection
    pins the order, and in lanes and inner datasets, which get their own noise.
    """

    order: Words
    noise: Words

    @property
    def is_shared(self) -> bool:
        return len(self.order) == len(self.noise) == 1

    def repetition(self, number: int | Index) -> Epoch:
        # Leading zeros vanish, so a dataset equals the first repetition of itself.
        order, noise = self._scrambled
        step = words(number)
        return Epoch(order + step, noise + step)

    @cached_property
    def _scrambled(self) -> tuple[Words, Words]:
        return scramble(self.order), scramble(self.noise)

    def pinned(self) -> Epoch:
        return Epoch(FIRST_EPOCH.order, self.noise)

    def branch(self, *parts: int) -> Epoch:
        return Epoch(self.order, derive(self.noise, *parts))

    def select(self, rows: Any) -> Epoch:
        if self.is_shared:
            return self
        return Epoch(for_rows(self.order, rows), for_rows(self.noise, rows))

    def repeat(self, counts: Index) -> Epoch:
        """The epochs of the rows of batches that have these epochs and `counts` rows."""
        order, noise = (x if len(x) == 1 else x.repeat(counts) for x in (self.order, self.noise))
        return Epoch(order, noise)


FIRST_EPOCH = Epoch(words(0), words(0))


def for_rows(values: Array, rows: Any) -> Array:
    """Selects from an array that has a value for each row or one for all."""
    return values if len(values) == 1 else values[rows]


def shared(values: Index) -> Index:
    """`values`, or one of them if all are equal, which spares work on every row."""
    return values[:1] if len(values) and (values == values[0]).all() else values


def permute(index: Index | range, size: int, key: Words) -> Index:
    """Where a random permutation of `range(size)`, chosen by `key`, sends `index`."""
    if size <= _SORTED_UP_TO:
        is_new = np.concatenate([[True], key[1:] != key[:-1]])
        ranks = scramble(key[is_new, None] + words(np.arange(size)) * _GOLDEN)
        order: Index = ranks.argsort(axis=1)[is_new.cumsum() - 1, as_index(index)]
        return order
    is_worth_tables = len(key) == 1 and size < _TABLES_BELOW and len(index) ** 2 > 64 * size
    network = _looked_up if is_worth_tables else _feistel
    result = network(index, size, key)
    # The network's domain is slightly larger than `size`. Following the cycle leads back inside.
    outside = np.flatnonzero(result >= size)
    while len(outside):
        result[outside] = further = network(result[outside], size, for_rows(key, outside))
        outside = outside[further >= size]
    return result


def _feistel(index: Index | range, size: int, key: Words) -> Index:
    if len(index) > _CACHED:
        parts = (slice(start, start + _CACHED) for start in range(0, len(index), _CACHED))
        return arrays.join([_feistel(index[part], size, for_rows(key, part)) for part in parts])
    if len(index := as_index(index)) > _FEW:
        return _rounds(index, size, key)
    with np.errstate(over="ignore"):
        pairs = zip(index, itertools.cycle(key))
        return np.array([_rounds(position, size, word) for position, word in pairs], np.int64)


def _rounds(index: Any, size: int, key: Any) -> Index:
    """Permutes `range(highs << bits)`, taking turns to change the high and the low part."""
    bits, highs = _halves(size)
    high, low = (index >> bits).astype(np.uint32), (index & (2**bits - 1)).astype(np.uint32)
    for shift_key, flip_key in _round_keys(key, bits):
        high += _shift(low, shift_key, highs)
        high = np.minimum(high, high - highs)  # Modulo, by unsigned wrap-around.
        low ^= _flips(high, flip_key, bits)
    permuted: Index = (high.astype(np.int64) << bits) | low
    return permuted


def _looked_up(index: Index | range, size: int, key: Words) -> Index:
    """`_rounds` from tables, which takes about half the time."""
    (bits, _), rounds = _halves(size), _tables(size, key.item())
    if not isinstance(index, range):
        return _look_up(rounds, index[:, None] >> bits, index[:, None] & (2**bits - 1))
    # Consecutive positions are rows of a grid, which need not be listed and taken apart.
    highs = np.arange(index.start >> bits, (index[-1] >> bits) + 1)[:, None]
    return _look_up(rounds, highs, np.arange(2**bits))[index.start % 2**bits :][: len(index)]


def _look_up(rounds: list[tuple[Index, Index]], highs: Index, lows: Index) -> Index:
    """For a column of high parts, and a column or a row of low parts."""
    permuted = arrays.empty((len(highs), lows.shape[-1]), np.int64)
    step = max(1, _CACHED // 2 // lows.shape[-1])
    scratch = arrays.empty((2, *permuted[:step].shape), np.int64)  # Spares page faults.
    for start in range(0, len(highs), step):
        part = slice(start, start + step)
        high, low, out = highs[part], lows[part] if lows.ndim > 1 else lows, permuted[part]
        total, taken = scratch[:, : len(out)]
        for shifts, flips in rounds:  # The modes other than "wrap" check more slowly.
            shift = shifts.take(low, None, taken if low.ndim > 1 else None, "wrap")
            high = np.add(high, shift, out=total)
            low = np.bitwise_xor(low, flips.take(high, None, taken, "wrap"), out=out)
    return permuted.reshape(-1)


@functools.lru_cache(maxsize=4)
def _tables(size: int, key: int) -> list[tuple[Index, Index]]:
    """Each round's shifts and flips. The flips repeat, so that the high part needs no modulo, and
    the last ones put that part in its place as well."""
    bits, highs = _halves(size)
    keys = list(_round_keys(words(key), bits))
    low = np.arange(1 << bits, dtype=np.uint32)
    high = np.tile(np.arange(highs, dtype=np.uint32), len(keys) + 1)
    rounds = [(_shift(low, first, highs), _flips(high, second, bits)) for first, second in keys]
    rounds[-1][1][:] |= high << bits
    return [(shifts.astype(np.int64), flips.astype(np.int64)) for shifts, flips in rounds]


def _halves(size: int) -> tuple[int, np.uint32]:
    """The bits of the low part, and the number of values of the high part."""
    bits = size.bit_length() // 2
    return bits, np.uint32(-(-size >> bits))


def _round_keys(key: Any, bits: int) -> Iterator[tuple[Any, Any]]:
    last, step = key.astype(np.uint32), (key >> 32).astype(np.uint32) | 1
    for _ in range(4 if bits < 8 else 3):  # Narrow halves mix more slowly.
        first = last + step
        yield first, (last := first + step)


def _shift(low: Array, key: Array, highs: np.uint32) -> Array:
    shift = _hash(low, key)
    shift -= shift // highs * highs  # NumPy vectorises `//` by a scalar, but not `%`.
    return shift


def _flips(high: Array, key: Array, bits: int) -> Array:
    return _hash(high, key) >> (32 - bits)


def _hash(values: Array, key: Array) -> Array:
    mixed: Array = values ^ key
    mixed *= np.uint32(0x21F0AAAD)
    mixed ^= mixed >> 15
    mixed *= np.uint32(0x735A2D97)
    mixed ^= mixed >> 15
    return mixed
