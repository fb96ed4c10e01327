"""The framing of a TFRecord file, in compiled code.

A frame is a length of 8 bytes, its checksum, that many bytes, and their checksum. A checksum is a
masked CRC-32C of 4 bytes. All numbers are little-endian.
"""

from typing import Any

import numpy as np

from jaxrebatch.elements.arrays import Array, Index
from jaxrebatch.io.compiled import compiled

HEADER_BYTES, FOOTER_BYTES = 12, 4
# Why a scan stopped.
INCOMPLETE, BAD_LENGTH, BAD_DATA = range(3)


def _crc_tables() -> Array:
    """Row `k` holds what each byte adds to a CRC when `k` bytes follow it."""
    rows, row = [], np.arange(256, dtype=np.uint32)
    for _ in range(8):
        for _ in range(8):
            row = (row >> 1) ^ ((row & 1) * np.uint32(0x82F63B78))
        rows.append(row)
    return np.stack(rows)


_TABLES = _crc_tables()


@compiled
def _word(data: Array, at: Any) -> Any:
    word = 0
    for k in range(4):
        word |= np.int64(data[np.uint64(at + k)]) << 8 * k  # type: ignore[assignment]
    return word


@compiled
def _is_intact(data: Array, start: Any, stop: Any) -> Any:
    """Whether the bytes from `start` to `stop` match the checksum that follows them."""
    crc: Any = 0xFFFFFFFF
    while start + 8 <= stop:
        low, high, crc = _word(data, start) ^ crc, _word(data, start + 4), 0
        for k in range(4):
            crc ^= _TABLES[3 - k, (high >> 8 * k) & 255]
        for k in range(4):
            crc ^= _TABLES[7 - k, (low >> 8 * k) & 255]
        start += 8
    for at in range(start, stop):
        crc = _TABLES[0, (crc ^ data[np.uint64(at)]) & 255] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == _word(data, stop)


@compiled
def scan(data: Array, check_from: int, stop: int, ends: Index) -> tuple[int, int]:
    """Writes the `ends` of the whole frames that start before `stop`. Returns how many, and why no more.

    Of the frames that start before `check_from`, only the length is checked.
    """
    at = count = 0
    while at < stop and len(data) - at >= HEADER_BYTES:
        if not _is_intact(data, at, at + 8):
            return count, BAD_LENGTH
        end = at + HEADER_BYTES + _word(data, at) + FOOTER_BYTES
        if _word(data, at + 4) or end > len(data):
            break
        if at >= check_from and not _is_intact(data, at + HEADER_BYTES, end - FOOTER_BYTES):
            return count, BAD_DATA
        ends[count] = at = end
        count += 1
    return count, INCOMPLETE
