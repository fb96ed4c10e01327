import logging
import os
import signal
import time

import distributed
import numpy as np
import pytest

import jaxrebatch as jr


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_dask_runs_the_function_and_survives_a_lost_worker(tmp_path):
    settings = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            local_directory=tmp_path,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            silence_logs=logging.CRITICAL,
            **settings,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        dataset = jr.range(300).map(
            lambda x: time.sleep(0.005) or (x, os.getpid()),
            workers=4,
            executor=client.get_executor(),
        )
        with iter(dataset.batch(10)) as batches:
            seen = [next(batches) for _ in range(5)]
            victim = int(seen[-1][1][0])
            assert victim != os.getpid()
            os.kill(victim, signal.SIGKILL)
            seen += batches
    assert np.concatenate([numbers for numbers, _ in seen]).tolist() == list(range(300))
