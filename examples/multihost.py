"""Trains on 4 local processes, stops, resumes on 2, and shows that the batches are the same."""

import json
import multiprocessing
import socket
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from orbax.checkpoint import v1 as ocp

import jaxrebatch as jr

SAVE_AT = 5


@jax.jit
def train_step(weight: jax.Array, data: dict, mask: jax.Array) -> jax.Array:
    slope = jax.grad(lambda w: jr.masked_mean((w * data["x"] - data["y"]) ** 2, mask))(weight)
    return weight - 0.5 * slope


def train(folder: Path) -> dict:
    """The same code for any number of hosts."""
    x = np.random.default_rng(0).normal(size=150)
    dataset = jr.from_arrays({"id": np.arange(150), "x": x, "y": 3 * x}).shuffle(seed=0)
    batches = iter(dataset.filter(lambda row: abs(row["x"]) < 1.5).batch(12).distribute())
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    params = {"weight": jax.device_put(np.zeros(()), jax.NamedSharding(mesh, jax.P()))}
    ids = {}
    with ocp.training.Checkpointer(folder / "checkpoints") as checkpointer:
        if checkpointer.latest:
            params = checkpointer.load_checkpointables(None, {"params": params, "data": batches})[
                "params"
            ]
        for data, mask in batches:
            params = {"weight": train_step(params["weight"], data, mask)}
            if batches.step == SAVE_AT:
                checkpointer.save_checkpointables(SAVE_AT, {"params": params, "data": batches})
            everyones = multihost_utils.process_allgather(
                jnp.where(mask, data["id"], -1), tiled=True
            )
            ids[batches.step] = everyones[everyones >= 0].tolist()
    return {"ids": ids, "weight": float(params["weight"])}


def host(number: int, hosts: int, address: str, folder: Path) -> None:
    # On a real cluster, `jax.distributed.initialize()` finds these by itself.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=hosts,
        process_id=number,
        cluster_detection_method="deactivate",
    )
    result = train(folder)
    if number == 0:
        (folder / "result.json").write_text(json.dumps(result))
    jax.distributed.shutdown()


def launch(hosts: int, folder: Path) -> dict:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=host, args=(n, hosts, address, folder)) for n in range(hosts)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(120)
            if process.exitcode != 0:
                sys.exit(f"A host of {hosts} did not finish.")
    finally:
        for process in processes:
            process.kill()
    return json.loads((folder / "result.json").read_text())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        first, second = launch(4, Path(name)), launch(2, Path(name))
    for step, ids in second["ids"].items():
        print(f"step {step}\n  4 hosts: {first['ids'][step]}\n  2 hosts: {ids}")
    if second["ids"] != {step: ids for step, ids in first["ids"].items() if int(step) > SAVE_AT}:
        sys.exit("The batches differ.")
    print(f"After step {SAVE_AT}, the batches are the same.")
    print(f"The weight ends at {first['weight']:.4f} and at {second['weight']:.4f}.")
