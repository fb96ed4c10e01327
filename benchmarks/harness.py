"""Timing contenders side by side: they take turns, and the median of each counts."""

import dataclasses
import gc
import importlib
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

OURS = "jaxrebatch"
LIMIT = "limit"
TURNS = 7
_DEVICE_RUN_UP_SECONDS = 0.4


@dataclasses.dataclass(frozen=True)
class Contender:
    """`start()` gives the items of one run, each of which counts for `rows` rows."""

    start: Callable[[], Iterable[Any]]
    rows: float
    on_devices: bool = True


@dataclasses.dataclass(frozen=True)
class Result:
    """The median rows per second of each contender. Those that start with "limit" are no peers."""

    workload: str
    rates: dict[str, float]
    target: float | None = None  # The wanted ratio to the fastest peer.

    @property
    def peer(self) -> str | None:
        peers = [name for name in self.rates if not name.startswith((OURS, LIMIT))]
        return max(peers, key=self.rates.__getitem__, default=None)

    @property
    def ratio_without_loops(self) -> float | None:
        """The ratio to the fastest peer that draws its own indices, if one does not."""
        peers = {n: rate for n, rate in self.rates.items() if not n.startswith((OURS, LIMIT))}
        own = [rate for name, rate in peers.items() if "index arrays" not in name]
        return self.rates[OURS] / max(own) if 0 < len(own) < len(peers) else None

    @property
    def ratio(self) -> float | None:
        return self.rates[OURS] / self.rates[self.peer] if self.peer else None

    @property
    def limit(self) -> float | None:
        """The rate of the fastest form of the bare work."""
        return max((r for name, r in self.rates.items() if name.startswith(LIMIT)), default=None)

    def __str__(self) -> str:
        lines = [f"  {name:44} {rate:14,.0f} rows/s" for name, rate in self.rates.items()]
        ratio = f": {self.ratio:.2f}x {self.peer}" if self.ratio else ""
        return "\n".join([f"{self.workload}{ratio}", *lines])


@dataclasses.dataclass(frozen=True)
class Figure:
    """A measurement that is not a race."""

    workload: str
    value: float
    unit: str
    target: str = ""

    def __str__(self) -> str:
        target = f" (target: {self.target})" if self.target else ""
        return f"{self.workload}: {short(self.value)} {self.unit}{target}"


def short(number: float) -> str:
    for unit, scale in (("M", 1e6), ("k", 1e3)):
        if number >= scale:
            return f"{number / scale:.3g}{unit}"
    return f"{number:.4g}" if 99 < number < 100 else f"{number:.3g}"


def on_devices(batches: Iterable[Any], devices: Any = None) -> Iterable[Any]:
    """A peer's host batches as sharded arrays, by the fastest public call for one batch."""
    sharding = NamedSharding(Mesh(devices or jax.devices(), ("data",)), PartitionSpec("data"))

    def place(leaf: Any) -> jax.Array:
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return (jax.tree.map(place, batch) for batch in batches)


def rate(contender: Contender, seconds: float, *, ready: bool) -> float:
    """Rows per second for `seconds`, after the first item and a run-up."""
    items = iter(contender.start())
    jax.block_until_ready(next(items))
    # For buffers, sizes and threads to settle, which takes longer with devices.
    _timed(contender, items, _DEVICE_RUN_UP_SECONDS if ready else seconds / 2, ready=ready)
    return _timed(contender, items, seconds, ready=ready)


def _timed(contender: Contender, items: Iterator[Any], seconds: float, *, ready: bool) -> float:
    count, start = 0, time.perf_counter()
    for item in items:
        if ready and contender.on_devices:
            for leaf in jax.tree.leaves(item):
                leaf.block_until_ready()
        count += 1
        if time.perf_counter() - start > seconds:
            break
    return count * contender.rows / (time.perf_counter() - start)


def _settle() -> None:
    """Lets no contender's leftover work run in the next one's turn."""
    gc.collect()
    time.sleep(0.05)  # For the tasks that worker processes had started.
    for thread in threading.enumerate():
        if thread.name.startswith(OURS):
            thread.join(10)


def race(
    workload: str,
    contenders: Mapping[str, Contender],
    target: float | None = None,
    *,
    ready: bool = True,
    seconds: float = 0.3,
) -> Result:
    """One turn warms up, and `TURNS` count. With `ready`, each item's arrays are waited for.

    A peer that warms up at under a third of the fastest peer's rate gets one counted turn only.
    """
    gc.freeze()  # The peers' modules would make every collection slow.
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(TURNS + 1):
        fastest = max(
            (r[-1] for n, r in rates.items() if r and not n.startswith((OURS, LIMIT))), default=0
        )
        for name, contender in contenders.items():
            if turn < 2 or name.startswith((OURS, LIMIT)) or 3 * rates[name][-1] > fastest:
                rates[name].append(rate(contender, seconds, ready=ready))
                _settle()
    return Result(workload, {name: statistics.median(r[1:]) for name, r in rates.items()}, target)


def median_seconds(action: Callable[[], object], turns: int = TURNS) -> float:
    times = []
    for _ in range(turns + 1):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measure(module: str) -> list[Result | Figure]:
    rows = []
    for row in importlib.import_module(f"benchmarks.{module}").run():
        print(row, flush=True)
        rows.append(row)
    return rows
