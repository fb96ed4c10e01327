"""A plain model of datasets, one element at a time, with the names of `jaxrebatch`.

It takes nothing from the engine but the permutation, which has tests of its own.
"""

import builtins
import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

from jaxrebatch.stages.randomness import FIRST_EPOCH, derive, permute


def stack(rows, like=None):
    example = rows[0] if rows else like
    if isinstance(example, dict):
        return {key: stack([row[key] for row in rows], example[key]) for key in example}
    if isinstance(example, tuple):
        return tuple(stack([r[i] for r in rows], x) for i, x in builtins.enumerate(example))
    return None if example is None else list(rows)


def unstack(batch):
    if isinstance(batch, dict):
        return [
            dict(builtins.zip(batch, row, strict=True)) for row in unstack(tuple(batch.values()))
        ]
    if isinstance(batch, tuple):
        columns = [None if leaf is None else unstack(leaf) for leaf in batch]
        size = len(next(column for column in columns if column is not None))
        return [tuple(c and c[i] for c in columns) for i in builtins.range(size)]
    return list(batch)


def cut(batch, piece, pieces):
    if isinstance(batch, dict):
        return {key: cut(leaf, piece, pieces) for key, leaf in batch.items()}
    if isinstance(batch, tuple):
        return tuple(cut(leaf, piece, pieces) for leaf in batch)
    step = batch and -(-len(batch) // pieces)
    return batch and batch[piece * step : (piece + 1) * step]


def in_windows(elements, size):
    elements = iter(elements)
    while window := list(itertools.islice(elements, size)):
        yield window


def shuffled(elements, size, seed, epoch, *, selection):
    hashed = FIRST_EPOCH
    for number in epoch:
        hashed = hashed.repetition(number)
    for number, window in builtins.enumerate(in_windows(elements, size)):
        key = derive(seed, selection, hashed.order, number)
        yield from (window[i] for i in permute(np.arange(len(window)), len(window), key))


@dataclasses.dataclass(frozen=True)
class Model:
    make: Callable  # From the enclosing repetition numbers to an iterator.
    shuffle_of: tuple | None = None
    batched: int = 0
    endless: bool = False

    def __iter__(self):
        return iter(self.make(()))

    def _with(self, change, **fields):
        return dataclasses.replace(self, make=lambda epoch: change(self.make(epoch)), **fields)

    def map(self, fn, *, batched=False, vectorize=False, **_):
        if batched:
            return self._with(lambda xs: (fn(np.array(x)).tolist() for x in xs))
        if vectorize:
            return self._with(lambda xs: (np.asarray(fn(np.array(x))).tolist() for x in xs))
        return self._with(lambda xs: builtins.map(fn, xs))

    def random_map(self, fn, **_):
        return self.map(lambda x: fn(x, np.random.default_rng(0)))

    def filter(self, fn, *, batched=False):
        if batched and self.batched:
            kept = self._with(lambda xs: ([r for r in x if fn(np.array([r]))[0]] for x in xs))
            return kept.filter(len)
        return self._with(
            lambda xs: (x for x in xs if (fn(np.array([x]))[0] if batched else fn(x)))
        )

    def shuffle(self, *, seed=0, buffer_size=None, reshuffle=True):
        def make(epoch):
            own = epoch if reshuffle else ()
            return shuffled(self.make(epoch), buffer_size, seed, own, selection=False)

        shuffle_of = (seed, buffer_size) if reshuffle else self.shuffle_of
        return dataclasses.replace(self, make=make, shuffle_of=shuffle_of)

    def repeat(self, count=None):
        def make(epoch):
            for number in itertools.islice(itertools.count(), count):
                is_empty = True
                for element in self.make((*epoch, number)):
                    is_empty = False
                    yield element
                if is_empty and count is None:
                    return

        return dataclasses.replace(self, make=make, endless=count is None or self.endless)

    def _select(self, start, stop, step):
        endless = self.endless and stop is None
        chosen = self._with(lambda xs: itertools.islice(xs, start, stop, step), endless=endless)
        if not self.shuffle_of or self.batched or endless or (start, stop, step) == (0, None, 1):
            return chosen
        seed, size = self.shuffle_of

        def make(epoch):
            elements = chosen.make(())
            return shuffled(elements, size, seed, epoch, selection=True) if any(epoch) else elements

        return dataclasses.replace(chosen, make=make)

    def take(self, n):
        return self._select(0, n, 1)

    def skip(self, n):
        return self._select(n, None, 1)

    def shard(self, num_shards, index):
        return self._select(index, None, num_shards)

    def enumerate(self):
        return self._with(builtins.enumerate)

    def batch(self, size, drop_remainder=False, *, ragged=None, collate=None):
        def change(xs):
            full = (w for w in in_windows(xs, size) if len(w) == size or not drop_remainder)
            return builtins.map(collate or stack, full)

        return self._with(change, batched=self.batched + 1)

    def padded_batch(self, size, length=None):
        def pad(rows):
            longest = max(builtins.map(len, rows))
            target = min(n for n in np.atleast_1d(length or longest) if n >= longest)
            return [row + [0] * (target - len(row)) for row in rows]

        return self.batch(size, collate=pad)

    def bucket_by_length(self, length_fn, boundaries, batch_sizes):
        def change(xs):
            buckets = {boundary: [] for boundary in boundaries}
            for x in xs:
                boundary = min(b for b in boundaries if b >= length_fn(x))
                buckets[boundary].append(x + [0] * (boundary - len(x)))
                if len(buckets[boundary]) == batch_sizes[boundaries.index(boundary)]:
                    yield buckets[boundary]
                    buckets[boundary] = []
            yield from builtins.filter(None, buckets.values())

        return self._with(change, batched=self.batched + 1)

    def pack(self, length, *, strategy="best_fit", window=1024, overlong="error"):
        def best_fit(xs):
            for elements in in_windows(xs, window):
                stop = None if overlong == "split" else length
                parts = [part for x in elements for part in in_windows(x[:stop], length)]
                rows = []
                for part in sorted(parts, key=len, reverse=True):
                    fits = [r for r in rows if sum(builtins.map(len, r)) + len(part) <= length]
                    if not fits:
                        rows.append(fits := [])
                        fits = [fits]
                    max(fits, key=lambda row: sum(builtins.map(len, row))).append(part)
                yield from rows

        def concat(xs):
            tagged = ((number, value) for number, x in builtins.enumerate(xs) for value in x)
            for row in in_windows(tagged, length):
                yield [[v for _, v in part] for _, part in itertools.groupby(row, lambda p: p[0])]

        def packed(parts):
            cells = [
                (value, number, position)
                for number, part in builtins.enumerate(parts, 1)
                for position, value in builtins.enumerate(part)
            ]
            return stack(cells + [(0, 0, 0)] * (length - len(cells)))

        return self._with(best_fit if strategy == "best_fit" else concat, batched=0).map(packed)

    def unbatch(self):
        rows = self._with(lambda xs: (row for x in xs for row in unstack(x)))
        return dataclasses.replace(rows, batched=max(0, self.batched - 1))

    def rebatch(self, batch_size=None, drop_remainder=False, *, num_replicas=None):
        if num_replicas:
            pieces = builtins.range(num_replicas)
            return self._with(lambda xs: (cut(x, i, num_replicas) for x in xs for i in pieces))

        def change(rows):
            rows = iter(rows)
            for first in rows:
                rows = itertools.chain([first], rows)
                for size in itertools.cycle(np.atleast_1d(batch_size).tolist()):
                    batch = list(itertools.islice(rows, size))
                    if len(batch) == size or (batch and not drop_remainder):
                        yield stack(batch, first)
                    if len(batch) < size:
                        return

        return self.unbatch()._with(change, batched=max(1, self.batched))

    def prefetch(self, n):
        return self

    def with_options(self, options):
        return self

    def apply(self, fn):
        return fn(self)

    def cache(self):
        return Model(lambda _: self.make(()), batched=self.batched)

    def scan(self, initial, fn):
        def change(xs):
            carry = initial
            for x in xs:
                carry, output = fn(carry, x)
                yield output

        return self._with(change)

    def flat_map(self, fn):
        return self.interleave(fn, 1)

    def interleave(self, fn, cycle_length, block_length=1, workers=0):
        def make(epoch):
            outer = (iter(fn(x).make(epoch)) for x in self.make(epoch))
            slots, has_more = [None] * cycle_length, True
            for turn in itertools.cycle(builtins.range(cycle_length)):
                if slots[turn] is None and has_more:
                    slots[turn] = next(outer, None)
                    has_more = slots[turn] is not None
                if not has_more and not any(slots):
                    return
                block = list(itertools.islice(slots[turn] or (), block_length))
                yield from block
                if len(block) < block_length:
                    slots[turn] = None

        first = next(iter(self), None)
        shuffle_of = self.shuffle_of or (first is not None and fn(first).shuffle_of) or None
        return dataclasses.replace(self, make=make, batched=0, shuffle_of=shuffle_of)

    def window(self, size, shift=None, stride=1, drop_remainder=False):
        def change(xs):
            xs = list(xs)
            windows = (xs[i::stride][:size] for i in builtins.range(0, len(xs), shift or size))
            return (from_elements(w) for w in windows if len(w) == size or not drop_remainder)

        return self._with(change, batched=0)

    def group_by_window(self, key_fn, reduce_fn, window_size):
        def change(xs):
            groups = {}
            for x in xs:
                groups.setdefault(key := key_fn(x), []).append(x)
                if len(groups[key]) == window_size:
                    yield from reduce_fn(key, from_elements(groups.pop(key)))
            for key in sorted(groups):
                yield from reduce_fn(key, from_elements(groups[key]))

        return self._with(change, batched=0)


def range(*bounds):
    return from_elements(builtins.range(*bounds))


def from_elements(elements):
    return Model(lambda _: iter(elements))


def from_source(source, **_):
    return from_elements(source)


def from_generator(make_iterator):
    return Model(lambda _: make_iterator())


def from_arrays(tree):
    return from_elements(unstack(tree))


def _combined(models, make, endless):
    shuffle_of = next((model.shuffle_of for model in models if model.shuffle_of), None)
    return Model(make, shuffle_of, max(model.batched for model in models), endless)


def zip(*models):
    def make(epoch):
        return builtins.zip(*(model.make(epoch) for model in models), strict=False)

    return _combined(models, make, all(model.endless for model in models))


def concatenate(models):
    def make(epoch):
        return itertools.chain.from_iterable(model.make(epoch) for model in models)

    return _combined(models, make, any(model.endless for model in models))
