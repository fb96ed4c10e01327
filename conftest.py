"""Eight CPU devices for all tests, and the names that docstring examples use.

With JAX_PLATFORMS=cuda,cpu the tests run on GPUs.
"""

import os

os.environ["JAX_NUM_CPU_DEVICES"] = "8"  # Also for the processes that tests start.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The tests' processes share a GPU.

import jax
import numpy as np
import pytest

import jaxrebatch as jr


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jr=jr, np=np)


def pytest_runtest_setup(item):
    needs_eight = isinstance(item, pytest.DoctestItem) or item.get_closest_marker("eight_devices")
    if needs_eight and jax.device_count() != 8:
        pytest.skip("it needs 8 devices")
