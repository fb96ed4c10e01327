"""Optional dependencies."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Imports `module`, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'this needs {module}, which comes with the "{extra}" extra of jaxrebatch. In the '
            f'project\'s folder, run: pip install ".[{extra}]"',
            name=module,
        ) from error
