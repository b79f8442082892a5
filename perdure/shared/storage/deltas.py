"""Encodes bytes against a similar base, in about the time that comparing them takes.

Zstandard alone would index the whole base for every delta. So the range that the two share is found
first by comparing memory, and only the remainder is compressed, against the base's remainder.
"""

from collections.abc import Callable
from compression import zstd
from typing import NamedTuple

PROBE_BYTES = 48
COMPARISON_BYTES = 64 * 1024
MAX_SHORT_PREFIX_BYTES = 64 * 1024  # without long-distance matching, level 1 indexes little more

_FAST_OPTIONS: dict[int, int] = {zstd.CompressionParameter.compression_level: 1}
_PREFIX_PADDING = bytes(8)  # `ZstdDict` rejects fewer than 8 bytes


class SharedRange(NamedTuple):
    length: int = 0
    base_start: int = 0
    start: int = 0


def find_shared_range(base: bytes, data: bytes, max_shift: int) -> SharedRange:
    """Returns a range that both contain, at most `max_shift` from its offset from either end."""
    longest, growth = SharedRange(), len(data) - len(base)
    for probe_start in len(base) // 2, len(base) // 4, 3 * len(base) // 4:
        if longest.base_start <= probe_start < longest.base_start + longest.length:
            continue
        probe = base[probe_start : probe_start + PROBE_BYTES]
        for offset in probe_start, probe_start + growth:
            search_end = max(offset + max_shift + PROBE_BYTES, 0)
            if (index := data.find(probe, max(offset - max_shift, 0), search_end)) >= 0:
                longest = max(longest, _extend_match(base, data, probe_start, index))
                break
    return longest


def _extend_match(base: bytes, data: bytes, base_index: int, index: int) -> SharedRange:
    view = memoryview(base)
    before = _count_equal_bytes(
        lambda near, far: data.startswith(view[base_index - far : base_index - near], index - far),
        min(base_index, index),
    )
    after = _count_equal_bytes(
        lambda near, far: data.startswith(view[base_index + near : base_index + far], index + near),
        min(len(base) - base_index, len(data) - index),
    )
    return SharedRange(before + after, base_index - before, index - before)


def _count_equal_bytes(is_equal: Callable[[int, int], bool], limit: int) -> int:
    """`is_equal` compares the bytes between two distances from a match. May undercount a little."""
    count, step = 0, min(limit, COMPARISON_BYTES)
    while step >= PROBE_BYTES and count < limit:
        if is_equal(count, stop := min(count + step, limit)):
            count = stop
        else:
            step = (stop - count) // 2
    return count


def remove_shared_range(data: bytes, shared: SharedRange) -> bytes:
    return data[: shared.start] + data[shared.start + shared.length :]


def apply_shared_range(base: bytes, remainder: bytes | memoryview, shared: SharedRange) -> bytes:
    copied = memoryview(base)[shared.base_start : shared.base_start + shared.length]
    return b"".join((remainder[: shared.start], copied, remainder[shared.start :]))


def encode_delta(base: bytes, data: bytes, shared: SharedRange) -> bytes:
    """With an empty `base`, this is ordinary compression."""
    prefix = _build_prefix(base, shared)
    options = _FAST_OPTIONS
    if len(base) - shared.length > MAX_SHORT_PREFIX_BYTES:
        options = options | {
            zstd.CompressionParameter.enable_long_distance_matching: True,
            zstd.CompressionParameter.window_log: (len(base) + len(data)).bit_length(),
        }
    return zstd.compress(remove_shared_range(data, shared), options=options, zstd_dict=prefix)


def decode_delta(base: bytes, delta: bytes, shared: SharedRange) -> bytes:
    """Raises `ValueError` if `delta` is corrupt."""
    try:
        remainder = zstd.decompress(delta, zstd_dict=_build_prefix(base, shared))
    except zstd.ZstdError as error:
        raise ValueError(f"cannot decompress a delta of {len(delta)} bytes: {error}") from None
    return apply_shared_range(base, remainder, shared)


def _build_prefix(base: bytes, shared: SharedRange) -> tuple[zstd.ZstdDict, int]:
    parts = _PREFIX_PADDING, base[: shared.base_start], base[shared.base_start + shared.length :]
    return zstd.ZstdDict(b"".join(parts), is_raw=True).as_prefix
