"""What running on many hosts costs."""

import itertools
import multiprocessing
import socket
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxrebatch as jr
from benchmarks.harness import TURNS, Contender, Figure, race
from jaxrebatch.devices.layout import Layout
from jaxrebatch.optimize.division import by_rows

RECORDS = 20_000


def step_seconds(batches: Any) -> float:
    with iter(batches) as iterator:
        next(iterator)
        start = time.perf_counter()
        for _ in itertools.islice(iterator, 100):
            time.sleep(0.01)
        return (time.perf_counter() - start) / 100


def host(number: int, address: str, results: Any) -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=2,
        process_id=number,
        cluster_detection_method="deactivate",
    )
    found: dict[str, float] = {}
    for policy in ("rows", "source"):
        calls: list[Any] = []
        list(
            jr.range(RECORDS)
            .shuffle()
            .map(lambda x, calls=calls: calls.append(x) or x)
            .batch(64)
            .distribute(policy=policy)
        )
        found[policy] = len(calls) / (RECORDS / 2)
    dataset = jr.from_arrays(np.ones((RECORDS, 32), np.float32)).shuffle().repeat().batch(64)
    # "source" agrees on the end of the data for every step, and "rows" has nothing to agree.
    turns = [
        [step_seconds(dataset.distribute(policy=p)) for p in ("source", "rows")]
        for _ in range(TURNS)
    ]
    agreeing, silent = map(statistics.median, zip(*turns, strict=True))
    results.put(found | {"agreement": 100 * (agreeing / silent - 1)})
    jax.distributed.shutdown()


def real_hosts() -> Iterator[Figure]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    spawn = multiprocessing.get_context("spawn")
    results = spawn.Queue()
    processes = [spawn.Process(target=host, args=(n, address, results)) for n in range(2)]
    try:
        for process in processes:
            process.start()
        found = [results.get(timeout=120) for _ in processes]
        for process in processes:
            process.join(30)
    finally:
        for process in processes:
            process.kill()
    for policy in ("rows", "source"):
        most = max(host[policy] for host in found)
        yield Figure(
            f'2 hosts, "{policy}": records mapped by a host', most, "x its share", "at most 1.1"
        )
    most = max(host["agreement"] for host in found)
    yield Figure("2 hosts, 10 ms step: agreement adds", most, "%", "under 2")


def simulated_hosts() -> Iterator[Figure]:
    """One host's reading, with 32 rows of each batch. Nothing is placed, and no other host runs."""
    source = jr.from_arrays(np.ones((1_000_000, 32), np.float32)).shuffle().repeat()

    def contender(hosts: int) -> Contender:
        own = Layout(32 * hosts, hosts, (hosts // 2,)).local_rows
        parts = list(map(jr.Dataset, by_rows(source.batch(32 * hosts).plan, own)))
        return Contender(lambda: zip(*parts, strict=True), 32)

    rates = race("", {str(n): contender(n) for n in (1, 32, 1024)}, ready=False, seconds=0.3).rates
    for hosts in ("32", "1024"):
        name = f"{hosts} simulated hosts: one host's time per step"
        yield Figure(name, rates["1"] / rates[hosts], "x that of 1 host", "at most 1.2")


def run() -> Iterator[Figure]:
    yield from real_hosts()
    yield from simulated_hosts()
