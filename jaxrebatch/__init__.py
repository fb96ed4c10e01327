"""A JAX-native data-parallel loader: datasets of pytrees, sharded on a mesh, resumable with Orbax."""

import importlib
from typing import Any

from jaxrebatch.dataset import Dataset
from jaxrebatch.devices.batch import Batch, masked_mean
from jaxrebatch.devices.exchange import HostError
from jaxrebatch.devices.loader import Loader
from jaxrebatch.devices.ragged import DeviceRagged
from jaxrebatch.devices.target import HOST
from jaxrebatch.elements.packed import Packed
from jaxrebatch.elements.ragged import Ragged
from jaxrebatch.elements.spec import Spec
from jaxrebatch.multi_device import MultiDeviceIterator
from jaxrebatch.readers import (
    list_files,
    read_fixed_length,
    read_parquet,
    read_text,
    read_tfrecord,
)
from jaxrebatch.runtime.iterator import Iterator
from jaxrebatch.runtime.stats import Stats
from jaxrebatch.sources import (
    concatenate,
    from_arrays,
    from_elements,
    from_generator,
    from_source,
    mix,
    range,
    zip,
)
from jaxrebatch.stages.options import Options

__all__ = [
    "HOST",
    "Batch",
    "Dataset",
    "DeviceRagged",
    "HostError",
    "Iterator",
    "Loader",
    "MultiDeviceIterator",
    "Options",
    "Packed",
    "Ragged",
    "Spec",
    "Stats",
    "concatenate",
    "from_arrays",
    "from_elements",
    "from_generator",
    "from_source",
    "list_files",
    "masked_mean",
    "mix",
    "range",
    "read_fixed_length",
    "read_parquet",
    "read_text",
    "read_tfrecord",
    "zip",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    # `jr.checkpoint` imports Orbax, which takes seconds, so it waits until it is used.
    if name in ("checkpoint", "testing"):
        return importlib.import_module(f"jaxrebatch.{name}")
    raise AttributeError(f"module 'jaxrebatch' has no attribute {name!r}")
