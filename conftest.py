"""Eight CPU devices for all tests, and the names that docstring examples use."""

import os

os.environ["JAX_NUM_CPU_DEVICES"] = "8"  # Also for the processes that tests start.
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import numpy as np
import pytest

import jaxrebatch as jr


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jr=jr, np=np)
