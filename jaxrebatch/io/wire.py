"""The protobuf wire format of `tf.train.Example`, in compiled code.

    Example  { 1: Features }
    Features { 1: repeated Entry }
    Entry    { 1: key, 2: Feature }
    Feature  { one of 1: BytesList, 2: FloatList, 3: Int64List }
    any list { 1: repeated value }

Each function stays between the positions that it is given. A position of -1 means malformed.
"""

from typing import Any

import numpy as np

from jaxrebatch.elements.arrays import Array, Index
from jaxrebatch.io.compiled import compiled

# The kind of a feature. Those of lists are their field numbers.
MISSING, NO_KIND, BYTES, FLOATS, INTEGERS = -1, 0, 1, 2, 3

_VARINT, _FIXED64, _SIZED, _GROUP, _GROUP_END, _FIXED32 = range(6)
_FIRST, _SECOND, _THIRD = (number << 3 | _SIZED for number in (1, 2, 3))
_ONE_INTEGER, _ONE_FLOAT = 1 << 3 | _VARINT, 1 << 3 | _FIXED32


@compiled
def _byte(data: Array, at: int) -> Any:
    return np.int64(data[np.uint64(at)])  # An unsigned index spares the test for a negative one.


@compiled
def _varint(data: Array, at: int, stop: int) -> tuple[int, int]:
    """The number at `at`, and the position after it."""
    value = shift = 0
    while at < stop and shift < 70:
        byte = _byte(data, at)
        value |= (byte & 127) << shift
        at += 1
        if byte < 128:
            return value, at
        shift += 7
    return 0, -1


@compiled
def _token(data: Array, at: int, stop: int) -> tuple[int, int, int]:
    """The tag at `at`, and where its payload starts and ends."""
    tag, start = _varint(data, at, stop)
    if start < 0 or start - at > 5 or not 8 <= tag < 1 << 32:
        return 0, 0, -1
    wire_type, size = tag & 7, -1
    if wire_type == _VARINT:
        return tag, start, _varint(data, start, stop)[1]
    if wire_type == _SIZED:
        size, start = _varint(data, start, stop)
    elif wire_type <= _FIXED32:
        size = 8 if wire_type == _FIXED64 else 4 if wire_type == _FIXED32 else 0
    return tag, start, start + size if start >= 0 and 0 <= size <= stop - start else -1


@compiled
def _unusual_field(data: Array, at: int, stop: int) -> tuple[int, int, int]:
    tag, start, end = _token(data, at, stop)
    if tag & 7 != _GROUP:
        return tag, start, -1 if tag & 7 == _GROUP_END else end
    # A group ends with the number that it began with, which brings the balance back to 0.
    depth, balance = 1, tag >> 3
    while depth and end >= 0:
        inner, _, end = _token(data, end, stop)
        if inner & 7 == _GROUP:
            depth += 1
            balance += depth * (inner >> 3)
        elif inner & 7 == _GROUP_END:
            balance -= depth * (inner >> 3)
            depth -= 1
    return tag, start, -1 if balance else end


@compiled
def _field(data: Array, at: int, stop: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, and where its payload starts and ends. A group is one field."""
    if at + 2 <= stop:
        tag, size = _byte(data, at), _byte(data, at + 1)
        if tag & 135 == _SIZED and tag >= 8 and size < 128 and at + 2 + size <= stop:
            return tag, at + 2, at + 2 + size
    return _unusual_field(data, at, stop)


@compiled
def _list(data: Array, at: int, stop: int, kind: int, tape: Index, used: int) -> int:
    """Appends the values of a list to the tape, and returns how much of it is used then."""
    while at < stop:
        tag, start, at = _field(data, at, stop)
        if at < 0:
            return -1
        if kind == BYTES and tag == _FIRST:
            tape[used], tape[used + 1] = start, at
            used += 2
        elif kind == FLOATS and (tag == _FIRST or tag == _ONE_FLOAT):  # noqa: SIM109
            if (at - start) & 3:
                return -1
            for place in range(start, at, 4):
                bits = 0
                for k in range(4):
                    bits |= _byte(data, place + k) << 8 * k
                tape[np.uint64(used)] = bits
                used += 1
        elif kind == INTEGERS and (tag == _FIRST or tag == _ONE_INTEGER):  # noqa: SIM109
            while start < at:
                value, start = _varint(data, start, at)
                if start < 0:
                    return -1
                tape[np.uint64(used)] = value
                used += 1
    return used


@compiled
def _find(data: Array, start: int, stop: int, names: Array, bounds: Index) -> int:
    """The number of the name from `start` to `stop`, or -1. `names` rise by length, then bytes."""
    low, high = 0, len(bounds) - 1
    while low < high:
        middle = (low + high) >> 1
        first = bounds[middle]
        order, k = (stop - start) - (bounds[middle + 1] - first), 0
        while not order and k < stop - start:
            order = _byte(data, start + k) - _byte(names, first + k)
            k += 1
        if not order:
            return middle
        if order > 0:
            low = middle + 1
        else:
            high = middle
    return -1


@compiled
def _entry(data: Array, at: int, stop: int, tape: Index, first: int) -> tuple[int, int, int, int]:
    """Where an entry's key starts and ends, its kind, and the end of its values on the tape."""
    key_start, key_stop, kind, used = at, at, NO_KIND, first
    while at < stop:
        tag, start, at = _field(data, at, stop)
        if at < 0:
            return 0, 0, 0, -1
        if tag == _FIRST:
            key_start, key_stop = start, at
        while tag == _SECOND and start < at:
            member, values, start = _field(data, start, at)
            if start >= 0 and member & 7 == _SIZED and member <= _THIRD:
                # Lists of one kind add up, and one of another kind replaces them.
                if member >> 3 != kind:
                    kind, used = member >> 3, first
                used = _list(data, values, start, kind, tape, used)
            if start < 0 or used < 0:
                return 0, 0, 0, -1
    return key_start, key_stop, kind, used


@compiled
def decode(
    data: Array, offsets: Index, names: Array, bounds: Index, tape: Index, found: Index
) -> bool:
    """Decodes the records between `offsets` of `data`. Returns whether all are well-formed.

    The values of the features called `names` go onto `tape`, which needs a slot for each byte: an
    integer, the bits of a float, or in two slots where a byte string starts and ends.
    `found[name, :, record]` gets the feature's kind, its first slot and its number of slots.
    """
    used: Any = np.int64(0)
    for record in range(len(offsets) - 1):
        at, stop = offsets[record], offsets[record + 1]
        while at < stop:
            tag, entry, at = _field(data, at, stop)
            if at < 0:
                return False
            while tag == _FIRST and entry < at:
                entry_tag, start, entry = _field(data, entry, at)
                if entry < 0:
                    return False
                if entry_tag != _FIRST:
                    continue
                key_start, key_stop, kind, end = _entry(data, start, entry, tape, used)
                if end < 0:
                    return False
                name = _find(data, key_start, key_stop, names, bounds)
                if name >= 0:
                    found[name, 0, record] = kind
                    found[name, 1, record] = used
                    found[name, 2, record] = end - used
                    used = end
    return True


@compiled
def gather(tape: Index, firsts: Index, counts: Index, out: Array) -> None:
    """Copies one feature's slots, as `decode` found them, from the tape."""
    used = 0
    for record in range(len(firsts)):
        for slot in range(firsts[record], firsts[record] + counts[record]):
            out[np.uint64(used)] = tape[np.uint64(slot)]
            used += 1
