"""The functions that start a dataset from memory, or combine datasets."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, Literal

import jax

from jaxrebatch.dataset import Dataset
from jaxrebatch.elements.blocks import Elements
from jaxrebatch.elements.columns import user_columns
from jaxrebatch.elements.spec import declared_specs
from jaxrebatch.elements.stacking import RaggedChoice
from jaxrebatch.elements.tree import Tree
from jaxrebatch.io.arrow import without_arrow
from jaxrebatch.stages import checks
from jaxrebatch.stages.calls import Fetch
from jaxrebatch.stages.combine import Concatenate, Zip
from jaxrebatch.stages.functions import Map
from jaxrebatch.stages.mix import Mix
from jaxrebatch.stages.randomness import seed_number
from jaxrebatch.stages.sources import FromGenerator, InMemory, Range
from jaxrebatch.stages.stage import Stage, Verbatim
from jaxrebatch.stages.workers import ExecutorChoice, WorkerCount, Workers


def range(start: int, stop: int | None = None, step: int = 1) -> Dataset:
    """The numbers of Python's `range`, as int64.

    >>> np.array(list(jr.range(2, 10, 3)))
    array([2, 5, 8])
    """
    given = {
        "start": 0 if stop is None else start,
        "stop": start if stop is None else stop,
        "step": step,
    }
    start, stop, step = (checks.integer("range", k, v, least=-(2**63)) for k, v in given.items())
    if not step or max(start, stop, step) >= 2**63:
        raise ValueError(
            f"range: got {given}. Give a step other than 0, and numbers that fit int64."
        )
    return Dataset(Range((), start, stop, step))


def from_arrays(
    tree: Tree,
    *,
    ragged: bool | str | Sequence[str] | None = None,
    fill_null: Mapping[str, Any] | None = None,
) -> Dataset:
    """The rows of a pytree of columns, which are not copied.

    A column is a NumPy or JAX array, a memmap, a list, a `Ragged` or a SciPy sparse matrix, whose
    rows become `{"indices": ..., "values": ...}`. A list with rows of unequal length is ragged, and
    so are the leaves that `ragged` names. A pyarrow `Table` is a dict of columns, converted as in
    `read_parquet`, which also describes `fill_null`.

    >>> jr.from_arrays({"x": np.eye(2), "ids": [[1, 2], [3]]})[1]
    {'ids': array([3]), 'x': array([0., 1.])}
    """
    chosen = checks.paths("from_arrays", "ragged", ragged)
    choice = RaggedChoice(chosen if isinstance(chosen, tuple) else (), chosen is True)
    with checks.naming("from_arrays"):
        columns = user_columns(without_arrow(tree, fill_null), choice)
        return Dataset(InMemory((), "from_arrays", columns))


def from_elements(elements: Iterable[Any]) -> Dataset:
    """The items of a list, which may be any Python objects. Functions get copies of them.

    >>> list(jr.from_elements([{"text": "a"}, {"text": "b"}]).batch(2))
    [{'text': array(['a', 'b'], dtype=object)}]
    """
    is_ordered = not isinstance(elements, Mapping | set | frozenset | str | bytes)
    if not is_ordered or not isinstance(elements, Sized) or not isinstance(elements, Iterable):
        raise TypeError(
            f"from_elements: got a {type(elements).__name__}. Give a list of elements; use "
            "from_arrays for a dict of columns, and from_generator for an iterator."
        )
    return Dataset(InMemory((), "from_elements", Elements(list(elements))))


def from_source(
    source: Any, *, workers: WorkerCount = 0, executor: ExecutorChoice = "thread", spec: Tree = None
) -> Dataset:
    """The records of any object with `__len__` and `__getitem__`, such as a PyTorch `Dataset`.

    If it has `__getitems__`, that reads many records at once. The other arguments are those of
    `Dataset.map`.

    >>> jr.from_source(["a", "b", "c"])[2]
    'c'
    """
    if not isinstance(source, Sized) or not hasattr(source, "__getitem__"):
        raise TypeError(
            f"from_source: a {type(source).__name__} lacks __len__ or __getitem__. Add them, or use "
            "from_generator."
        )
    numbers = Range((), 0, len(source), 1, records_of="from_source")
    fetch = Fetch(fn=source, label="from_source", declared=declared_specs(spec))
    shown = {"source": Verbatim(type(source).__name__), "length": len(source)}
    crew = Workers.checked("from_source", workers, executor)
    return Dataset(Map((numbers,), "from_source", fetch, crew, shown))


def from_generator(make_iterator: Callable[[], Iterable[Any]], *, spec: Tree = None) -> Dataset:
    """A stream of what `make_iterator()` yields, which must be the same in every call.

    Each element is copied, so the generator may reuse its buffer. Resuming replays it from its start.
    It may wait for the loop between batches, but not for a later stage within a batch or a window.

    >>> list(jr.from_generator(lambda: (word for word in "a b".split())))
    ['a', 'b']
    """
    if not callable(make_iterator):
        raise TypeError(
            f"from_generator: got a {type(make_iterator).__name__}, which can be read only once. "
            "Give a function that makes it, as in from_generator(lambda: generate())."
        )
    return Dataset(FromGenerator((), make_iterator, declared_specs(spec)))


def zip(*datasets: Any) -> Dataset:
    """Tuples of the datasets' elements, up to the shortest. One pytree of datasets gives such pytrees.

    >>> jr.zip({"n": jr.range(2), "word": jr.from_elements(["a", "b"])})[1]
    {'n': np.int64(1), 'word': 'b'}
    """
    leaves, structure = jax.tree.flatten(datasets[0] if len(datasets) == 1 else datasets)
    return Dataset(Zip(_plans("zip", leaves), structure))


def concatenate(datasets: Iterable[Dataset]) -> Dataset:
    """The elements of one dataset after another.

    >>> np.array(list(jr.concatenate([jr.range(2), jr.range(5, 7)])))
    array([0, 1, 5, 6])
    """
    return Dataset(Concatenate(_plans("concatenate", datasets)))


def mix(
    datasets: Iterable[Dataset],
    weights: Iterable[float] | None = None,
    seed: Any = 0,
    stop: Literal["first", "all"] = "first",
) -> Dataset:
    """Elements drawn from `datasets` in the shares `weights`, which hold on every prefix.

    It ends when a dataset has no element left to draw, or with `stop="all"` when none has.

    >>> letters = [jr.from_elements([letter]).repeat() for letter in "ab"]
    >>> "".join(jr.mix(letters, [3, 1]).take(8)).count("a")
    6
    """
    plans = _plans("mix", datasets)
    shares = (1.0,) * len(plans) if weights is None else tuple(map(float, weights))
    if len(shares) != len(plans) or not any(shares) or not all(0 <= w < math.inf for w in shares):
        raise ValueError(
            f"mix: the weights are {list(shares)} for {len(plans)} datasets. Give each a finite "
            "weight of 0 or more, and at least one a weight above 0."
        )
    checks.choice("mix", "stop", stop, ["first", "all"])
    return Dataset(Mix(plans, shares, seed_number("mix", seed), stop))


def _plans(stage: str, datasets: Iterable[Any]) -> tuple[Stage, ...]:
    items = [] if isinstance(datasets, Dataset) else list(datasets)
    if not items or not all(isinstance(item, Dataset) for item in items):
        kinds = sorted({type(item).__name__ for item in items})
        raise TypeError(
            f"{stage}: got {kinds or 'no list of datasets'}. Give one or more Datasets."
        )
    return tuple(item.plan for item in items)
