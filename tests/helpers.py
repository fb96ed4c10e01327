"""What many test modules share."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

import jaxrebatch as jr
from jaxrebatch.devices.target import Target
from jaxrebatch.elements import arrays
from jaxrebatch.runtime import copiers
from jaxrebatch.runtime.pacing import Pacer

ROOT = Path(__file__).parent.parent


def plain(value):
    """An element as Python lists, dicts and tuples."""
    if isinstance(value, jr.Ragged):
        return value.to_list()
    if isinstance(value, jr.DeviceRagged):
        return value.to_host().to_list()
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, list | jr.Dataset):
        return [plain(item) for item in value]
    return value


def listed(elements):
    return [plain(element) for element in elements]


def real_rows(batches):
    return [plain(batch.to_host(batch.data)) for batch in batches]


def through_json(state):
    return json.loads(json.dumps(state))


def restored(iterable, state):
    iterator = iter(iterable)
    iterator.set_state(through_json(state))
    return iterator


def state_after(iterable, steps):
    with iter(iterable) as iterator:
        for _ in range(steps):
            next(iterator)
        return iterator.get_state()


def until_error(iterator):
    """The elements before an error, and the error."""
    elements = []
    try:
        elements.extend(map(plain, iterator))
    except Exception as error:
        return elements, error
    raise AssertionError("nothing was raised")


def notes(error):
    return " ".join(getattr(error, "__notes__", ()))


@contextlib.contextmanager
def block_sizes(*sizes):
    """Has blocks take these sizes in turn, whatever their timing."""
    cycle = itertools.cycle(sizes)
    with mock.patch.object(Pacer, "wanted", side_effect=cycle):
        yield


@contextlib.contextmanager
def shared_copies():
    """Has even the smallest copy done in parts, later and by any thread."""
    with (
        mock.patch.multiple(arrays, _DEFERRED_BYTES=1, _PART_BYTES=200),
        mock.patch.object(copiers, "_SHARED_BYTES", 1),
    ):
        yield


def as_on_a_gpu():
    """Has loaders treat their devices as GPUs, whatever they are."""
    return mock.patch.object(Target, "has_gpus", True)


def as_stream(dataset):
    return dataset.filter(lambda _: True)


def mesh_of(shape, names=("data",), explicit=False):
    """Where there are too few devices, as with one GPU, each axis has size 1."""
    shape = shape if np.prod(shape) <= jax.device_count() else (1,) * len(names)
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return Mesh(devices, names, axis_types=(kind,) * len(names))


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("jaxrebatch")]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def python_command(script):
    prelude = "import jax, numpy as np, jaxrebatch as jr\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(script)]


def run_python(script, *arguments, timeout=120, env=None):
    """The output of a script in a new process, which must succeed."""
    done = subprocess.run(
        [*python_command(script), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=os.environ | (env or {}),
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
