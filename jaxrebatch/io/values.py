"""The values that users give in place of missing ones."""

from typing import Any

import numpy as np

from jaxrebatch.elements.arrays import Array


def exactly(value: Any, dtype: np.dtype[Any]) -> Array | None:
    """`value` as an array of `dtype`. None if more than a float's rounding would change it."""
    try:
        given = np.asarray(value)
        if given.dtype.kind in "OSU" and dtype.kind not in "mM":
            return None
        with np.errstate(over="raise", invalid="raise"):
            array = given.astype(dtype)
    except (ValueError, TypeError, ArithmeticError):
        return None
    return None if dtype.kind in "biu" and not np.array_equal(array, given) else array
