"""Running a function on several real JAX processes, on the loopback address."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle


def launch(scenarios, hosts, folder, *, devices=1, seconds=150, survivors=None):
    """For each of `scenarios`, by name, each host's result of `scenario(host, folder)`.

    With `survivors`, only those hosts are waited for.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run = folder / f"run-{len(list(folder.glob('run-*')))}"
    run.mkdir()
    job = (scenarios, hosts, devices, address, folder)
    (run / "job").write_bytes(cloudpickle.dumps(job))
    children = []
    try:
        for host in range(hosts):
            with (run / f"log-{host}").open("w") as log:
                command = [sys.executable, __file__, str(run), str(host)]
                children.append(subprocess.Popen(command, stdout=log, stderr=log))
        awaited = range(hosts) if survivors is None else survivors
        deadline = time.monotonic() + seconds
        while not all((run / f"result-{host}").exists() for host in awaited):
            has_failed = any(children[host].poll() for host in awaited)
            logs = (log.read_text()[-3000:] for log in sorted(run.glob("log-*")))
            assert not has_failed and time.monotonic() < deadline, "\n-----\n".join(logs)
            time.sleep(0.05)
    finally:
        for child in children:
            child.kill()
            child.wait()
    results = [json.loads((run / f"result-{host}").read_text()) for host in awaited]
    return {name: [result[name] for result in results] for name in results[0]}


def _main(run, host):
    import jax

    scenarios, hosts, devices, address, folder = cloudpickle.loads((run / "job").read_bytes())
    jax.config.update("jax_platforms", "cpu")  # Hosts cannot share a GPU.
    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=hosts,
        process_id=host,
        cluster_detection_method="deactivate",
    )
    results = {scenario.__name__: scenario(host, folder) for scenario in scenarios}
    (run / f"partial-{host}").write_text(json.dumps(results))
    (run / f"partial-{host}").rename(run / f"result-{host}")
    time.sleep(150)  # The others may still need this host. The launcher ends it.
    os._exit(0)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
