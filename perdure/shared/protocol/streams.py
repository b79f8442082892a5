"""The records of streams, which are stored as arrays: a new field is last and has a default.

A run's stream is two append-only logs: its entries, and its discards. An attempt that fails is
added to the discards, and readers skip its entries. So no rule reads either log.

The log of entries holds compressed blocks, padded with placeholders so that each entry keeps its
index. The latest entries of an open run, which do not yet fill a block, are in its tail log.
"""

from collections.abc import AsyncGenerator, AsyncIterable
from compression import zstd

import msgspec
from msgspec import Struct

from perdure.shared.protocol.value_types import Payload

ITEM_SEPARATOR = "\n"  # JSON text escapes it
MAX_BLOCK_ENTRIES = 256
MAX_BLOCK_BYTES = 64 * 1024  # before compression; a block ends with the entry that reaches it
_PLACEHOLDER = b"-"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"  # No msgpack array begins with this.


class StreamChunk(Struct, array_like=True, gc=False):
    """Consecutive items from one writer. The payload codec encodes them together."""

    name: str
    items: Payload  # joined by `ITEM_SEPARATOR`
    item_count: int
    size_bytes: int  # before the payload codec


class StreamEntry(Struct, array_like=True, gc=False):
    writer_id: int | None  # the index of its attempt's first entry; None for workflow code
    item_count: int
    items: Payload


class StreamDiscard(Struct, array_like=True, gc=False):
    writer_id: int
    is_conditional: bool = False  # it applies only if the run is retried, which repeats the call


class StreamState(Struct, array_like=True, gc=False):
    entry_count: int = 0
    discard_count: int = 0
    size_bytes: int = 0  # of all chunks, including discarded ones
    max_entry_bytes: int = 0  # before compression; from it a reader computes its page size
    packed_count: int = -1  # the entries that precede the tail; ignored once the run has closed
    tail_bytes: int = 0

    def __post_init__(self) -> None:
        if self.packed_count < 0:  # a new stream, or one of format 2, which has no tail
            self.packed_count = self.entry_count


class AttemptStreams(Struct, array_like=True, gc=False):
    """What the current attempt of an activity has written."""

    sequence_number: int = 0  # of its last `AppendToStreams`
    writer_ids: dict[str, int] = {}  # by stream name


_decode_block = msgspec.msgpack.Decoder(list[StreamEntry]).decode
decode_entry = msgspec.msgpack.Decoder(StreamEntry).decode
decode_discard = msgspec.msgpack.Decoder(StreamDiscard).decode

# Replaces an entry that was deleted from the store. Its item is not JSON, so a reader raises.
LOST_ENTRY = msgspec.msgpack.encode(StreamEntry(None, 1, ""))


def is_block_full(entry_count: int, size_bytes: int) -> bool:
    return entry_count >= MAX_BLOCK_ENTRIES or size_bytes >= MAX_BLOCK_BYTES


def pack_entries(entries: list[bytes]) -> list[bytes]:
    """Returns one value for each entry: its block if it is the block's last, or a placeholder."""
    packed: list[bytes] = []
    start = size_bytes = 0
    for stop, entry in enumerate(entries, 1):
        size_bytes += len(entry)
        if stop == len(entries) or is_block_full(stop - start, size_bytes):
            block = msgspec.msgpack.encode(list(map(msgspec.Raw, entries[start:stop])))
            packed += [*[_PLACEHOLDER] * (stop - start - 1), zstd.compress(block, level=1)]
            start, size_bytes = stop, 0
    return packed


async def unpack_entries(pages: AsyncIterable[list[bytes]]) -> AsyncGenerator[list[StreamEntry]]:
    """Yields the entries of each block. `pages` may begin in the middle of one."""
    entry_count = 0
    async for page in pages:
        for value in page:
            entry_count += 1
            if value != _PLACEHOLDER:
                yield _unpack_block(value)[-entry_count:]
                entry_count = 0


def _unpack_block(value: bytes) -> list[StreamEntry]:
    """In format 2, each value is one entry, and only a large one is compressed."""
    data = zstd.decompress(value) if value.startswith(_ZSTD_MAGIC) else value
    try:
        return _decode_block(data)
    except msgspec.ValidationError:
        return [decode_entry(data)]
