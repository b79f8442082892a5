"""Validates and encodes the arguments of `write_stream`."""

from typing import Any

from perdure.shared.errors import PayloadError
from perdure.shared.payloads.codec import encode
from perdure.shared.protocol.limits import MAX_STREAM_ITEM_BYTES, check_name

MIN_COUNTED_ITEM_BYTES = 16  # so that the size limit also bounds the number of items


def check_stream_name(name: str) -> str:
    return check_name("a stream's name", name)


def encode_stream_item(name: str, value: object) -> tuple[str, int]:
    """Returns the payload, and the bytes that it counts towards the stream's limit."""
    label = f"an item of stream {check_stream_name(name)!r}"
    payload = encode(value, str if type(value) is str else Any, label)
    size_bytes = len(payload) if payload.isascii() else len(payload.encode())
    if size_bytes > MAX_STREAM_ITEM_BYTES:
        raise PayloadError(
            f"{label} is {size_bytes:,} bytes, over the limit of {MAX_STREAM_ITEM_BYTES:,}; "
            "split it into several items"
        )
    return payload, max(size_bytes, MIN_COUNTED_ITEM_BYTES)
