"""The fluent methods of a dataset. Each builds one stage."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, final

import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxrebatch.devices import policy as host_policy
from jaxrebatch.devices.capacity import Capacity
from jaxrebatch.devices.loader import Loader
from jaxrebatch.devices.single import ToDevices
from jaxrebatch.devices.target import LeafSpec, Target
from jaxrebatch.elements.spec import Spec
from jaxrebatch.elements.tree import Tree, detach
from jaxrebatch.optimize import auto_shard, driver
from jaxrebatch.runtime import tables
from jaxrebatch.runtime.execution import prepare, probe
from jaxrebatch.runtime.indexing import Indexer, RowIndexer, indexer
from jaxrebatch.runtime.iterator import HostFeed, Iterator
from jaxrebatch.runtime.state import Position
from jaxrebatch.stages import checks, functions, padding
from jaxrebatch.stages.batch import Batch, Collate, Stack
from jaxrebatch.stages.bucketing import bucketed
from jaxrebatch.stages.calls import PerElement
from jaxrebatch.stages.combine import Enumerate
from jaxrebatch.stages.filtering import filtered
from jaxrebatch.stages.flow import blame
from jaxrebatch.stages.grouping import GroupByWindow, KeyOf, Window
from jaxrebatch.stages.nested import Interleave
from jaxrebatch.stages.options import Options
from jaxrebatch.stages.packing import Pack
from jaxrebatch.stages.padding import Pad, PadLength
from jaxrebatch.stages.randomness import seed_number
from jaxrebatch.stages.rebatch import Split, Unbatch, regrouped
from jaxrebatch.stages.running import Cache, Prefetch, Store, WithOptions
from jaxrebatch.stages.scan import Scan
from jaxrebatch.stages.selection import Repeat, Select
from jaxrebatch.stages.shuffle import Shuffle, keep_selection
from jaxrebatch.stages.stage import Share, Stage, function_name, known_length, outline_plan
from jaxrebatch.stages.workers import ExecutorChoice, WorkerCount, Workers


@final
class Dataset:
    """An immutable plan for making elements. Methods return a new plan and run nothing.

    Get one from a source such as `jr.from_arrays`. Every `iter(dataset)` gives the same elements.

    >>> dataset = jr.range(10).shuffle(seed=0).batch(4)
    >>> dataset
    Dataset:
      range(start=0, stop=10, step=1)
      shuffle(seed=0)
      batch(size=4)
    >>> len(dataset), len(dataset[-1])
    (3, 2)
    """

    def __init__(self, plan: Stage) -> None:
        if not isinstance(plan, Stage):
            raise TypeError(
                f"Dataset: got a {type(plan).__name__}. Start from a source, such as "
                "jr.from_arrays, jr.from_elements or jr.from_source."
            )
        self._plan = plan

    @property
    def plan(self) -> Stage:
        """The last stage, which holds the others. Its type is not part of the public API."""
        return self._plan

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._plan,)

    def __deepcopy__(self, memo: object) -> Dataset:
        return self

    @cached_property
    def _prepared(self) -> Stage:
        return prepare(self._plan)

    @cached_property
    def _indexer(self) -> Indexer | RowIndexer:
        return indexer(self._prepared)

    def __iter__(self) -> Iterator[Any]:
        return Iterator(HostFeed(self._prepared), Position())

    def __len__(self) -> int:
        length = self._plan.length
        return known_length(self._prepared.length if length is None else length, "dataset")

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Any:
        if not isinstance(index, int | np.integer):
            raise TypeError(f"a dataset is indexed by one int, not {index!r}. Use skip and take.")
        if not (plan := self._prepared).indexed:
            stream = next(stage for stage in plan.walk() if not stage.indexed)
            raise TypeError(
                f"{stream.name} makes this dataset a stream, which cannot be indexed. Iterate over "
                "it, or add cache()."
            )
        length = plan.length or 0
        position = int(index) + length if index < 0 else int(index)
        if not 0 <= position < length:
            raise IndexError(f"index {index} is out of range for a dataset of {length} elements.")
        return self._indexer.element(int(position))

    def __repr__(self) -> str:
        return "\n  ".join(["Dataset:", *outline_plan(self._plan)])

    def _repr_html_(self) -> str:
        return tables.plan_table(self._plan, [], "Dataset")

    @cached_property
    def element_spec(self) -> Tree:
        """A pytree of `jr.Spec`. After a function without `spec=`, one element is run to find it.

        >>> jr.from_arrays({"x": np.zeros((8, 3), np.float32)}).batch(4).element_spec
        {'x': Spec(shape=(4, 3), dtype=float32)}
        """
        return self._plan.spec(probe)

    def explain(self) -> str:
        """The plan as written, the plan that runs, and the rules that fired.

        >>> print(jr.range(8).batch(4).rebatch(num_replicas=2).explain())
        Plan as written:
          range(start=0, stop=8, step=1)
          batch(size=4)
          rebatch(num_replicas=2)
        Plan that runs:
          range(start=0, stop=8, step=1)
          batch(size=2)
        Rules that fired:
          rebatch_fusion
        """
        return driver.explain(self._plan)

    def shuffle(
        self, *, seed: Any = 0, buffer_size: int | None = None, reshuffle: bool = True
    ) -> Dataset:
        """A full permutation, or with `buffer_size` one of each consecutive window of that size.

        Streams and endless datasets need `buffer_size`. `seed` is an int or a JAX key. Each
        repetition has a new order, unless `reshuffle` is false.

        >>> np.array(list(jr.range(5).shuffle(seed=1).repeat(2)))
        array([1, 4, 0, 2, 3, 2, 1, 0, 4, 3])
        """
        size = checks.optional_integer("shuffle", "buffer_size", buffer_size, least=1)
        return Dataset(Shuffle((self._plan,), seed_number("shuffle", seed), size, bool(reshuffle)))

    def repeat(self, count: int | None = None) -> Dataset:
        """The elements `count` times over, or without end. Repeating an empty dataset ends.

        >>> np.array(list(jr.range(2).repeat(2)))
        array([0, 1, 0, 1])
        """
        return Dataset(
            Repeat((self._plan,), checks.optional_integer("repeat", "count", count, least=0))
        )

    def take(self, n: int) -> Dataset:
        """The first `n` elements. Of shuffled, unbatched ones, the same in every epoch.

        >>> np.array(list(jr.range(5).take(2)))
        array([0, 1])
        """
        stop = checks.integer("take", "n", n, least=0)
        return Dataset(keep_selection(Select((self._plan,), "take", stop=stop)))

    def skip(self, n: int) -> Dataset:
        """All but the first `n` elements. Of shuffled, unbatched ones, the same in every epoch.

        >>> np.array(list(jr.range(5).skip(2)))
        array([2, 3, 4])
        """
        start = checks.integer("skip", "n", n, least=0)
        return Dataset(keep_selection(Select((self._plan,), "skip", start=start)))

    def shard(self, num_shards: int, index: int) -> Dataset:
        """Every `num_shards`-th element from `index` on. `distribute` needs no such step.

        >>> np.array(list(jr.range(7).shard(3, 1)))
        array([1, 4])
        """
        return Dataset(auto_shard.every_nth(self._plan, Share.checked("shard", num_shards, index)))

    def auto_shard(
        self, num_shards: int, index: int, policy: Literal["auto", "file", "data", "off"] = "auto"
    ) -> Dataset:
        """One of `num_shards` disjoint parts that are together complete.

        `"file"` divides the list of files, `"data"` deals out the final elements in turn, `"auto"`
        tries them in that order, and `"off"` does nothing.

        >>> list(jr.range(8).batch(2).auto_shard(2, 1))
        [array([2, 3]), array([6, 7])]
        """
        checks.choice("auto_shard", "policy", policy, auto_shard.POLICIES)
        share = Share.checked("auto_shard", num_shards, index)
        return Dataset(auto_shard.auto_shard(self._plan, share, policy))

    def enumerate(self) -> Dataset:
        """Pairs of each element's position and the element.

        >>> [(int(i), x) for i, x in jr.from_elements(["a", "b"]).enumerate()]
        [(0, 'a'), (1, 'b')]
        """
        return Dataset(Enumerate((self._plan,)))

    def cache(self) -> Dataset:
        """Holds the first epoch in memory from first use on, and makes it indexed.

        >>> len(jr.range(10).filter(lambda x: x % 3 == 0).cache().shuffle())
        4
        """
        return Dataset(Cache((self._plan,), Store()))

    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        batched: bool = False,
        vectorize: bool = False,
        workers: WorkerCount = 0,
        executor: ExecutorChoice = "thread",
        skip_errors: int = 0,
        spec: Tree = None,
    ) -> Dataset:
        """Applies `fn` to each element.

        With `batched`, `fn` takes columns of any number of rows and treats each row on its own.
        With `vectorize`, `fn` is a pure JAX function of one element, run as `jit(vmap(fn))` on the
        host's CPU. After `batch`, either works on the batch's rows.

        `workers` is a count or `"auto"`, and `executor` is `"thread"`, `"process"` or a
        `concurrent.futures.Executor`. `skip_errors` drops and logs up to that many failing elements
        in each pass over the input. `spec`, a pytree of `jr.Spec`, declares and checks the results.

        >>> list(jr.range(4).map(lambda x: x * x, batched=True).batch(4))
        [array([0, 1, 4, 9])]
        """
        style = functions.Style(batched, vectorize, skip_errors, spec)
        crew = Workers.checked("map", workers, executor)
        return Dataset(functions.mapped(self._plan, "map", fn, None, style, crew))

    def random_map(
        self,
        fn: Callable[[Any, Any], Any],
        *,
        seed: Any = 0,
        vectorize: bool = False,
        workers: WorkerCount = 0,
        executor: ExecutorChoice = "thread",
        skip_errors: int = 0,
        spec: Tree = None,
    ) -> Dataset:
        """Applies `fn(element, rng)`, where `rng` is a NumPy `Generator`, or with `vectorize` a JAX key.

        `rng` depends on the seed, the epoch, the element's position and which of the plan's
        `random_map`s this is. The other arguments are those of `map`.

        >>> noisy = jr.range(3).random_map(lambda x, rng: x + rng.random(), seed=7)
        >>> list(noisy) == list(noisy)
        True
        """
        style = functions.Style(False, vectorize, skip_errors, spec)
        crew = Workers.checked("random_map", workers, executor)
        number = seed_number("random_map", seed)
        return Dataset(functions.mapped(self._plan, "random_map", fn, number, style, crew))

    def parse_example(
        self, features: Mapping[str, Spec], *, defaults: Mapping[str, Any] | None = None
    ) -> Dataset:
        """Decodes serialized `tf.train.Example`s into dicts, before or after `batch`.

        `features` maps names to `jr.Spec(shape, dtype)`. A shape that starts with `None` is ragged.
        The dtype is `bytes`, `str`, or one of integers, bools or floats. A record that lacks a
        feature is an error, unless `defaults` has a value for it.

        >>> record = bytes.fromhex("0a0f0a0d0a0369647312061a040a020709")  # ids: [7, 9]
        >>> features = {"ids": jr.Spec((None,), np.int32), "name": jr.Spec((), bytes)}
        >>> jr.from_elements([record]).parse_example(features, defaults={"name": b"?"})[0]
        {'ids': array([7, 9], dtype=int32), 'name': b'?'}
        """
        from jaxrebatch.io.example import ParseExample  # It imports Numba.

        return Dataset(ParseExample.checked(self._plan, features, defaults))

    def filter(self, fn: Callable[[Any], Any], *, batched: bool = False) -> Dataset:
        """The elements for which `fn` is true, as a stream.

        With `batched`, `fn` takes columns and returns a bool for each row. After `batch` it then
        drops rows from the batches.

        >>> np.array(list(jr.range(6).filter(lambda x: x % 2 == 1, batched=True)))
        array([1, 3, 5])
        """
        return Dataset(filtered(self._plan, fn, batched=batched))

    def scan(self, initial: Tree, fn: Callable[[Any, Any], tuple[Any, Any]]) -> Dataset:
        """A map with a carry: `fn(carry, element)` returns `(carry, output)`.

        >>> np.array(list(jr.range(1, 5).scan(0, lambda total, x: (total + x, total + x))))
        array([ 1,  3,  6, 10])
        """
        checks.function("scan", "fn", fn, "carry, element")
        return Dataset(Scan((self._plan,), detach(initial), fn))

    def reduce[T](self, initial: T, fn: Callable[[T, Any], T]) -> T:
        """Runs the dataset now, and folds its elements into `initial` with `fn(total, element)`.

        >>> int(jr.range(5).reduce(0, lambda total, x: total + x))
        10
        """
        checks.function("reduce", "fn", fn, "total, element")
        if self._plan.may_be_endless:
            raise ValueError("reduce: the dataset is endless. Add take(n), or give repeat a count.")
        total: T = detach(initial)
        with iter(self) as elements:
            for element in elements:
                try:
                    total = fn(total, element)
                except Exception as error:
                    blame(error, "reduce", f"element {elements.step - 1}")
                    raise
        return total

    def apply(self, fn: Callable[[Dataset], Dataset]) -> Dataset:
        """`fn(self)`, so that a reusable piece of pipeline can stand in a chain.

        >>> len(jr.range(10).apply(lambda dataset: dataset.shuffle().batch(5)))
        2
        """
        return Dataset(_PlanOf.checked("apply", fn, "dataset")(self))

    def flat_map(self, fn: Callable[[Any], Dataset]) -> Dataset:
        """The elements of the dataset `fn(element)`, for one element after another.

        >>> np.array(list(jr.range(1, 4).flat_map(jr.range)))
        array([0, 0, 1, 0, 1, 2])
        """
        make = _PlanOf.checked("flat_map", fn)
        return Dataset(
            Interleave((self._plan,), "flat_map", make, 1, 1, 0, {"fn": function_name(fn)})
        )

    def interleave(
        self,
        fn: Callable[[Any], Dataset],
        cycle_length: int,
        block_length: int = 1,
        workers: WorkerCount = 0,
    ) -> Dataset:
        """Takes `block_length` elements in turn from `cycle_length` datasets `fn(element)`.

        `workers` threads make and read those datasets ahead. The order stays the same.

        >>> np.array(list(jr.range(3).interleave(lambda i: jr.range(10 * i, 10 * i + 2), 2)))
        array([ 0, 10,  1, 11, 20, 21])
        """
        cycle = checks.integer("interleave", "cycle_length", cycle_length, least=1)
        block = checks.integer("interleave", "block_length", block_length, least=1)
        crew = Workers.checked("interleave", workers, "thread")
        make = _PlanOf.checked("interleave", fn)
        count = cycle if crew.count == "auto" else crew.count
        shown = {"fn": function_name(fn)} | crew.details()
        return Dataset(Interleave((self._plan,), "interleave", make, cycle, block, count, shown))

    def window(
        self, size: int, shift: int | None = None, stride: int = 1, drop_remainder: bool = False
    ) -> Dataset:
        """Datasets of `size` elements, `stride` apart. Each starts `shift` after the one before.

        >>> list(jr.range(4).window(3, shift=1, drop_remainder=True).flat_map(lambda w: w.batch(3)))
        [array([0, 1, 2]), array([1, 2, 3])]
        """
        size = checks.integer("window", "size", size, least=1)
        shift = checks.optional_integer("window", "shift", shift, least=1) or size
        stride = checks.integer("window", "stride", stride, least=1)
        return Dataset(Window((self._plan,), size, shift, stride, bool(drop_remainder), Dataset))

    def group_by_window(
        self,
        key_fn: Callable[[Any], Any],
        reduce_fn: Callable[[Any, Dataset], Dataset],
        window_size: int,
    ) -> Dataset:
        """The elements of `reduce_fn(key, window)` for each `window_size` elements of one key.

        Windows that are not full at the end follow in the order of their keys.

        >>> list(jr.range(5).group_by_window(lambda x: x % 2, lambda _, w: w.batch(2), 2))
        [array([0, 2]), array([1, 3]), array([4])]
        """
        checks.function("group_by_window", "key_fn", key_fn)
        size = checks.integer("group_by_window", "window_size", window_size, least=1)
        keys = PerElement(fn=KeyOf(key_fn), label="group_by_window")
        make = _PlanOf.checked("group_by_window", reduce_fn, "key, window").of_window
        return Dataset(GroupByWindow((self._plan,), keys, make, size))

    def batch(
        self,
        size: int,
        drop_remainder: bool = False,
        *,
        ragged: bool | str | Sequence[str] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> Dataset:
        """Stacks each `size` elements. The last batch may be smaller, unless `drop_remainder`.

        Rows of a `Ragged` column stay ragged, also through a map that keeps their path. `ragged`
        names more leaves, or with `True` all that are not scalars; `False` stacks them all densely.
        `collate` makes the batch from a list of elements instead.

        >>> list(jr.from_elements([{"ids": [1, 2]}, {"ids": [3]}]).batch(2, ragged=["ids"]))
        [{'ids': Ragged([[1, 2], [3]], dtype=int64)}]
        """
        sizes = (checks.integer("batch", "size", size, least=1),)
        if collate is not None:
            checks.function("batch", "collate", collate, "elements")
            if ragged is not None:
                raise ValueError("batch: collate= makes the whole batch. Leave ragged= out.")
        assembler = (
            Stack(checks.paths("batch", "ragged", ragged)) if collate is None else Collate(collate)
        )
        return Dataset(Batch((self._plan,), "batch", sizes, bool(drop_remainder), assembler))

    def padded_batch(
        self,
        size: int,
        length: PadLength = None,
        *,
        pad_value: Any = 0,
        truncate: bool = False,
        drop_remainder: bool = False,
    ) -> Dataset:
        """Batches whose sequences are padded at the end to one length.

        `length` is `None` for the longest in the batch, an int, or a list of which the smallest
        that fits is taken. It is for the first dimension; a tuple has an entry for each. `length`
        and `pad_value` may be maps of paths. A longer sequence is an error, unless `truncate`.

        >>> list(jr.from_elements([[1, 2, 3], [4]]).padded_batch(2, [2, 4, 8]))
        [array([[1, 2, 3, 0],
               [4, 0, 0, 0]])]
        """
        sizes = (checks.integer("padded_batch", "size", size, least=1),)
        with checks.naming("padded_batch"):
            pad = Pad.after(
                self._plan, padding.checked_lengths("padded_batch", length), pad_value, truncate
            )
        return Dataset(Batch((self._plan,), "padded_batch", sizes, bool(drop_remainder), pad))

    def bucket_by_length(
        self,
        length_fn: Callable[[Any], int],
        boundaries: Sequence[int],
        batch_sizes: int | Sequence[int],
        *,
        pad_value: Any = 0,
        truncate: bool = False,
        padded: str | Sequence[str] | None = None,
    ) -> Dataset:
        """Batches of elements of similar length, padded to the first boundary that holds them.

        `batch_sizes` has one size for each boundary. One more makes a bucket for longer elements,
        padded to a multiple of the last boundary. Without it they are an error, unless `truncate`.
        `padded` names the leaves to pad to the boundary, by default all sequences. What is left in
        each bucket comes out at the end.

        >>> dataset = jr.from_elements([[1], [2, 3, 4], [5, 6]]).bucket_by_length(len, [2, 4], 2)
        >>> [batch.tolist() for batch in dataset]
        [[[1, 0], [5, 6]], [[2, 3, 4, 0]]]
        """
        with checks.naming("bucket_by_length"):
            pad = Pad.after(self._plan, None, pad_value, truncate)
        return Dataset(bucketed(self._plan, length_fn, boundaries, batch_sizes, pad, padded))

    def pack(
        self,
        length: int | Mapping[str, int],
        *,
        strategy: Literal["best_fit", "concat"] = "best_fit",
        window: int = 1024,
        overlong: Literal["error", "truncate", "split"] = "error",
        pad_value: Any = 0,
    ) -> Dataset:
        """Rows of `length` that hold several sequences. Each leaf becomes a `jr.Packed`.

        `"best_fit"` keeps elements whole, and places each `window` of them longest first;
        `overlong` says what becomes of one that no row holds. `"concat"` lays them end to end and
        cuts at each row's end. `length` and `pad_value` may be maps of paths.

        >>> rows = jr.from_elements([[1, 2, 3], [4, 5], [6]]).pack(4)
        >>> [(row.values.tolist(), row.segment_ids.tolist()) for row in rows]
        [([1, 2, 3, 6], [1, 1, 1, 2]), ([4, 5, 0, 0], [1, 1, 0, 0])]
        """
        checks.choice("pack", "strategy", strategy, ["best_fit", "concat"])
        checks.choice("pack", "overlong", overlong, ["error", "truncate", "split"])
        lengths = checks.integer_by_path("pack", "length", length)
        window = checks.integer("pack", "window", window, least=1)
        return Dataset(Pack((self._plan,), lengths, strategy, window, overlong, pad_value))

    def unbatch(self) -> Dataset:
        """The rows of each batch, one by one.

        >>> np.array(list(jr.range(5).batch(2).unbatch()))
        array([0, 1, 2, 3, 4])
        """
        return Dataset(Unbatch((self._plan,)))

    def rebatch(
        self,
        batch_size: int | Sequence[int] | None = None,
        drop_remainder: bool = False,
        *,
        num_replicas: int | None = None,
    ) -> Dataset:
        """Regroups rows across batches to `batch_size`, which may be a cycle of sizes. Or, with
        `num_replicas`, cuts each leaf of each batch every `ceil(rows / num_replicas)` rows into
        exactly that many views, of which the last may be empty.

        >>> [piece.tolist() for piece in jr.range(6).batch(4).rebatch([2, 0, 1])]
        [[0, 1], [], [2], [3, 4], [], [5]]
        >>> [piece.tolist() for piece in jr.range(4).batch(4).rebatch(num_replicas=3)]
        [[0, 1], [2, 3], []]
        """
        if (batch_size is None) == (num_replicas is None) or (num_replicas and drop_remainder):
            raise ValueError(
                "rebatch: give either batch_size, with drop_remainder, or num_replicas=."
            )
        if batch_size is None:
            pieces = checks.integer("rebatch", "num_replicas", num_replicas, least=1)
            return Dataset(Split((self._plan,), pieces))
        return Dataset(regrouped(self._plan, batch_size, bool(drop_remainder)))

    def prefetch(self, n: int) -> Dataset:
        """Keeps `n` elements, or one block if that is more, ready on a background thread.

        >>> np.array(list(jr.range(3).prefetch(2)))
        array([0, 1, 2])
        """
        return Dataset(Prefetch((self._plan,), checks.integer("prefetch", "n", n, least=0)))

    def prefetch_to_device(self, device: Any, buffer_size: int = 2) -> Dataset:
        """Keeps `buffer_size` elements ready on one device, unpadded. Use it last.

        >>> next(iter(jr.range(4).batch(2).prefetch_to_device(jax.devices()[1]))).device.id
        1
        """
        size = checks.integer("prefetch_to_device", "buffer_size", buffer_size, least=0)
        return Dataset(ToDevices((self._plan,), "prefetch_to_device", (device,), size))

    def with_options(self, options: Options) -> Dataset:
        """Sets options for the whole pipeline, inner datasets included. Later ones win.

        >>> len(jr.range(3).with_options(jr.Options(threads=2)))
        3
        """
        if not isinstance(options, Options):
            raise TypeError(f"with_options: got a {type(options).__name__}. Give jr.Options(...).")
        return Dataset(WithOptions((self._plan,), options))

    def distribute(
        self,
        mesh: Mesh | NamedSharding | None = None,
        *,
        axis: str | Sequence[str] | None = None,
        specs: Mapping[str, LeafSpec] | None = None,
        batch_size: int | None = None,
        microbatches: int | None = None,
        capacity: Capacity = None,
        policy: Literal["auto", "rows", "source", "whole", "off"] = "auto",
        lanes: int | None = None,
        prefetch: int = 2,
        timeout: float = 600.0,
    ) -> Loader:
        """A `Loader` that puts these global batches on a mesh, padded to one shape, with a mask.

        Args:
            mesh: By default the current mesh, or else all devices on an axis `"data"`.
            axis: The batch axis or axes. Needed if several are larger than 1.
            specs: Maps leaf paths to a `PartitionSpec`, or to `jr.HOST` to keep them on the host.
            batch_size: The full size, for elements that are batches without a batching stage.
            microbatches: `A` gives the leaves and the mask the shape `[A, rows / A, ...]`.
            capacity: The values per shard of ragged leaves, or a map of paths. By default it grows.
            policy: How hosts divide the work. `explain()` says which applies and why.
            lanes: For the policy `"source"`, how many lanes make the stream.
            prefetch: How many steps wait on the devices. 0 places each on the caller's thread.
            timeout: The seconds after which a host that others wait for is reported as silent.

        >>> [(data.shape, int(mask.sum())) for data, mask in jr.range(20).batch(16).distribute()]
        [((16,), 16), ((16,), 4)]
        """
        name = "distribute"
        checks.choice(name, "policy", policy, host_policy.POLICIES)
        if not timeout > 0:
            raise ValueError(
                f"distribute: timeout is {timeout}. Give a positive number of seconds."
            )
        parts = checks.optional_integer(name, "microbatches", microbatches, least=1)
        return Loader(
            self._plan,
            Target.resolve(mesh, axis, specs, parts),
            batch_size=checks.optional_integer(name, "batch_size", batch_size, least=1),
            capacity=None
            if capacity is None
            else checks.integer_by_path(name, "capacity", capacity),
            policy=policy,
            lanes=checks.optional_integer(name, "lanes", lanes, least=1),
            prefetch=checks.integer(name, "prefetch", prefetch, least=0),
            timeout=timeout,
        )


@dataclasses.dataclass(frozen=True)
class _PlanOf:
    """A user's function that returns a dataset, as lower layers see it: one that returns a plan."""

    stage: str
    fn: Callable[..., Any]

    @classmethod
    def checked(cls, stage: str, fn: Any, takes: str = "element") -> _PlanOf:
        checks.function(stage, "fn", fn, takes)
        return cls(stage, fn)

    def __call__(self, *arguments: Any) -> Stage:
        if not isinstance(dataset := self.fn(*arguments), Dataset):
            raise TypeError(
                f"{self.stage}: the function returned a {type(dataset).__name__}. Return a Dataset, "
                "such as jr.from_elements(a_list) or jr.from_arrays(columns)."
            )
        return dataset.plan

    def of_window(self, key: Any, window: Stage) -> Stage:
        return self(key, Dataset(window))
