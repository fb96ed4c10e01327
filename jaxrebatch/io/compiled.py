"""Compiling the loops that NumPy cannot express."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

from jaxrebatch.extras import require


def compiled[Function: Callable[..., Any]](fn: Function) -> Function:
    """`fn` as machine code that releases the GIL. It checks its own indices, and allocates nothing."""
    # Counting references to the arrays that are passed around would take most of the time.
    function = require("numba", "tfrecord").njit(nogil=True, _nrt=False, forceinline=True)(fn)
    with contextlib.suppress(RuntimeError):  # With no writable folder, each process compiles.
        function.enable_caching()
    return cast(Function, function)
